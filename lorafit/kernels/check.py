"""Checks each kernel against its formula in fp32, in value and gradient, on this device and at a model's own sizes.

Triton compiles a binary for each set of sizes, and the libraries choose their code by them, so only the number of
tokens differs from the step's.
"""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from lorafit.kernels import choice, fp8, mxfp4
from lorafit.kernels.attention import attention
from lorafit.kernels.delta_rule import delta_rule, stepwise_delta_rule
from lorafit.kernels.experts import grouped_linear
from lorafit.kernels.logprobs import Head, Scoring, Softmax, softmax_parts
from lorafit.kernels.lora import Adapted, gated_mlp, lora_linear, spare_copy, widened, with_spare
from lorafit.kernels.pointwise import swiglu

# Two packs, as `attention`'s `runs`: sequences of several lengths, and a tree with branches on two levels.
FLAT = (200, -1, 1, -1, 55, -1)
TREE = (150, -1, 40, 99, 1, 99, 30, 159, 35, -1)
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}  # of the error's norm, as a share of the result's
TOKENS = 200
LONG = (1100, -1, 60, -1)  # a pack for the kernels that only long sequences get
EXPERT_TOKENS = (70, 0, 1, 129)  # in turn, so some experts are idle
MXFP4_BLOCKS = 208  # Triton has one binary for counts that 16 divides, as any real model's does
ADAPTER_OPERATIONS = ("lora", "mlp", "grouped_lora")  # whose kernels depend on the adapter's rank

type Errors = Callable[[str], Iterator[float]]  # of the named kernel


class Heads(NamedTuple):
    """The heads of one call of attention."""

    queries: int
    keys: int
    size: int
    has_window: bool = False


class LinearSize(NamedTuple):
    """The size of a rank's part of a linear layer."""

    rows: int
    columns: int
    rank: int  # of its stacked A's; 0 without an adapter
    spare: int = 0  # rows or columns that the weight has for them


@dataclass(frozen=True)
class Sizes:
    """Every distinct size that a rank's kernels get in a step."""

    hidden: int
    vocab: int
    attention: tuple[Heads, ...] = ()
    dense: tuple[LinearSize, ...] = ()
    mlps: tuple[tuple[LinearSize, LinearSize], ...] = ()  # gate_up and down, of those that the fused kernel could take
    experts: tuple[LinearSize, ...] = ()
    expert_count: int = len(EXPERT_TOKENS)
    fp8: bool = False
    delta_net: tuple[int, int, int, int] | None = None  # key heads, value heads, and the size of each
    mxfp4: bool = False
    temperature: float = 1.0
    entropy: bool = False


class KernelFinding(NamedTuple):
    operation: str
    kernel: str
    error: float | None  # the worst, of the value and the gradients; None if the kernel raised
    problem: str | None  # None if it passed


