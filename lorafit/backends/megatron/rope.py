"""RoPE's frequencies and the attention scale, from transformers, which knows each family's scaling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorafit.backends.megatron.parts import Parts
from lorafit.models.families.spec import Latent


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    amplitude: float
    softmax_scale: float
    dtype: torch.dtype

    @classmethod
    def of(cls, parts: Parts) -> "Rope":
        model, attention = parts.plan.config.model, parts.shape.attention
        latent = attention if isinstance(attention, Latent) else None
        config = AutoConfig.from_pretrained(
            model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
        ).get_text_config()
        settings, scale = config.rope_parameters, attention.head_dim**-0.5
        if settings["rope_type"] == "default":
            share = settings.get("partial_rotary_factor") or 1.0
            size = latent.rope_dim if latent else int(share * attention.head_dim)
            frequencies, amplitude = 1 / settings["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
            if latent and settings["factor"] > 1:  # DeepSeek's YaRN also sharpens the softmax
                scale *= (1 + 0.1 * (settings.get("mscale_all_dim") or 0) * math.log(settings["factor"])) ** 2
        return cls(frequencies.to(parts.device), amplitude, scale, parts.dtype)

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None].float() * self.frequencies
        return (angles.cos() * self.amplitude).to(self.dtype), (angles.sin() * self.amplitude).to(self.dtype)
