"""A transformers model as a function from a pack to its targets' log-probs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from lorafit.backends.adapter import AdapterState
from lorafit.backends.fsdp2.layers import copy_to_tp_region
from lorafit.backends.protocol import DevicePack
from lorafit.backends.tables import TableLora, embedding_scale
from lorafit.errors import InputError
from lorafit.kernels.attention import attention, sink_attention
from lorafit.kernels.block_attention import with_blocks
from lorafit.kernels.logprobs import Head, Scoring, Softmax, TokenScores

ATTENTION = "lorafit"
# The head returns this in place of logits. The first shows the family's scale, the last its cap; the rest check them.
PROBE = (2.0**-10, -40.0, -1.0, 0.0, 5.0, 2.0**30)


class LogprobModel(nn.Module):
    """The model's own forward runs up to its head, whose input we keep: no tokens x vocabulary tensor is made."""

    def __init__(self, model: PreTrainedModel, packed: bool, mesh: DeviceMesh | None) -> None:
        super().__init__()
        self.model, self.packed, self.mesh = model, packed, mesh
        self.scale = 1.0
        self.cap: float | None = None
        self._hidden: list[Tensor] = []
        self._probe: Tensor | None = None
        model.get_output_embeddings().forward = self._keep_hidden
        if packed:
            AttentionInterface.register(ATTENTION, packed_attention)
            AttentionMaskInterface.register(ATTENTION, window_as_mask)
            model.get_decoder().config._attn_implementation = ATTENTION
        elif getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # sdpa would skip the cap

    def forward(
        self, pack: DevicePack, inputs: dict[str, Any], scoring: Scoring, softmax: Softmax, adapter: AdapterState | None
    ) -> TokenScores:
        """`inputs` are further keywords for the model, which images need."""
        layout = {"position_ids": pack.positions[None], "runs": pack.runs} if self.packed else {}
        with self._embedding_as(adapter.embedding if adapter else None):
            logits = self.model(input_ids=pack.tokens[None], use_cache=False, **layout | inputs).logits
        if not self._hidden:
            raise InputError(f"model.path: {self.model.config.model_type} makes its logits without calling its head.")
        if self._probe is None:
            self._probe = logits.flatten().cpu()
            self.scale, self.cap = _scale_and_cap(self._probe, self.model.config.model_type)
        hidden = self._hidden.pop()[0, pack.predictors]
        return pack.for_each_target(
            self._score(hidden, pack.labels, scoring, softmax, adapter.head if adapter else None)
        )

    def _keep_hidden(self, hidden: Tensor) -> Tensor:
        self._hidden = [hidden]
        return torch.tensor([[PROBE]])

    def _embedding_as(self, lora: TableLora | None) -> AbstractContextManager[object]:
        if lora is None:
            return nullcontext()
        embedding, repeats = self.model.get_input_embeddings(), self.mesh.size() if self.mesh else 1
        scale = embedding_scale(embedding)
        # It comes before the hook that puts images' features in place.
        return embedding.register_forward_hook(lambda _, ids, x: lora.embed(ids[0], x, scale, repeats), prepend=True)

    def _score(
        self, hidden: Tensor, labels: Tensor, scoring: Scoring, softmax: Softmax, lora: TableLora | None
    ) -> TokenScores:
        """Each tensor rank takes a part of the vocabulary."""
        layer, mesh = self.model.get_output_embeddings(), self.mesh
        weight = lora.saved if lora and lora.saved is not None else layer.weight
        hidden, rows = hidden.to(weight.dtype), slice(0, len(weight))
        if mesh:
            rows = slice(*(len(weight) * (mesh.get_local_rank() + n) // mesh.size() for n in (0, 1)))
            hidden = copy_to_tp_region(hidden, mesh)
        weight, update = weight[rows], lora.head_update(hidden, rows) if lora else None
        if layer.bias is not None:
            weight = torch.cat([weight, layer.bias[rows, None]], dim=1)
            hidden = torch.cat([hidden, hidden.new_ones(len(hidden), 1)], dim=1)
        head = Head(weight, rows.start, self.scale, self.cap, mesh.get_group() if mesh else None, softmax)
        return head.score(hidden, labels, scoring, update)


def window_as_mask(*_: Any, local_size: int | None = None, **__: Any) -> Tensor | None:
    """Return an empty mask as wide as the sliding window, as some families tell their layers of it no other way."""
    return None if local_size is None else torch.empty(0, 0, 0, local_size)


def packed_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    """transformers calls this as its attention function, on [1, heads, tokens, size]."""
    window = mask.shape[-1] if mask is not None and mask.numel() == 0 else None
    extras = [None if window else mask, settings.get("softcap"), settings.get("position_bias")]
    if "runs" not in settings or any(extra is not None for extra in extras) or not getattr(module, "is_causal", True):
        raise InputError(f"data.packing: {type(module).__name__} cannot run on packs. Set it to false.")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    scale = settings.get("scaling") or q.shape[-1] ** -0.5
    if (sinks := settings.get("s_aux")) is not None:
        return sink_attention(q, k, v, settings["runs"], sinks.float(), scale, window)[None], None
    out = attention(q, k, v, settings["runs"], scale, window)
    if settings.get("blocks_in") == "all" or (settings.get("blocks_in") == "sliding" and window):
        out = with_blocks(out, q, k, v, settings["blocks"], scale, window)
    return out[None], None


def _scale_and_cap(logits: Tensor, family: str) -> tuple[float, float | None]:
    """Read the scale and cap from what the model made of the probe, as each family names them differently."""
    probe = torch.tensor(PROBE)
    if logits.shape == probe.shape:
        scale = float(logits[0] / probe[0])
        cap = float(logits[-1]) if logits[-1] < scale * probe[-1] / 2 else None
        if torch.allclose(logits, cap * torch.tanh(scale * probe / cap) if cap else scale * probe):
            return scale, cap
    raise InputError(
        f"model.path: {family} does more to its logits than scale and cap them, which fsdp2 cannot follow."
    )
