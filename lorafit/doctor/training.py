"""Takes a few steps with a tiny random model at one layout, and compares them with transformers' on the CPU.

Every rank and every machine draws the same numbers. The reference runs autograd through W + BA, on one unpacked
sequence at a time.
"""

import string
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafit.adapters.resolve import adapter_spec
from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.build import build_trainer
from lorafit.config.engine import AdamSettings, EngineSettings
from lorafit.data.datum import Datum
from lorafit.doctor.checks import MODELS, CheckResult, TrainingCheck
from lorafit.plan.layout import AXES
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan
from lorafit.world import World

STEPS = 3
LONG = 1100  # enough for a GPU to take another attention kernel than it does for short examples
# An eps above the gradients keeps an update proportional to them. With a usual one Adam's first updates are all sign,
# and rounding in a gradient near zero would move a weight by the whole rate.
LR, OPTIMIZER = 0.05, AdamSettings(eps=0.1, weight_decay=0.1)

FIGURES = ("loss", "gradient", "update")
FLOAT32_LIMIT = 1e-4
# In bf16, the gradient and the update may be this many times as far from float32 as transformers' own in bf16 are.
# The loss is a mean in which errors cancel by chance, so it has a fixed limit.
BF16_MULTIPLE, BF16_LOSS_LIMIT = 2, 1e-3


def save_model(name: str, folder: Path) -> None:
    """Its weights are bf16 numbers, so that every dtype has the same base."""
    model, random = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name])), np.random.default_rng(0)
    for key, tensor in model.state_dict().items():
        # Large weights and uneven norms, so that a wrong head order or a skipped tensor shows.
        tensor.copy_(torch.from_numpy(random.normal("norm" in key, 0.07, tensor.shape)))
    model.bfloat16().save_pretrained(folder)
    _character_tokenizer().save_pretrained(folder)


def random_adapter(spec: AdapterSpec) -> dict[str, Tensor]:
    """Its B is not zero, since that would hide most faults."""
    random = np.random.default_rng(1)
    return {name: torch.from_numpy(random.normal(0, 0.04, shape)).float() for name, shape in spec.shapes().items()}