class Check:
    """`softmax` is the compiled one, if the run compiles."""

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype, softmax: Softmax | None) -> None:
        self.sizes, self.device, self.dtype, self.softmax = sizes, device, dtype, softmax
        self.random = torch.Generator(device).manual_seed(0)
        self._failed: set[tuple[str, str]] = set()

    def findings(self, only: Container[str] | None = None) -> Iterator[KernelFinding]:
        """For each use of an operation, try its kernels in the table's order until one passes."""
        for operation, errors, size in self._uses():
            if only is not None and operation not in only:
                continue
            for kernel in choice.usable(operation, self.device, self.dtype, size):
                if (operation, kernel) in self._failed or (kernel == "compiled" and self.softmax is None):
                    continue
                yield (finding := self._judge(operation, kernel, errors))
                if finding.problem:
                    self._failed.add((operation, kernel))
                elif kernel != "cudnn":  # it leaves short sequences to the next
                    break

    def _uses(self) -> Iterator[tuple[str, Errors, int]]:
        """Yield each use of an operation, with the size by which the table chooses its kernel."""
        sizes = self.sizes
        for heads in sizes.attention:
            yield "attention", partial(self._attention, heads), heads.size
        if sizes.delta_net:
            yield "delta_rule", self._delta_rule, sizes.delta_net[2]
        if sizes.mxfp4:
            yield "mxfp4", self._mxfp4, 0
        for linear in sizes.dense:
            if linear.rank:
                yield "lora", partial(self._lora, linear), 0
            if sizes.fp8:
                yield "fp8", partial(self._fp8, linear), math.gcd(linear.rows, linear.columns)
        for gate_up, out in sizes.mlps if self.dtype == torch.bfloat16 and self.device.type == "cuda" else ():
            yield "mlp", partial(self._mlp, gate_up, out), max(gate_up.rank, out.rank)
        for linear in sizes.experts:
            yield "grouped", partial(self._grouped, linear), math.gcd(linear.rows, linear.columns)
            if linear.rank:
                yield "grouped_lora", partial(self._grouped_lora, linear), 0
        yield "logprobs", self._logprobs, 0

    def _judge(self, operation: str, kernel: str, errors: Errors) -> KernelFinding:
        try:
            error = max(math.inf if math.isnan(error) else error for error in errors(kernel))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            first_line = str(failure).strip().partition("\n")[0]
            return KernelFinding(operation, kernel, None, f"it raised {type(failure).__name__}: {first_line}")
        tolerance = TOLERANCE[self.dtype]
        problem = f"it differs from its formula by {error:.2g}, and {tolerance:g} is allowed"
        return KernelFinding(operation, kernel, error, problem if error > tolerance else None)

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

    def _attention(self, heads: Heads, kernel: str) -> Iterator[float]:
        windows = [None, 50] if heads.has_window and kernel != "cudnn" else [None]
        for pack, window in ((pack, window) for pack in (FLAT, TREE, LONG) for window in windows):
            settings = {"runs": torch.tensor(pack), "scale": heads.size**-0.5, "window": window}
            counts = heads.queries, heads.keys, heads.keys
            inputs = (self._normal(sum(pack[::2]), count, heads.size) for count in counts)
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
        blocks, scales = draw(256, (MXFP4_BLOCKS, mxfp4.BLOCK // 2)), draw(125, 130, (MXFP4_BLOCKS,))
        codes = torch.stack([blocks & 15, blocks >> 4], dim=2).flatten(1).float()
        sign, exponent, mantissa = 1 - 2 * (codes // 8), codes % 8 // 2, codes % 2
        values = sign * torch.where(exponent > 0, (2 + mantissa) * 2**exponent / 4, mantissa / 2)
        yield _error(mxfp4.expand(blocks, scales, self.dtype, kernel), values * 2 ** (scales[:, None] - 127.0))

    def _adapted(self, linear: LinearSize, may_widen: bool) -> tuple[Tensor, Adapted]:
        """Return a random weight, and the same with an adapter, laid out as the step has them."""
        rows, columns, rank, spare = linear
        widens = may_widen and rank <= spare
        padded = choice.padded_rank(rank, widens and self.device.type == "cuda")
        stored = self._normal(*with_spare(rows, columns, spare), std=columns**-0.5)
        # These scales make the adapter add as much as the weight gives.
        lora_A, lora_B = self._normal(padded, columns, std=columns**-0.5), self._normal(rows, padded, std=rank**-0.5)
        lora_A[rank:], lora_B[:, rank:] = 0, 0
        if widens:
            spare_copy(stored, lora_A, lora_B)()
        weight = stored[:rows, :columns]
        return weight, Adapted(widened(stored, lora_A, lora_B) if widens else weight, lora_A, lora_B, rank)

    def _lora(self, linear: LinearSize, kernel: str) -> Iterator[float]:
        weight, adapted = self._adapted(linear, kernel == "widened")
        return self._compare(
            lambda x, lora_A, lora_B: lora_linear(x, adapted.weight, lora_A, lora_B),
            lambda x, lora_A, lora_B: x @ weight.float().T + x @ lora_A.T @ lora_B.T,
            *(self._normal(TOKENS, linear.columns), adapted.lora_A, adapted.lora_B),
        )

    def _mlp(self, gate_up: LinearSize, out: LinearSize, kernel: str) -> Iterator[float]:
        widens = ("lora", "widened") not in self._failed | choice.rejected
        (weight1, first), (weight2, second) = self._adapted(gate_up, widens), self._adapted(out, widens)

        def unfused(x: Tensor, *factors: Tensor) -> Tensor:
            inner = swiglu(lora_linear(x, weight1.to(x.dtype), *factors[:2]))
            return lora_linear(inner, weight2.to(x.dtype), *factors[2:])

        def fused(x: Tensor, lora_A1: Tensor, lora_B1: Tensor, lora_A2: Tensor, lora_B2: Tensor) -> Tensor:
            one, two = first._replace(lora_A=lora_A1, lora_B=lora_B1), second._replace(lora_A=lora_A2, lora_B=lora_B2)
            return gated_mlp(x, one, two)

        inputs = self._normal(TOKENS, gate_up.columns), first.lora_A, first.lora_B, second.lora_A, second.lora_B
        return self._compare(unfused if kernel == choice.PLAIN else fused, unfused, *inputs)

    def _experts(self, kernel: str, outputs: int, inputs: int, is_trained: bool) -> Iterator[float]:
        counts = list(islice(cycle(EXPERT_TOKENS), self.sizes.expert_count))
        ends = torch.tensor(counts, device=self.device).cumsum(0, dtype=torch.int32)
        x, frozen = self._normal(sum(counts), inputs), self._normal(len(counts), outputs, inputs)

        def formula(x: Tensor, weights: Tensor = frozen) -> Tensor:
            return torch.cat([rows @ each.float().T for rows, each in zip(x.split(counts), weights, strict=True)])

        def grouped(x: Tensor, weights: Tensor = frozen) -> Tensor:
            return grouped_linear(x, weights, ends, kernel)

        return self._compare(grouped, formula, x, *[frozen] * is_trained)

    def _grouped(self, linear: LinearSize, kernel: str) -> Iterator[float]:
        return self._experts(kernel, linear.rows, linear.columns, is_trained=False)

    def _grouped_lora(self, linear: LinearSize, kernel: str) -> Iterator[float]:
        rank = choice.padded_rank(linear.rank, in_spare=False)
        yield from self._experts(kernel, rank, linear.columns, is_trained=True)
        yield from self._experts(kernel, linear.rows, rank, is_trained=True)

    def _fp8(self, linear: LinearSize, kernel: str) -> Iterator[float]:
        def rounded(x: Tensor) -> Tensor:
            values, scales = fp8.quantize_rows(x)
            return values.float() * scales

        x, grad = self._normal(TOKENS, linear.columns).requires_grad_(), self._normal(TOKENS, linear.rows)
        values, scales = fp8.quantize_rows(self._normal(linear.rows, linear.columns))
        y = fp8.fp8_linear(x, values, values.T.contiguous(), scales[:, 0], kernel)
        yield _error(y, rounded(x.detach()) @ (values.float() * scales).T)
        yield _error(torch.autograd.grad(y, x, grad)[0], rounded(grad * scales.T) @ values.float())

    def _logprobs(self, kernel: str) -> Iterator[float]:
        sizes, tokens = self.sizes, choice.CHUNK_TOKENS[self.device.type]
        head = self._normal(sizes.vocab, sizes.hidden, std=sizes.hidden**-0.5)
        labels = torch.randint(sizes.vocab, (tokens,), device=self.device, generator=self.random)
        softmax = self.softmax if self.softmax and kernel == "compiled" else softmax_parts
        entropies: list[Tensor] = []

        def ours(hidden: Tensor) -> Tensor:
            scoring = Scoring(sizes.temperature, sizes.entropy)
            logprobs, entropy, _ = Head(head, softmax=softmax).score(hidden, labels, scoring)
            if entropy is not None:
                entropies.append(entropy)
            return logprobs

        def formula(hidden: Tensor) -> Tensor:
            logprobs = (hidden @ head.float().T / sizes.temperature).log_softmax(dim=1)
            entropies.append(torch.special.entr(logprobs.detach().exp()).sum(dim=1))
            return logprobs.gather(1, labels[:, None])[:, 0]

        yield from self._compare(ours, formula, self._normal(tokens, sizes.hidden))
        if sizes.entropy:
            yield _error(*entropies)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, runs: Tensor, scale: float, window: int | None = None) -> Tensor:
    """Compute `attention` by its formula, with a tokens x tokens mask, in the inputs' dtype."""
    parents = list(range(-1, len(q) - 1))
    start = 0
    for length, parent in runs.view(-1, 2).tolist():
        parents[start] = parent
        start += length
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    rows, ancestors, parent_of = torch.arange(len(q)), torch.arange(len(q)), torch.tensor(parents)
    for _ in range(window or len(q)):
        sees[rows, ancestors] = True
        ancestors = parent_of[ancestors]
        rows, ancestors = rows[ancestors >= 0], ancestors[ancestors >= 0]
        if not len(rows):
            break
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (scale * torch.einsum("qhd,khd->hqk", q, keys)).masked_fill(~sees.to(q.device), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found.detach() - wanted.detach()).norm() / wanted.detach().norm())
