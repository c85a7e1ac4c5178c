"""Each kernel against its formula in fp32, in value and gradient, on this device and at a model's own sizes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lorafit.kernels import choice, fp8, mxfp4
from lorafit.kernels.attention import attention
from lorafit.kernels.attention_reference import FLAT, TREE, dense_attention
from lorafit.kernels.delta_rule import delta_rule, stepwise_delta_rule
from lorafit.kernels.grouped import grouped_linear
from lorafit.kernels.logprobs import Softmax, softmax_parts, token_logprobs
from lorafit.kernels.lora import lora_linear, spare_copy, widened, with_spare
from lorafit.kernels.mlp import Adapted, gated_mlp
from lorafit.kernels.pointwise import swiglu

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}  # of the error's norm, as a share of the result's
TOKENS = 200
LONG = (1100, -1, 60, -1)  # a pack for the kernels that only long sequences get
EXPERT_TOKENS = (70, 0, 1, 129)  # one expert is idle


@dataclass(frozen=True)
class Sizes:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    hidden: int
    vocab: int
    width: int  # of a dense MLP
    expert_width: int | None
    rank: int
    fp8: bool
    delta_net: tuple[int, int, int, int] | None = None  # key heads, value heads, and the size of each
    mxfp4: bool = False


class Finding(NamedTuple):
    operation: str
    kernel: str
    error: float | None  # the worst, of the value and the gradients; None if the kernel raised
    problem: str | None  # None if it passed


class Check:
    """`softmax` is the compiled one, if the run compiles."""

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype, softmax: Softmax | None) -> None:
        self.sizes, self.device, self.dtype, self.softmax = sizes, device, dtype, softmax
        self.random = torch.Generator(device).manual_seed(0)

    def findings(self) -> Iterator[Finding]:
        """For each operation, its kernels in the table's order until one passes."""
        sizes, expert = self.sizes, self.sizes.expert_width
        operations: dict[str, tuple[Callable[[str], Iterator[float]], int] | None] = {
            "attention": (self._attention, sizes.head_size),
            "delta_rule": (self._delta_rule, sizes.delta_net[2]) if sizes.delta_net else None,
            "mxfp4": (self._mxfp4, 0) if sizes.mxfp4 else None,
            "lora": (self._lora, 0),
            "mlp": (self._mlp, sizes.rank) if self.dtype == torch.bfloat16 and self.device.type == "cuda" else None,
            "grouped": (self._grouped, math.gcd(sizes.hidden, expert)) if expert else None,
            "grouped_lora": (self._grouped_lora, 0) if expert else None,
            "fp8": (self._fp8, math.gcd(sizes.hidden, sizes.width)) if sizes.fp8 else None,
            "logprobs": (self._logprobs, 0),
        }
        for operation, (errors, size) in ((name, each) for name, each in operations.items() if each):
            for kernel in choice.usable(operation, self.device, self.dtype, size):
                if kernel == "compiled" and self.softmax is None:
                    continue
                yield (finding := self._judge(operation, kernel, errors))
                if finding.problem is None and kernel != "cudnn":  # it leaves short sequences to the next
                    break

    def _judge(self, operation: str, kernel: str, errors: Callable[[str], Iterator[float]]) -> Finding:
        try:
            error = max(math.inf if math.isnan(error) else error for error in errors(kernel))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            first_line = str(failure).strip().partition("\n")[0]
            return Finding(operation, kernel, None, f"it raised {type(failure).__name__}: {first_line}")
        tolerance = TOLERANCE[self.dtype]
        problem = f"it differs from its formula by {error:.2g}, and {tolerance:g} is allowed"
        return Finding(operation, kernel, error, problem if error > tolerance else None)

    def _normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=std, generator=self.random)

    def _compare(
        self, kernel: Callable[..., Tensor], formula: Callable[..., Tensor], *inputs: Tensor
    ) -> Iterator[float]:
        ours, exact = ([x.detach().to(dtype).requires_grad_() for x in inputs] for dtype in (self.dtype, torch.float32))
        value, expected = kernel(*ours), formula(*exact)
        grad = self._normal(*value.shape)
        found = value, *torch.autograd.grad(value, ours, grad.to(value.dtype))
        wanted = expected, *torch.autograd.grad(expected, exact, grad.float())
        yield from (_error(*pair) for pair in zip(found, wanted, strict=True))

    def _attention(self, kernel: str) -> Iterator[float]:
        sizes = self.sizes
        windows = [None, 50] if sizes.window and kernel != "cudnn" else [None]
        for pack, window in ((pack, window) for pack in (FLAT, TREE, LONG) for window in windows):
            settings = {"runs": torch.tensor(pack), "scale": sizes.head_size**-0.5, "window": window}
            heads = sizes.heads, sizes.kv_heads, sizes.kv_heads
            inputs = (self._normal(sum(pack[::2]), count, sizes.head_size) for count in heads)
            fused = partial(attention, kernel=kernel, **settings)
            yield from self._compare(fused, partial(dense_attention, **settings), *inputs)

    def _delta_rule(self, kernel: str) -> Iterator[float]:
        """The plain kernel is the others' reference. The formula keeps every token's state, so it gets two heads."""
        assert self.sizes.delta_net
        key_heads, heads, key_size, size = self.sizes.delta_net
        formula: Callable[..., Tensor] = partial(delta_rule, kernel=choice.PLAIN)
        if kernel == choice.PLAIN:
            key_heads, heads, formula = 1, 2, stepwise_delta_rule
        for pack in (FLAT, TREE):
            tokens, runs = sum(pack[::2]), torch.tensor(pack)
            q, k = (torch.nn.functional.normalize(self._normal(tokens, key_heads, key_size), dim=2) for _ in "qk")
            g, beta = -self._normal(tokens, heads, std=0.05).abs(), self._normal(tokens, heads).sigmoid()
            yield from self._compare(
                lambda q, k, v, g, beta, runs=runs: delta_rule(q, k, v, g.float(), beta, runs, kernel),
                partial(formula, runs=runs),
                *(q, k, self._normal(tokens, heads, size), g, beta),
            )

    def _mxfp4(self, kernel: str) -> Iterator[float]:
        draw = partial(torch.randint, dtype=torch.uint8, device=self.device, generator=self.random)
        blocks, scales = draw(256, (TOKENS, mxfp4.BLOCK // 2)), draw(125, 130, (TOKENS,))
        codes = torch.stack([blocks & 15, blocks >> 4], dim=2).flatten(1).float()
        sign, exponent, mantissa = 1 - 2 * (codes // 8), codes % 8 // 2, codes % 2
        values = sign * torch.where(exponent > 0, (2 + mantissa) * 2**exponent / 4, mantissa / 2)
        yield _error(mxfp4.expand(blocks, scales, self.dtype, kernel), values * 2 ** (scales[:, None] - 127.0))

    def _lora(self, kernel: str) -> Iterator[float]:
        hidden, width, rank = self.sizes.hidden, self.sizes.width, self.sizes.rank
        for outputs, inputs in ((width, hidden), (hidden, width)):
            stored = self._normal(*with_spare(outputs, inputs, rank), std=inputs**-0.5)
            weight, down, up = stored[:outputs, :inputs], self._normal(rank, inputs), self._normal(outputs, rank)
            down *= (rank * inputs) ** -0.5  # so that the adapter adds as much as the weight gives
            used = weight
            if kernel == "widened" and outputs != inputs:
                spare_copy(stored, down, up)()
                used = widened(stored, down, up)
            yield from self._compare(
                lambda x, down, up, used=used: lora_linear(x, used, down, up),
                lambda x, down, up, weight=weight: x @ weight.float().T + x @ down.T @ up.T,
                *(self._normal(TOKENS, inputs), down, up),
            )

    def _mlp(self, kernel: str) -> Iterator[float]:
        hidden, width, rank = self.sizes.hidden, self.sizes.width, self.sizes.rank
        first, second = self._normal(2 * width, hidden, std=hidden**-0.5), self._normal(hidden, width, std=width**-0.5)
        shapes = (rank, hidden), (2 * width, rank), (rank, width), (hidden, rank)

        def unfused(x: Tensor, *factors: Tensor) -> Tensor:
            inner = swiglu(lora_linear(x, first.to(x.dtype), *factors[:2]))
            return lora_linear(inner, second.to(x.dtype), *factors[2:])

        def fused(x: Tensor, down1: Tensor, up1: Tensor, down2: Tensor, up2: Tensor) -> Tensor:
            return gated_mlp(x, Adapted(first, down1, up1, rank), Adapted(second, down2, up2, rank))

        factors = (self._normal(*shape, std=shape[1] ** -0.5) for shape in shapes)
        return self._compare(
            unfused if kernel == choice.PLAIN else fused, unfused, self._normal(TOKENS, hidden), *factors
        )

    def _experts(self, kernel: str, outputs: int, inputs: int, is_trained: bool) -> Iterator[float]:
        ends = torch.tensor(EXPERT_TOKENS, device=self.device).cumsum(0, dtype=torch.int32)
        x, frozen = self._normal(sum(EXPERT_TOKENS), inputs), self._normal(len(ends), outputs, inputs)

        def formula(x: Tensor, weights: Tensor = frozen) -> Tensor:
            return torch.cat(
                [rows @ each.float().T for rows, each in zip(x.split(EXPERT_TOKENS), weights, strict=True)]
            )

        def grouped(x: Tensor, weights: Tensor = frozen) -> Tensor:
            return grouped_linear(x, weights, ends, kernel)

        return self._compare(grouped, formula, x, *[frozen] * is_trained)

    def _grouped(self, kernel: str) -> Iterator[float]:
        assert self.sizes.expert_width
        yield from self._experts(kernel, 2 * self.sizes.expert_width, self.sizes.hidden, is_trained=False)

    def _grouped_lora(self, kernel: str) -> Iterator[float]:
        assert self.sizes.expert_width
        yield from self._experts(kernel, self.sizes.rank, self.sizes.hidden, is_trained=True)
        yield from self._experts(kernel, 2 * self.sizes.expert_width, self.sizes.rank, is_trained=True)

    def _fp8(self, kernel: str) -> Iterator[float]:
        def rounded(x: Tensor) -> Tensor:
            values, scales = fp8.quantize_rows(x)
            return values.float() * scales

        x, grad = self._normal(TOKENS, self.sizes.hidden).requires_grad_(), self._normal(TOKENS, self.sizes.width)
        values, scales = fp8.quantize_rows(self._normal(self.sizes.width, self.sizes.hidden))
        y = fp8.fp8_linear(x, values, values.T.contiguous(), scales[:, 0], kernel)
        yield _error(y, rounded(x.detach()) @ (values.float() * scales).T)
        yield _error(torch.autograd.grad(y, x, grad)[0], rounded(grad * scales.T) @ values.float())

    def _logprobs(self, kernel: str) -> Iterator[float]:
        sizes, tokens = self.sizes, choice.CHUNK_TOKENS[self.device.type]
        head = self._normal(sizes.vocab, sizes.hidden, std=sizes.hidden**-0.5)
        labels = torch.randint(sizes.vocab, (tokens,), device=self.device, generator=self.random)
        softmax = self.softmax if self.softmax and kernel == "compiled" else softmax_parts
        yield from self._compare(
            lambda hidden: token_logprobs(hidden, head, labels, softmax=softmax)[0],
            lambda hidden: -torch.nn.functional.cross_entropy(hidden @ head.float().T, labels, reduction="none"),
            self._normal(tokens, sizes.hidden),
        )


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found.detach() - wanted.detach()).norm() / wanted.detach().norm())
