"""Log-probs of the target tokens, a chunk of tokens at a time.

Under a frozen head, a token's log-prob depends on its own hidden state alone. So its derivative, one vector a token, is
made while the chunk's logits are at hand, whatever the loss; backward only scales it. A head with an adapter, or
several targets a position, needs the loss's gradient first, so there backward makes each chunk's logits again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lorafit.kernels.choice import CHUNK_TOKENS

type Softmax = Callable[..., tuple[Tensor, Tensor | None]]


class Scoring(NamedTuple):
    """What is wanted of each position."""

    temperature: float = 1.0
    entropy: bool = False
    top: int = 0  # this many of the likeliest tokens, in place of the labels


class TokenScores(NamedTuple):
    logprobs: Tensor  # fp32, in the labels' shape
    entropies: Tensor | None = None
    top_tokens: Tensor | None = None

    def each(self, change: Callable[[Tensor], Tensor]) -> "TokenScores":
        return TokenScores(change(self.logprobs), *(None if part is None else change(part) for part in self[1:]))


class HeadUpdate(NamedTuple):
    """An adapter adds `low @ lora_B.T` to the logits, and `extra` to those `columns`. Either may have no width."""

    low: Tensor  # [tokens, rank]
    lora_B: Tensor  # [this rank's rows, rank]
    extra: Tensor  # [tokens, columns]
    columns: Tensor


def softmax_parts(
    logits: Tensor, labels: Tensor, scale: float, cap: float | None, temperature: float, entropy: bool, gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Over this rank's vocabulary, return five figures a token, and the other words' weights in the derivative.

    Uncompiled, it overwrites fp32 logits: on a CPU, the page faults of each fresh copy cost more than its arithmetic.
    """
    z, slope = logits.to(torch.float32, copy=torch.compiler.is_compiling()).mul_(scale / temperature), None
    if cap is not None:
        bent = z.mul_(temperature / cap).tanh_()
        slope = 1 - bent * bent
        z = bent.mul_(cap / temperature)
    peak = z.amax(dim=1)
    at = labels.clamp(0, z.shape[1] - 1)[:, None]
    is_mine = at[:, 0] == labels
    chosen = z.gather(1, at)[:, 0] * is_mine
    chosen_slope = is_mine.float() if slope is None else slope.gather(1, at)[:, 0] * is_mine
    shifted = z.sub_(peak[:, None])
    weights = shifted.exp() if entropy else shifted.exp_()
    spread = shifted.mul_(weights).sum(dim=1) if entropy else torch.zeros_like(peak)
    figures = torch.stack([peak, weights.sum(dim=1), spread, chosen, chosen_slope], dim=1)
    if not gradient:
        return figures, None
    # The label's own term is added later in fp32: where its probability is near 1, bf16 would cancel it to noise.
    weights = (weights if slope is None else weights.mul_(slope)).to(logits.dtype)
    if torch.compiler.is_compiling():  # a mask is free where it is fused, and two more passes where it is not
        return figures, weights.masked_fill(torch.arange(z.shape[1], device=z.device) == labels[:, None], 0)
    return figures, weights.scatter_(1, at, weights.gather(1, at) * ~is_mine[:, None])