def random_batches(long: bool) -> list[list[Datum]]:
    """Each batch has uneven lengths, and three examples that share a prompt."""
    random, vocabulary, batches = np.random.default_rng(2), MODELS["dense"]["vocab_size"], []
    for _ in range(STEPS):
        lengths = [*random.integers(4, 40, size=6), *[LONG] * long]
        prompt, rows = random.integers(vocabulary, size=21), [random.integers(vocabulary, size=n) for n in lengths]
        rows[:3] = [np.append(prompt, row) for row in rows[:3]]
        batches.append([Datum(row, np.arange(len(row)) >= len(row) // 3) for row in rows])
    return batches


def _character_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel({text: n for n, text in enumerate(["</s>", *string.printable])}, "</s>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)


class TrainingOutcome(NamedTuple):
    losses: list[float]
    gradients: dict[str, Tensor]  # Adam's first moment: a weighted sum of all the steps' gradients
    updates: dict[str, Tensor]  # from the first values to the last


def train_reference(
    folder: Path, dtype: torch.dtype, spec: AdapterSpec, start: dict[str, Tensor], batches: list[list[Datum]]
) -> TrainingOutcome:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    adapter = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    optimizer = torch.optim.AdamW(adapter.values(), LR, OPTIMIZER.betas, OPTIMIZER.eps, OPTIMIZER.weight_decay)
    losses = []
    for batch in batches:
        weights = _merged(model, spec, adapter)
        loss = -torch.cat([_logprobs(model, weights, datum) for datum in batch]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    gradients = {name: optimizer.state[tensor]["exp_avg"] for name, tensor in adapter.items()}
    return TrainingOutcome(losses, gradients, {name: tensor.detach() - start[name] for name, tensor in adapter.items()})


def _merged(model: Any, spec: AdapterSpec, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {name: weight.detach().to(torch.float32, copy=True) for name, weight in model.named_parameters()}
    for module, site in spec.sites.items():
        update = site.scale * adapter[site.b_name] @ adapter[site.a_name]
        if not site.projection.is_expert:
            weights[f"{module}.weight"] += update
            continue
        # transformers stacks a layer's experts, each with its gate above its up.
        experts, index, leaf = module.rsplit(".", 2)
        stack = weights[f"{experts}.{'down_proj' if leaf == 'down_proj' else 'gate_up_proj'}"]
        first = len(update) if leaf == "up_proj" else 0
        stack[int(index), first : first + len(update)] += update
    return {name: weight.to(model.dtype) for name, weight in weights.items()}


def _logprobs(model: Any, weights: dict[str, Tensor], datum: Datum) -> Tensor:
    tokens = torch.from_numpy(datum.tokens)
    logits = torch.func.functional_call(model, weights, (tokens[None],), {"use_cache": False}).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[torch.from_numpy(datum.is_target[1:]), 0]


class TrainingChecker:
    """`models` has a folder for each of the tiny models."""

    def __init__(self, models: Path, world: World) -> None:
        self.models, self.world = models, world
        self._references: dict[tuple[str, str, str], TrainingOutcome] = {}

    def run(self, check: TrainingCheck) -> list[CheckResult]:
        """Every rank calls it, and rank 0 gets the row."""
        torch.compiler.reset()  # or the checks' graphs would add up to the compiler's limit
        trainer = build_trainer(self._plan(check), self.world)
        spec = adapter_spec(trainer.plan.settings.lora, trainer.projections)
        adapter, start, losses = trainer.add_adapter(spec, OPTIMIZER), random_adapter(spec), []
        trainer.load_adapter(adapter, start.items())
        for batch in random_batches(long=check.dtype == "bfloat16"):
            trainer.forward_backward(adapter, batch, lambda found: (-found.logprobs.sum() / found.batch_tokens, {}))
            losses.append(trainer.step(adapter, LR, clip=None).loss)
        state = dict(adapter.state())
        if not self.world.is_leader:
            return []
        gradients = {name: state[f"{name}.exp_avg"] for name in start}
        updates = {name: state[name] - start[name] for name in start}
        return [self._judge(check, spec, TrainingOutcome(losses, gradients, updates))]

    def _plan(self, check: TrainingCheck) -> Plan:
        longest = LONG + 300 if check.dtype == "bfloat16" else 96  # a batch of short examples then takes several packs
        settings = {
            "backend": check.backend,
            "model": {"path": str(self.models / check.model), "dtype": check.dtype},
            "data": {"max_length": longest},
            "parallel": {axis: getattr(check.layout, axis) for axis in AXES},
            "recompute": {"granularity": "full", "offload": True} if check.offload else {"granularity": "none"},
            "train": {"compile": check.compile, "micro_batch_tokens": longest},
        }
        return make_plan(EngineSettings.model_validate(settings), self.world.size)

    def _judge(self, check: TrainingCheck, spec: AdapterSpec, ours: TrainingOutcome) -> CheckResult:
        exact, limits = self._reference(check, spec, "float32"), [FLOAT32_LIMIT] * len(FIGURES)
        if check.dtype == "bfloat16":
            _, *rounding = errors(self._reference(check, spec, "bfloat16"), exact)
            limits = [BF16_LOSS_LIMIT, *(BF16_MULTIPLE * error for error in rounding)]
        figures = list(zip(FIGURES, errors(ours, exact), limits, strict=True))
        detail = ", ".join(f"{name} {error:.1e} ({limit:.1e})" for name, error, limit in figures)
        return CheckResult(check.name, "ok" if all(error <= limit for _, error, limit in figures) else "FAILED", detail)

    def _reference(self, check: TrainingCheck, spec: AdapterSpec, dtype: str) -> TrainingOutcome:
        key = check.model, check.dtype, dtype
        if key not in self._references:
            start, batches = random_adapter(spec), random_batches(long=check.dtype == "bfloat16")
            folder = self.models / check.model
            self._references[key] = train_reference(folder, getattr(torch, dtype), spec, start, batches)
        return self._references[key]


def errors(found: TrainingOutcome, exact: TrainingOutcome) -> list[float]:
    """Returns the worst relative error of a step's loss, a tensor's gradient and its update. NaN stays NaN."""
    losses = (torch.tensor(found.losses).double() / torch.tensor(exact.losses) - 1).abs().max().item()
    return [losses, _worst(found.gradients, exact.gradients), _worst(found.updates, exact.updates)]


def _worst(found: dict[str, Tensor], exact: dict[str, Tensor]) -> float:
    return torch.stack([(found[name] - tensor).norm() / tensor.norm() for name, tensor in exact.items()]).max().item()
