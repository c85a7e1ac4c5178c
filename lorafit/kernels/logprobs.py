"""Log-probs of the target tokens under a frozen head, a chunk of tokens at a time.

The head gets no gradient, and a token's log-prob depends on its own hidden state alone. So its derivative, one vector
a token, is made while the chunk's logits are at hand, whatever the loss; backward only scales it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lorafit.kernels.choice import CHUNK_TOKENS

type Logprobs = tuple[Tensor, Tensor | None]  # log-probs and entropies
type Softmax = Callable[..., tuple[Tensor, Tensor | None]]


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


def token_logprobs(
    hidden: Tensor,
    head: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    scale: float = 1.0,
    cap: float | None = None,
    group: dist.ProcessGroup | None = None,
    softmax: Softmax = softmax_parts,
) -> Logprobs:
    """Return the labels' fp32 log-probs, and entropies if asked. Logits are `cap * tanh(scale * hidden head' / cap)`.

    With a `group`, `head` is this rank's rows and `labels` count from its first. The gradient of `hidden` is then this
    rank's share, for the caller to sum.
    """
    gradient = torch.is_grad_enabled() and hidden.requires_grad
    with torch.no_grad():
        figures = hidden.new_empty(len(hidden), 5, dtype=torch.float32)
        others = torch.empty_like(hidden) if gradient else None
        step = CHUNK_TOKENS[hidden.device.type]
        for start in range(0, len(hidden), step):
            chunk = slice(start, start + step)
            rows, wanted = hidden[chunk], labels[chunk].detach()  # a view would be compiled apart from a copy
            count = len(rows)
            if count == 1:  # a size of 1 would be compiled apart
                rows, wanted = rows.repeat(2, 1), wanted.repeat(2)
            found, weights = softmax(rows @ head.T, wanted, scale, cap, temperature, entropy, gradient)
            figures[chunk] = found[:count]
            if others is not None and weights is not None:
                torch.mm(weights[:count], head, out=others[chunk])
            del weights  # or two chunks of them would be alive at once
        logprobs, entropies, share = _over_vocabulary(figures, group)
        if others is not None:
            own = -torch.expm1(logprobs) * figures[:, 4]
            derivative = head[labels.clamp(0, len(head) - 1)] * own[:, None]
            derivative = derivative.addcmul_(others, share[:, None], value=-1).to(hidden.dtype)
    if gradient:
        logprobs = _KnownDerivative.apply(hidden, logprobs, derivative, scale / temperature)
    return logprobs, entropies if entropy else None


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
