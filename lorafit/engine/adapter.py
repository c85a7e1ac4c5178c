"""Handles on an Engine's base."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.protocol import StepResult
from lorafit.config.engine import EngineSettings
from lorafit.data.chat.messages import Message
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import Tools
from lorafit.data.datum import MOST_TARGETS, Datum, token_ids
from lorafit.data.prompts import render_prompt
from lorafit.data.sft import render_row
from lorafit.data.tokens import Tokens, images_in
from lorafit.engine.arguments import Batch, check_count, check_images, check_number
from lorafit.engine.losses import checked_options, linearized, named_loss
from lorafit.engine.sampler import Sampler
from lorafit.engine.session import LossResult, Session
from lorafit.engine.settings import with_optimizer
from lorafit.errors import InputError, RunError
from lorafit.kernels.logprobs import Scoring
from lorafit.models.families import read_vision
from lorafit.models.files import read_config
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import Tokenizer, load_tokenizer
from lorafit.plan.rollout import table_problem
from lorafit.runs.checkpoint import Checkpoint, Manifest
from lorafit.runs.files import replace_saved
from lorafit.runs.fingerprint import model_fingerprint
from lorafit.sampling.protocol import Completion, Request

PROBE_TOKENS = 64
SAVED_SECTIONS = {"model", "lora", "optimizer", "train", "data"}
FROZEN = "This adapter is frozen: it can be scored, sampled and exported, but not trained or saved."

log = logging.getLogger(__name__)

type OwnLoss = Callable[[list[Tensor]], Tensor | tuple[Tensor, Mapping[str, float | Tensor]]]


class TopLogprobs(NamedTuple):
    """The likeliest tokens at each of a Datum's targets, best first. Each is [targets, k]."""

    tokens: Tensor
    logprobs: Tensor


