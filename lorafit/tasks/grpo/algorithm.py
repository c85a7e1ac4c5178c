"""What each `grpo.loss` stands for."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lorafit.config.grpo import GrpoConfig
from lorafit.rl.episode import Sample

LOSS_KEYS = ("clip_low", "clip_high", "dual_clip", "kl_coef", "kl_cap", "tis_cap")


@dataclass(frozen=True)
class Algorithm:
    # Over what the token losses are averaged: each sequence and then the batch; the batch's tokens; or a constant,
    # the tokens that the batch would have if every completion ran to the limit.
    average: Literal["sequence", "token", "constant"]
    ratio: Literal["token", "sequence", "weight"] = "token"  # `weight` clips a token's weight, not its update
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    divide_by_std: bool = True
    kl_coef: float = 0.0
    kl_cap: float | None = None
    tis_cap: float | None = None
    resample_rounds: int = 0
    overlong_tokens: int = 0
    mask_truncated: bool = False
    max_new_tokens: int = 0

    @classmethod
    def of(cls, grpo: GrpoConfig, max_new_tokens: int) -> "Algorithm":
        published = {
            "grpo": cls("sequence"),
            "dapo": cls("token", clip_high=0.28, resample_rounds=3, overlong_tokens=max_new_tokens // 5),
            "dr_grpo": cls("constant", divide_by_std=False),
            "gspo": cls("sequence", ratio="sequence", clip_low=3e-4, clip_high=4e-4),
            "cispo": cls("token", ratio="weight", clip_low=1.0, clip_high=4.0),
        }[grpo.loss]
        keys = {*LOSS_KEYS, "resample_rounds", "overlong_tokens", "mask_truncated"}
        return replace(published, max_new_tokens=max_new_tokens, **grpo.model_dump(include=keys, exclude_none=True))

    @property
    def loss_options(self) -> dict[str, Any]:
        """Those of the Engine's `policy` loss."""
        return {name: getattr(self, name) for name in ("ratio", *LOSS_KEYS)}

    def trains_on(self, sample: Sample) -> bool:
        return sample.score.reward is not None and not (self.mask_truncated and sample.truncated)