@dataclass(frozen=True)
class Head:
    """Its logits are `cap * tanh(scale * hidden weight' / cap)`.

    With a `group`, `weight` is this rank's rows, from the token `first` on. The gradients of the hidden states and of
    an update are then this rank's share, for the caller to sum.
    """

    weight: Tensor
    first: int = 0
    scale: float = 1.0
    cap: float | None = None
    group: dist.ProcessGroup | None = None
    softmax: Softmax = softmax_parts

    def score(self, hidden: Tensor, labels: Tensor, scoring: Scoring, update: HeadUpdate | None = None) -> TokenScores:
        """`labels` has a token for each hidden state, or a row of them."""
        labels = labels - self.first
        if scoring.top:
            return self._top(hidden, scoring, update)
        if update is None and labels.dim() == 1:
            return self._frozen(hidden, labels, scoring)
        several = labels if labels.dim() == 2 else labels[:, None]
        logprobs, entropies = _Recomputed.apply(self, scoring, several, hidden, *update or [None] * 4)
        return TokenScores(logprobs.view(labels.shape), entropies if scoring.entropy else None)

    @property
    def is_split(self) -> bool:
        return self.group is not None and self.group.size() > 1

    def chunks(self, hidden: Tensor, update: HeadUpdate | None) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's rows of `hidden`, and its logits before the scale and the cap."""
        step = CHUNK_TOKENS[hidden.device.type]
        lora_B = update.lora_B.to(hidden.dtype) if update and update.lora_B.numel() else None
        for chunk in (slice(start, start + step) for start in range(0, len(hidden), step)):
            logits = hidden[chunk] @ self.weight.T
            if update and lora_B is not None:
                logits.addmm_(update.low[chunk], lora_B.T)
            if update and len(update.columns):
                logits.index_add_(1, update.columns, update.extra[chunk])
            yield chunk, logits
            del logits  # or two chunks of them would be alive at once

    def parts(
        self, logits: Tensor, labels: Tensor | None, temperature: float, entropy: bool, gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Call the softmax, which may overwrite the logits. With no `labels`, no token is set apart."""
        count = len(logits)
        # A view, or a size of 1, would be compiled apart.
        labels = logits.new_full((count,), -1, dtype=torch.int64) if labels is None else labels.detach()
        if count == 1:
            logits, labels = logits.repeat(2, 1), labels.repeat(2)
        figures, weights = self.softmax(logits, labels, self.scale, self.cap, temperature, entropy, gradient)
        return figures[:count], None if weights is None else weights[:count]

    def bent(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor | float]:
        """Return what the softmax makes of a few logits before it normalises them, and the cap's slope there."""
        z = logits.float() * self.scale
        if self.cap is None:
            return z / temperature, 1.0
        bent = (z / self.cap).tanh()
        return bent * (self.cap / temperature), 1 - bent * bent

    def _frozen(self, hidden: Tensor, labels: Tensor, scoring: Scoring) -> TokenScores:
        gradient, head = torch.is_grad_enabled() and hidden.requires_grad, self.weight
        with torch.no_grad():
            figures = hidden.new_empty(len(hidden), 5, dtype=torch.float32)
            others = torch.empty_like(hidden) if gradient else None
            for chunk, logits in self.chunks(hidden, None):
                figures[chunk], weights = self.parts(logits, labels[chunk], *scoring[:2], gradient)
                if others is not None and weights is not None:
                    torch.mm(weights, head, out=others[chunk])
                del logits, weights
            logprobs, entropies, share = _over_vocabulary(figures, self.group)
            if others is not None:
                own = -torch.expm1(logprobs) * figures[:, 4]
                derivative = head[labels.clamp(0, len(head) - 1)] * own[:, None]
                derivative = derivative.addcmul_(others, share[:, None], value=-1).to(hidden.dtype)
        if gradient:
            logprobs = _KnownDerivative.apply(hidden, logprobs, derivative, self.scale / scoring.temperature)
        return TokenScores(logprobs, entropies if scoring.entropy else None)

    @torch.no_grad()
    def _top(self, hidden: Tensor, scoring: Scoring, update: HeadUpdate | None) -> TokenScores:
        """Each tensor rank offers its own likeliest tokens, and the best of those candidates are the best of all."""
        figures, own = hidden.new_empty(len(hidden), 5, dtype=torch.float32), min(scoring.top, len(self.weight))
        values, tokens = figures.new_empty(len(hidden), own), figures.new_empty(len(hidden), own, dtype=torch.int64)
        for chunk, logits in self.chunks(hidden, update):
            values[chunk], tokens[chunk] = logits.topk(own)
            figures[chunk] = self.parts(logits, None, scoring.temperature, False, False)[0]
            del logits
        logprobs = self.bent(values, scoring.temperature)[0] + _over_vocabulary(figures, self.group)[0][:, None]
        tokens += self.first
        if self.is_split:
            offers = F.pad(logprobs, (0, scoring.top - own), value=-torch.inf), F.pad(tokens, (0, scoring.top - own))
            logprobs, tokens = (_side_by_side(offer, self.group) for offer in offers)
            logprobs, best = logprobs.topk(scoring.top)
            tokens = tokens.gather(1, best)
        return TokenScores(logprobs, None, tokens)


def _side_by_side(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    return torch.cat(parts, dim=1)


class _Recomputed(torch.autograd.Function):
    """Log-probs of [tokens, K] labels. Only a few numbers a label are kept for backward."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, scoring: Scoring, labels: Tensor, hidden: Tensor, *update: Tensor
    ) -> tuple[Tensor, Tensor]:
        at = labels.clamp(0, len(head.weight) - 1)
        figures = hidden.new_empty(len(hidden), 5, dtype=torch.float32)
        picked = figures.new_empty(labels.shape)
        for chunk, logits in head.chunks(hidden, _as_update(update)):
            picked[chunk] = logits.gather(1, at[chunk])
            figures[chunk] = head.parts(logits, None, *scoring[:2], False)[0]
            del logits
        offset, entropies, share = _over_vocabulary(figures, head.group)  # with no label, -logsumexp comes first
        z, slope = head.bent(picked, scoring.temperature)
        is_mine, at_logprobs = at == labels, z + offset[:, None]
        logprobs = at_logprobs * is_mine
        if head.is_split:
            dist.all_reduce(logprobs, group=head.group)
        ctx.head, ctx.temperature, ctx.slope = head, scoring.temperature, slope
        ctx.save_for_backward(at, is_mine, at_logprobs.exp(), share, hidden, *update)
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        at, is_mine, chances, share, hidden, *rest = ctx.saved_tensors
        head, update = ctx.head, _as_update(rest)
        grad = grad * (head.scale / ctx.temperature)
        total, own = grad.sum(dim=1, keepdim=True), grad * is_mine
        slope = torch.ones_like(grad) * ctx.slope
        d_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[3] else None
        grads = [torch.zeros_like(part) for part in update[:3]] if update else []
        lora_B = update.lora_B.to(hidden.dtype) if update else None
        for chunk, logits in head.chunks(hidden, update):
            d_logits = head.parts(logits, None, ctx.temperature, False, True)[1]
            d_logits.mul_(-total[chunk] * share[chunk, None])
            # The labels' own terms are made in fp32, as bf16 would cancel them. A token may be a label twice.
            asked = ((at[chunk, :, None] == at[chunk, None]) * own[chunk, None]).sum(dim=2)
            d_logits.scatter_(1, at[chunk], ((asked - total[chunk] * chances[chunk]) * slope[chunk]).to(d_logits.dtype))
            if d_hidden is not None:
                torch.mm(d_logits, head.weight, out=d_hidden[chunk])
            if update and lora_B is not None and lora_B.numel():
                grads[0][chunk] = d_logits @ lora_B
                grads[1] += d_logits.T @ update.low[chunk]
            if update and len(update.columns):
                grads[2][chunk] = d_logits[:, update.columns]
            del logits, d_logits
        return None, None, None, d_hidden, *(grads or (None, None, None)), None


def _as_update(parts: Any) -> HeadUpdate | None:
    return None if parts[0] is None else HeadUpdate(*parts)


def _over_vocabulary(figures: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return log-probs, entropies, and the factor that turns this rank's weights into probabilities."""
    peak, total, spread, chosen, _ = figures.unbind(dim=1)
    is_split = group is not None and group.size() > 1
    highest = peak.clone()
    if is_split:
        dist.all_reduce(highest, dist.ReduceOp.MAX, group)
    below = peak - highest
    sums = torch.stack([below.exp() * total, below.exp() * (spread + below * total), chosen])
    if is_split:
        dist.all_reduce(sums, group=group)
    total, spread, chosen = sums
    return chosen - highest - total.log(), total.log() - spread / total, below.exp() / total


class _KnownDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logprobs: Tensor, derivative: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(derivative)
        ctx.factor = factor
        return logprobs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (derivative,) = ctx.saved_tensors
        return torch.mul(derivative, grad[:, None] * ctx.factor, out=torch.empty_like(derivative)), None, None, None
