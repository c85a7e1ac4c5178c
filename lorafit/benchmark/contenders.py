"""Each contender builds a model of real shapes with random weights, and returns its training step."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafit.adapters.init import starting_adapter
from lorafit.adapters.resolve import adapter_spec
from lorafit.backends.build import build_trainer
from lorafit.data.datum import Datum
from lorafit.kernels import mxfp4
from lorafit.models.families.spec import ModelShape
from lorafit.models.weights import MXFP4_BLOCKS, MXFP4_SCALES
from lorafit.plan.plan import Plan
from lorafit.world import World

type Step = Callable[[Sequence[Datum]], object]

LR = 1e-5
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def random_weights(shape: ModelShape, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yield random weights under a checkpoint's names. They are made one at a time, on the device."""

    def normal(*size: int) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(std=0.02)

    is_mxfp4 = shape.experts is not None and shape.experts.mxfp4
    for name, size in shape.weights():
        if not (is_mxfp4 and ".experts." in name and name.endswith(".weight")):
            yield name, normal(*size) + (1 - shape.norm_offset if name.endswith("norm.weight") else 0)
    for layer, spec in enumerate(shape.specs if is_mxfp4 else ()):
        assert shape.experts is not None
        for name, stack in spec.feed_forward.stacks(shape.hidden).items():
            name = f"{shape.layer_name(layer)}.{stack.module}.{name.removeprefix('expert_')}_proj"
            size = (shape.experts.count, sum(stack.outputs.values()), stack.inputs // mxfp4.BLOCK)
            yield name + MXFP4_BLOCKS, torch.randint(256, (*size, mxfp4.BLOCK // 2), dtype=torch.uint8, device=device)
            yield name + MXFP4_SCALES, torch.full(size, 120, dtype=torch.uint8, device=device)


def build(name: str, plan: Plan, world: World) -> Step:
    """Variants of lorafit differ only in their plan."""
    return {"floor": floor, "peft": peft, "liger": liger, "unsloth": unsloth}.get(name, lorafit)(plan, world)


def lorafit(plan: Plan, world: World) -> Step:
    assert plan.shape is not None
    trainer = build_trainer(plan, world, random_weights(plan.shape, getattr(torch, plan.dtype), world.device))
    adapter = trainer.add_adapter(
        adapter_spec(plan.settings.lora, trainer.projections, trainer.tables), plan.settings.optimizer
    )
    trainer.load_adapter(adapter, starting_adapter(plan.settings.lora, adapter.spec, 0, plan.settings.model))

    def step(batch: Sequence[Datum]) -> object:
        trainer.forward_backward(adapter, batch, lambda targets: (-targets.logprobs.sum() / targets.batch_tokens, {}))
        return trainer.step(adapter, LR, clip=1.0)

    return step


def peft(plan: Plan, world: World) -> Step:
    model = _with_peft(_random_model(plan, world), plan)
    return _padded_step(model, plan, world, lambda tokens, labels: model(tokens, labels=labels).loss)


def liger(plan: Plan, world: World) -> Step:
    """PEFT with each layer compiled, and Liger's fused head and loss."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    base = _random_model(plan, world)
    model, head_loss = _with_peft(base, plan), LigerFusedLinearCrossEntropyLoss()
    for layer in base.model.layers:
        layer.compile()

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        hidden = base.model(tokens).last_hidden_state
        return head_loss(base.lm_head.weight, hidden.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())

    return _padded_step(model, plan, world, loss)


def unsloth(plan: Plan, world: World) -> Step:
    """Unsloth loads only from disk, and wants a tokenizer there."""
    from unsloth import FastLanguageModel

    with tempfile.TemporaryDirectory() as folder:
        _random_model(plan, world).save_pretrained(folder)
        _byte_tokenizer().save_pretrained(folder)
        base, _ = FastLanguageModel.from_pretrained(folder, plan.settings.data.max_length, load_in_4bit=False)
    lora = plan.settings.lora
    model = FastLanguageModel.get_peft_model(
        base, r=lora.rank, lora_alpha=lora.alpha, target_modules=PROJECTIONS, use_gradient_checkpointing=False
    )
    return _padded_step(model, plan, world, lambda tokens, labels: model(tokens, labels=labels).loss)


def floor(plan: Plan, world: World) -> Step:
    """Run only what no bf16 step can omit, in one CUDA graph: two products for each weight, and cuDNN's attention."""
    shape, tokens = plan.shape, plan.settings.data.max_length
    assert shape is not None

    def normal(*size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=world.device)

    heads, kv_heads, head_dim = shape.attention.heads, shape.attention.kv_heads, shape.attention.head_dim
    queries, keys = heads * head_dim, kv_heads * head_dim
    sizes = [(queries + 2 * keys, shape.hidden), (shape.hidden, queries)]
    sizes += [(2 * shape.mlp_width, shape.hidden), (shape.hidden, shape.mlp_width)]
    layers = [[0.02 * normal(*size) for size in sizes] for _ in range(shape.layers)]
    head = 0.02 * normal(shape.vocab, shape.hidden)
    inputs = {width: normal(tokens, width) for width in (shape.hidden, queries, shape.mlp_width)}
    qkv = [normal(1, n, tokens, head_dim).requires_grad_() for n in (heads, kv_heads, kv_heads)]

    def products() -> None:
        for weights in layers:
            for weight in weights:
                torch.mm(inputs[weight.shape[1]] @ weight.T, weight)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True, enable_gqa=True)
                torch.autograd.grad(out, qkv, qkv[0].detach())
        torch.mm(inputs[shape.hidden] @ head.T, head)

    products()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        products()

    def step(_batch: Sequence[Datum], _keeps_tensors_alive: object = products) -> None:
        graph.replay()

    return step


def _random_model(plan: Plan, world: World) -> Any:
    config = AutoConfig.from_pretrained(plan.settings.model.path).get_text_config()
    config.use_cache = False
    with world.device:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, plan.dtype))


