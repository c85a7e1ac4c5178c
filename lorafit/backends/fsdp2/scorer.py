"""A transformers model as a function from a pack to its targets' log-probs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from lorafit.backends.fsdp2.layers import copy_to_tp_region
from lorafit.backends.protocol import DevicePack
from lorafit.errors import InputError
from lorafit.kernels.attention import attention, sink_attention
from lorafit.kernels.block_attention import with_blocks
from lorafit.kernels.logprobs import Logprobs, Softmax, token_logprobs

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
        self, pack: DevicePack, inputs: dict[str, Any], temperature: float, entropy: bool, softmax: Softmax
    ) -> Logprobs:
        """`inputs` are further keywords for the model, which images need."""
        layout = {"position_ids": pack.positions[None], "runs": pack.runs} if self.packed else {}
        logits = self.model(input_ids=pack.tokens[None], use_cache=False, **layout | inputs).logits
        if not self._hidden:
            raise InputError(f"model.path: {self.model.config.model_type} makes its logits without calling its head.")
        if self._probe is None:
            self._probe = logits.flatten().cpu()
            self.scale, self.cap = _scale_and_cap(self._probe, self.model.config.model_type)
        hidden, head, labels = self._own_vocabulary(self._hidden.pop()[0, pack.predictors], pack.labels)
        group = self.mesh.get_group() if self.mesh else None
        results = token_logprobs(
            hidden,
            head,
            labels,
            temperature=temperature,
            entropy=entropy,
            scale=self.scale,
            cap=self.cap,
            group=group,
            softmax=softmax,
        )
        return pack.for_each_target(*results)

    def _keep_hidden(self, hidden: Tensor) -> Tensor:
        self._hidden = [hidden]
        return torch.tensor([[PROBE]])

    def _own_vocabulary(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        head = self.model.get_output_embeddings()
        weight, hidden = head.weight, hidden.to(head.weight.dtype)
        if head.bias is not None:
            weight = torch.cat([weight, head.bias[:, None]], dim=1)
            hidden = torch.cat([hidden, hidden.new_ones(len(hidden), 1)], dim=1)
        if self.mesh is None:
            return hidden, weight, labels.clone()  # a view's offset into the pack would be compiled in
        first, last = (len(weight) * (self.mesh.get_local_rank() + n) // self.mesh.size() for n in (0, 1))
        return copy_to_tp_region(hidden, self.mesh), weight[first:last], labels - first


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