class Scorer(ABC):
    """A model on the engine's ranks that gives log-probs. There is no dropout."""

    _session: Session

    def logprobs(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[Tensor]:
        """A tensor for each Datum, with the log-prob of each of its targets."""
        [values] = self._scores(self._session.batch(data), Scoring(check_number("temperature", temperature)))
        return list(values.split([datum.target_count for datum in data]))

    def top_logprobs(self, data: Sequence[Datum], k: int = 20, *, temperature: float = 1.0) -> list[TopLogprobs]:
        """For each Datum, the `k` likeliest tokens where each of its targets is predicted, and their log-probs."""
        if check_count("k", k) > (most := min(MOST_TARGETS, self._session.vocabulary)):
            raise InputError(f"k: {k} is above the limit of {most}")
        scoring = Scoring(check_number("temperature", temperature), top=int(k))
        scores = self._scores(self._session.batch(data), scoring)
        logprobs, tokens = (part.split([datum.target_count for datum in data]) for part in scores)
        return list(map(TopLogprobs, tokens, logprobs))

    def _scores(self, batch: Batch, scoring: Scoring) -> list[Tensor]:
        return list(map(torch.from_numpy, self._call(replace(batch, inputs={}), scoring)))

    @abstractmethod
    def _call(self, batch: Batch, scoring: Scoring) -> Any: ...


class Policy(Scorer):
    """A model that can be scored and sampled. By itself it is the base, with no adapter."""

    def __init__(self, session: Session, settings: EngineSettings) -> None:
        self.settings = settings
        self._session = session
        self._renderer: Renderer | None = None

    @property
    def renderer(self) -> Renderer:
        """This is the engine's renderer, unless the adapter was loaded with a template of its own."""
        return self._renderer or self._session.renderer

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer has the chat template that an export of this policy gets."""
        return self.renderer.tokenizer

    def render(self, row: Mapping[str, Any], **settings: Any) -> list[Datum]:
        """As `Engine.render`, with this policy's chat template."""
        return render_row(self.renderer, row, self.settings.data.max_length, **settings)

    def prompt(self, messages: Sequence[Message], tools: Tools | None = None) -> Tokens:
        """As `Engine.prompt`, with this policy's chat template."""
        return render_prompt(self.renderer, messages, tools)

    @property
    def _handle(self) -> int | None:
        return None

    def sample(
        self,
        prompts: Sequence[ArrayLike],
        *,
        n: int = 1,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> list[list[Completion]]:
        """Returns `n` completions of each prompt, which is a list of token ids. A `temperature` of 0 is greedy.

        `max_tokens`, `temperature` and `stop` default to the `rollout` section's. Without a `seed`, each call draws
        anew, and a script that runs again draws the same.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("prompts: give a list of lists of token ids; engine.tokenizer makes them from text")
        rollout, room = self.settings.rollout, self.settings.data.max_length
        if seed is None:
            entropy = [self.settings.train.seed, next(self._session.samplings)]
        else:
            entropy = [check_count("seed", seed, 0)]
        requests = []
        for number, prompt in enumerate(prompts):
            tokens = Tokens(token_ids(prompt, f"prompts[{number}]"), images_in(prompt))
            what_fits = max(min(rollout.max_new_tokens, room - len(tokens)), 1)
            request = Request(
                tokens,
                count=n,
                max_tokens=what_fits if max_tokens is None else max_tokens,
                seed=int(np.random.SeedSequence([*entropy, number]).generate_state(1)[0]),
                temperature=rollout.temperature if temperature is None else temperature,
                stop=rollout.stop if stop is None else stop,
                top_p=top_p,
                top_k=top_k,
            )
            requests.append(request)
        with self.serving() as sampler:
            return sampler.sample(requests)

    @contextmanager
    def serving(self) -> Iterator[Sampler]:
        """Inside the block, the sampler has these weights as they are now, and a colocated one has the GPUs."""
        with self._session.serving(self._handle, self.renderer) as sampler:
            yield sampler

    def close(self) -> None:
        """The base holds nothing of its own."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, batch: Batch, scoring: Scoring) -> Any:
        return self._session.call("scores", self._handle, batch, scoring)


class TeacherModel(Scorer):
    """A teacher that is a second model on the engine's ranks. It can only be scored."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def _call(self, batch: Batch, scoring: Scoring) -> Any:
        if any(batch.images) and (teacher := self._session.plan.teacher):
            model = teacher.settings.model
            check_images(batch.data(), read_vision(read_config(model.path, model.revision)))
        return self._session.call("teacher_scores", batch, scoring)


class Adapter(Policy):
    """A LoRA adapter with its own optimizer, which gives the results that it would give alone on the base.

    `Engine.adapter` and `Engine.load` make one. It holds its memory until it is closed, or its engine is.
    """

    def __init__(
        self, session: Session, settings: EngineSettings, number: int, spec: AdapterSpec, trainable: bool
    ) -> None:
        super().__init__(session, settings)
        self.spec, self.trainable = spec, trainable
        self._number: int | None = number
        self.is_offloaded = False
        self._probe = Datum(np.arange(min(PROBE_TOKENS, session.vocabulary, settings.data.max_length)))

    @classmethod
    def new(cls, session: Session, settings: EngineSettings, frozen: bool, saved: Checkpoint | None = None) -> Self:
        """Make the adapter on the ranks: as `settings.lora` describes it, or as it was `saved`."""
        if saved is None:
            session.require_base()  # DoRA starts from it
        number = next(session.numbers)
        return cls(session, settings, number, session.call("add_adapter", number, settings, frozen, saved), not frozen)

    @property
    def steps(self) -> int:
        """The optimizer's steps. One whose wait was ended by Ctrl-C counts too, since the ranks still take it."""
        return self._session.call("steps", self._handle)

    @property
    def _handle(self) -> int:
        if self._number is None:
            raise InputError("The adapter is closed.")
        if self.is_offloaded:
            self._session.call("reload_adapter", self._number)
            self.is_offloaded = False
        return self._number

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss: str | OwnLoss = "cross_entropy",
        *,
        temperature: float = 1.0,
        entropy: bool = False,
        keep_logprobs: bool = False,
        **options: Any,
    ) -> LossResult:
        """Add the gradient of a loss on `data` to that of the next `step`. It does not wait for the device.

        `loss` is the name of a loss, with its `options`; or a function from `logprobs(data)` to a scalar, or to
        `(scalar, {"name": number})`. A function runs in this process and costs one more forward pass.
        `entropy` adds the targets' mean entropy to the metrics. `keep_logprobs` gives the result `logprobs`.
        """
        self._require_trainable()
        batch, temperature = self._session.batch(data), check_number("temperature", temperature)
        if callable(loss):
            if options:
                raise InputError(f"{min(options)}: options are for named losses; your own function can close over it")
            value, metrics, gradient = _differentiated(loss, self._scores(batch, Scoring(temperature))[0], data)
            if entropy and "entropy" in metrics:
                raise InputError("entropy: your function returns a metric of this name too; rename it")
            function, options = linearized, {"value": value, "metrics": metrics}
            batch = replace(batch, inputs={"gradient": gradient.numpy()})
        else:
            function = named_loss(loss)
            options = checked_options(function, batch, options)
        scoring = {"temperature": temperature, "entropy": bool(entropy)}
        self._probe = Datum(data[0].tokens[:PROBE_TOKENS])
        counts = [datum.target_count for datum in data]
        return self._session.forward_backward(self._handle, counts, batch, function, options, scoring, keep_logprobs)

    def step(self, lr: float, clip: float | None = 1.0) -> StepResult:
        """Update the adapter by AdamW, with the gradient added up since the last step and clipped to the norm `clip`.

        If the loss or the gradient is not finite, it raises RunError, drops the gradient and updates nothing.
        """
        self._require_trainable()
        lr, clip = check_number("lr", lr, or_zero=True), None if clip is None else check_number("clip", clip)
        self._session.ask_for_losses()
        return self._session.call("step", self._handle, lr, clip)

    def zero_grad(self) -> None:
        """Drop the gradient that has been added up since the last step."""
        self._require_trainable()
        self._session.call("zero_grad", self._handle)

    def set_optimizer(self, **optimizer: Any) -> None:
        """Change AdamW's `betas`, `eps` or `weight_decay` for the steps to come."""
        self._require_trainable()
        self.settings = with_optimizer(self.settings, optimizer)
        self._session.submit("set_optimizer", self._handle, self.settings.optimizer)

    def reset_optimizer(self) -> None:
        """Forget AdamW's moments and its count of steps, and keep the weights."""
        self._require_trainable()
        self._session.submit("reset_optimizer", self._handle)

    def offload(self, folder: str | PathLike[str]) -> None:
        """Free its memory until its next use. It waits in `folder`, which every node must have, with its gradient."""
        if not self.is_offloaded:
            self._session.call("offload_adapter", self._handle, Path(folder).expanduser().absolute())
            self.is_offloaded = True

    def is_finite(self) -> bool:
        """Whether the model still gives finite log-probs, on the start of the last Datum that it was trained on."""
        return bool(self.logprobs([self._probe])[0].isfinite().all())

    @contextmanager
    def serving(self) -> Iterator[Sampler]:
        """Inside the block, the sampler has these weights as they are now, and a colocated one has the GPUs."""
        if self.spec.dora and self._session.plan.settings.rollout.merge_lora is False:
            raise InputError("rollout.merge_lora: the sampler takes DoRA only merged. Set it to true.")
        if problem := table_problem(self._session.plan, self.spec):
            raise InputError(problem)
        with super().serving() as sampler:
            yield sampler

    def copy(self, noise: float = 0.0) -> "Adapter":
        """The weights as they are now, frozen. `noise` moves them that share of the way to a random adapter."""
        number = next(self._session.numbers)
        self._session.call("add_copy", number, self._handle, check_number("noise", noise, or_zero=True))
        frozen = Adapter(self._session, self.settings, number, self.spec, trainable=False)
        frozen._renderer = self._renderer
        return frozen

    def prompt_as(self, stored: Prompting) -> None:
        """Keep how a loaded adapter was prompted, except for what the engine's `model` section states."""
        if self._session.has_set_renderer:
            return
        model, shared = self.settings.model, self._session.renderer
        if (stored.quantize == "nf4" and model.quantize != "nf4") or stored.quantize_experts > model.quantize_experts:
            log.warning("The adapter was fitted to an NF4 base, and this engine's is not. See model.quantize.")
        has_own_tokens = model.new_tokens != shared.model.new_tokens
        has_own_template = not model.chat_template and (stored.chat_template or stored.chat_template_kwargs)
        if not (has_own_tokens or has_own_template or stored.image_kwargs):
            return
        self._renderer = Renderer.of(stored, model, load_tokenizer(model) if has_own_tokens else copy(shared.tokenizer))
        if self._renderer.prompting.chat_template != shared.prompting.chat_template:
            log.warning("The adapter has another chat template than the engine. Prompt it with adapter.tokenizer.")

    def export(self, path: str | PathLike[str]) -> Path:
        """Write the folder that PEFT and vLLM load. It must be new, empty or hold only an earlier export."""
        if self._session.has_base and not self.is_finite():
            raise RunError("The adapter has diverged: the model's output is not finite. Nothing was exported.")
        arguments = self.settings, self.renderer.prompting
        return replace_saved(path, lambda folder: self._session.call("export", self._handle, folder, *arguments))

    def save(self, path: str | PathLike[str], manifest: Manifest | None = None) -> Path:
        """Write the weights and the optimizer's state, for `Engine.load` at any layout.

        The folder must be new, empty or hold only an earlier save. A run passes the `manifest` that it resumes by.
        """
        self._require_trainable()
        manifest = manifest or Manifest(
            step=self.steps,
            fingerprints={"model.path": model_fingerprint(self._session.model_folder)},
            config=self.settings.model_dump(mode="json", include=SAVED_SECTIONS),
            spec=self.spec,
            prompting=self.renderer.prompting,
        )
        return replace_saved(path, lambda folder: self._session.call("save", self._handle, folder, manifest))

    def close(self) -> None:
        """Free its memory."""
        number, self._number = self._number, None
        if number is not None and self._session.is_open:
            self._session.submit("remove_adapter", number)

    def _require_trainable(self) -> None:
        if not self.trainable:
            raise InputError(FROZEN)


def _differentiated(loss: OwnLoss, logprobs: Tensor, data: Sequence[Datum]) -> tuple[float, dict[str, float], Tensor]:
    """Returns the loss, its metrics, and its gradient with respect to the log-probs."""
    with torch.inference_mode(False), torch.enable_grad():
        logprobs = logprobs.clone().requires_grad_()
        result = loss(list(logprobs.split([datum.target_count for datum in data])))
        value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError("loss: your function must return a tensor of one number; sum or average its terms")
        numbers = _checked_metrics(metrics)
        if value.requires_grad:
            value.backward()  # so the caller's own parameters get their gradients too
    if (gradient := logprobs.grad) is None:
        raise InputError("loss: your function's result does not depend on the log-probs; compute it from them in torch")
    return value.item(), numbers, gradient.contiguous()


def _checked_metrics(metrics: object) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise InputError('loss: your function must return the loss, or (loss, {"name": number})')
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name == "loss":
            raise InputError(f"loss: your function returns a metric named {name!r}; use any string but 'loss'")
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if not isinstance(number, Real):
            raise InputError(f"loss: your function's metric {name!r} must be one number; sum or average it")
        numbers[name] = float(number)
    return numbers