def _byte_tokenizer() -> Any:
    """The model's folder may hold only config.json, and no text is tokenized, so any tokenizer will do."""
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<eos>", *sorted(ByteLevel.alphabet())])}
    pieces = ByteLevelBPETokenizer(vocabulary, [])
    return PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, pad_token="<pad>", eos_token="<eos>")


def _with_peft(base: Any, plan: Plan) -> Any:
    from peft import LoraConfig, get_peft_model

    lora = plan.settings.lora
    assert plan.shape is not None
    leaves = {each.leaf for each in plan.shape.projections() if not each.is_expert}
    settings: dict[str, Any] = {"target_modules": sorted(leaves)}
    if plan.shape.experts:  # transformers keeps a layer's experts in two stacked parameters
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    with base.device:
        return get_peft_model(base, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, **settings)).train()


def _padded_step(model: Any, plan: Plan, world: World, loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
    """Step as transformers' Trainer does: padded micro-batches, autocast on a GPU, clipping and fused AdamW."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=LR, fused=True)

    def padded(rows: list[Any]) -> Tensor:
        return pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True).to(world.device)

    def step(batch: Sequence[Datum]) -> object:
        # Padding included, a micro-batch may have half as many tokens again as lorafit's.
        rows = max(3 * plan.micro_batch_tokens // (2 * max(map(len, batch))), 1)
        parts, total = math.ceil(len(batch) / rows), torch.zeros((), device=world.device)
        for some in batched(sorted(batch, key=len), math.ceil(len(batch) / parts)):
            tokens = padded([example.tokens for example in some])
            labels = tokens.masked_fill(padded([example.is_target for example in some]) == 0, -100)
            # Padding is on the right, where causal attention hides it; with no mask the peer gets its fastest kernel.
            with torch.autocast("cuda", torch.bfloat16, enabled=world.device.type == "cuda"):
                value = loss(tokens, labels) / parts
            value.backward()
            total += value.detach()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step
