"""What a row becomes, and the counts of what happened to rows on the way."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lorafit.data.columns import Columns


class Record(NamedTuple):
    tokens: NDArray[np.integer]
    is_target: NDArray[np.bool_]
    extra: bytes = b""
    restated: bytes = b""  # what the tokens say, in another form; so it is no part of a fingerprint
    identity: bytes = b""  # whatever else tells this row from one with the same tokens


@dataclass
class Encoded:
    records: list[Record] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # before any was cut or dropped
    events: list[str] = field(default_factory=list)  # each is counted, and reads on from "3 rows: "
    lost_targets: int = 0  # tokens to train on that lay past the cut
    is_too_long: bool = False  # a prompt, which has no targets to lose, was dropped for its length
    is_split: bool = False  # the records are pieces of one text, and each is held out or not by itself


class Encoder(Protocol):
    def __call__(self, row: Columns) -> Encoded:
        """Raises BadRow."""
