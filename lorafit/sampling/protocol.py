"""What is asked of a sampler, and what it answers."""

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from lorafit.adapters.spec import AdapterSpec, Projection
    from lorafit.models.tokenizer import Tokenizer
    from lorafit.sampling.weights import Extent, Part

type Answer = Future[list[Completion]]

MOST_TOP_LOGPROBS = 100


@dataclass(frozen=True)
class Request:
    """Asks for `count` completions of one prompt. The temperature applies first, then `top_k`, then `top_p`."""

    tokens: list[int]
    count: int
    max_tokens: int
    seed: int
    temperature: float = 1.0  # 0 is greedy
    stop: Sequence[str] = ()  # strings that end a completion, besides the model's stop tokens
    top_p: float = 1.0  # keeps the fewest likeliest tokens whose probabilities add up to this
    top_k: int = 0  # keeps this many of the likeliest tokens; 0 keeps all
    stop_ids: Sequence[int] | None = None  # tokens that end a completion; by default those of the policy being served
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place
    engine: int | None = None  # the copy of the model that must answer, as it has the prompt cached; None takes any

    @property
    def drops_tokens(self) -> bool:
        """Whether `top_k` or `top_p` may leave tokens out. Greedy decoding ignores both."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)

    def ends_in_stop_string(self, tokens: list[int], tokenizer: "Tokenizer") -> bool:
        """Searches the last tokens only. Each is at least a byte, and one more keeps a leading space in the text."""
        return any(text in tokenizer.decode(tokens[-len(text.encode()) - 1 :]) for text in self.stop)


@dataclass(frozen=True)
class Completion:
    """What the model wrote after a prompt.

    The `logprobs` are of the distribution that was drawn from: after the temperature, and renormalised over what
    `top_k` and `top_p` keep. A greedy completion has the model's own, at temperature 1.
    """

    tokens: list[int]  # as sampled, with the token that ended it; never decoded and encoded again
    logprobs: list[float]
    truncated: bool  # cut off at the limit
    version: str  # names the weights that sampled its first token
    updates: list[tuple[int, str]] = field(default_factory=list)  # where each later version took over, and its name
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)  # each token's (id, logprob), best first

    @property
    def versions(self) -> list[str]:
        """The version that sampled each token."""
        versions = [self.version] * len(self.tokens)
        for start, version in self.updates:
            versions[start:] = [version] * (len(versions) - start)
        return versions


class LocalSampler(Protocol):
    """One rank's part of the sampler. All ranks call `load_base`, `sync` and `sleep` together.

    It holds any number of adapters, each under its version, or else one version of merged weights.
    """

    @property
    def engines(self) -> int:
        """How many copies of the model this rank drives. There may be none."""

    @property
    def needs(self) -> "Extent":
        """What the next sync must bring. Rank 0's answer counts."""

    @property
    def base_needs(self) -> "Extent | None":
        """What `load_base` must bring before the next sync, or None. Rank 0's answer counts."""

    def load_base(self, projections: Sequence["Projection"], weights: Iterable["Part"]) -> None:
        """Take the trainer's quantised weights of these projections, expanded, in place of the checkpoint's."""

    def sync(self, spec: "AdapterSpec", weights: Iterable["Part"], version: str) -> None:
        """Wake up and add this version, from `WeightSource.parts`. No request may be running if it comes merged."""

    def submit(self, engine: int, version: str, requests: Sequence[Request]) -> list[Answer]:
        """Start these requests, and return at once."""

    def interrupt(self, answers: Collection[Answer]) -> None:
        """Have these requests answer with the tokens that they have, as truncated. It does not wait for them."""

    def keep_only(self, versions: Collection[str]) -> None:
        """Forget every other adapter."""

    def sleep(self) -> None:
        """Give the GPUs back to the trainer, until the next sync."""
