"""The recipe's `dpo` and `kto` sections."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from lorafit.config.section import FOLLOWS_DATA, Section

DpoLoss = Literal["sigmoid", "ipo", "sigmoid_norm"]
Smoothing = Annotated[float, Field(ge=0, lt=0.5)]


class DpoConfig(Section):
    beta: float = Field(0.1, gt=0)
    """Scales the log-ratios to the reference. A higher one keeps the adapter nearer to it."""
    loss: DpoLoss = "sigmoid"
    """`sigmoid` is DPO's own. `ipo` and `sigmoid_norm` divide each side's log-ratio by its length."""
    label_smoothing: Smoothing = 0.0
    """With `sigmoid`: the share of pairs that are taken to be the wrong way round, as in TRL's `robust`."""
    sft_weight: float = Field(0.0, ge=0)
    """Add this many times the SFT loss of the chosen replies."""

    def problems(self) -> Iterator[str]:
        if self.label_smoothing and self.loss != "sigmoid":
            yield f"dpo.label_smoothing: has no effect with dpo.loss={self.loss}; remove it, or set dpo.loss=sigmoid"


class KtoConfig(Section):
    beta: float = Field(0.1, gt=0)
    """Scales the log-ratios to the reference. A higher one keeps the adapter nearer to it."""
    desirable_weight: float = Field(1.0, gt=0, json_schema_extra=FOLLOWS_DATA)
    """Multiplies the loss of a desirable reply. `auto` [balances the two labels](kto.md#unequal-labels)."""
    undesirable_weight: float = Field(1.0, gt=0, json_schema_extra=FOLLOWS_DATA)
    """Multiplies the loss of an undesirable reply. `auto` balances the two labels."""
