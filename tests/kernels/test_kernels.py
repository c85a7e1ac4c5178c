"""Each kernel equals a plain formula in float64, in value and gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lorafit.kernels import choice, fp8, logprobs
from lorafit.kernels.experts import collect, grouped_linear, sort_by_expert, spread
from lorafit.kernels.lora import lora_linear, spare_copy, widened, with_spare
from lorafit.kernels.pointwise import rms_norm, rotate, swiglu

ERROR = {torch.float32: 1e-5, torch.bfloat16: 1e-2}  # relative, in norm


@pytest.fixture(
    params=[
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param(("cuda", torch.float32), marks=pytest.mark.gpu),
        pytest.param(("cuda", torch.bfloat16), marks=pytest.mark.gpu),
    ],
    ids=lambda param: f"{param[0]}-{str(param[1]).removeprefix('torch.')}",
)
def normal(request):
    device, dtype = request.param
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, dtype=dtype)


def assert_same(kernel, formula, *inputs, error=None):
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    value, expected = kernel(*ours), formula(*exact)
    grad = torch.randn_like(value)
    found = (value, *torch.autograd.grad(value, ours, grad))
    for tensor, wanted in zip(found, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True):
        assert (tensor - wanted).norm() <= (error or ERROR[inputs[0].dtype]) * wanted.norm()


@pytest.mark.parametrize("spare", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(96, 32), (32, 96), (64, 64)])
def test_lora_linear(normal, outputs, inputs, spare):
    weight = normal(outputs, inputs)
    stored = weight.new_zeros(with_spare(outputs, inputs, 16 * spare))
    stored[:outputs, :inputs] = weight
    for rank in (16, 8):  # the second adapter must not meet what the first left in the spare part
        down, up, used = normal(rank, inputs), normal(outputs, rank), stored
        if stored.shape != weight.shape:
            spare_copy(stored, down, up)()
            used = widened(stored, down, up)
        assert_same(
            lambda x, down, up, used=used: lora_linear(x, used, down, up),
            lambda x, down, up: x @ (weight.double() + up @ down).T,
            *(normal(19, inputs), down, up),
        )
    assert torch.equal(stored[:outputs, :inputs], weight)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        outputs = result if isinstance(result, tuple | list) else [result]
        self.size = max([self.size, *(x.numel() for x in outputs if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize(("temperature", "scale", "cap"), [(1.0, 1.0, None), (0.7, 1.0, None), (0.7, 0.5, 2.0)])
def test_logprobs_and_entropy(normal, temperature, scale, cap):
    hidden, head = normal(1100, 16), 0.2 * normal(203, 16)
    labels = torch.randint(len(head), (len(hidden),), device=head.device)

    def whole(hidden):
        logits = scale * hidden @ head.double().T
        return ((cap * (logits / cap).tanh() if cap else logits) / temperature).log_softmax(dim=1)

    def kernel(hidden):
        return logprobs.Head(head, scale=scale, cap=cap).score(hidden, labels, logprobs.Scoring(temperature, True))

    assert_same(lambda h: kernel(h)[0], lambda h: whole(h).gather(1, labels[:, None])[:, 0], hidden)
    entropy = torch.special.entr(whole(hidden.double()).exp()).sum(dim=1)
    assert (kernel(hidden)[1] - entropy).norm() <= ERROR[hidden.dtype] * entropy.norm()


def test_logprobs_hold_one_chunk_of_logits():
    hidden, head = torch.randn(2000, 8, requires_grad=True), torch.randn(500, 8)
    with LargestTensor() as largest:
        logprobs.Head(head).score(hidden, torch.zeros(2000, dtype=torch.long), logprobs.Scoring())[0].sum().backward()
    assert largest.size == logprobs.CHUNK_TOKENS["cpu"] * len(head)


def test_the_uncompiled_softmax_makes_no_copy_of_the_logits():
    logits = torch.randn(4, 50)
    _, weights = logprobs.softmax_parts(logits, torch.tensor([0, 49, -3, 70]), 1.0, None, 0.7, False, True)
    assert weights.data_ptr() == logits.data_ptr()
    assert (weights == 0).nonzero().tolist() == [[0, 0], [1, 49]]  # the other labels are other ranks'


def test_norm(normal):
    weight = normal(24)
    assert_same(
        lambda x: rms_norm(x, weight, 0.1), lambda x: F.rms_norm(x, [24], weight.double(), 0.1), normal(7, 3, 24)
    )


def test_rotation(normal):
    cos, sin = normal(7, 4), normal(7, 4)

    def turned(x):
        pairs = torch.complex(*x.chunk(2, dim=2)) * torch.complex(cos.double(), sin.double())[:, None]
        return torch.cat([pairs.real, pairs.imag], dim=2)

    assert_same(lambda x: rotate(x, cos, sin), turned, normal(7, 3, 8))


def test_swiglu(normal):
    assert_same(swiglu, lambda x: F.silu(x[:, :12]) * x[:, 12:], normal(7, 24))


@pytest.mark.parametrize(("outputs", "inputs"), [(8, 16), (264, 136)])
@pytest.mark.parametrize("counts", [[3, 0, 21, 1], [0, 0, 5, 0], [300, 0, 128]], ids=str)
def test_grouped_linear_with_idle_experts(normal, counts, outputs, inputs):
    x, weights = normal(sum(counts), inputs), normal(len(counts), outputs, inputs)
    ends = torch.tensor(counts, device=x.device).cumsum(0, dtype=torch.int32)
    for kernel in choice.usable("grouped", x.device, x.dtype):
        assert_same(
            lambda x, weights, kernel=kernel: grouped_linear(x, weights, ends, kernel),
            lambda x, weights: torch.cat([part @ w.T for part, w in zip(x.split(counts), weights, strict=True)]),
            *(x, weights),
        )


def test_tokens_reach_their_experts_and_come_back(normal):
    x, weights, scores = normal(21, 16), normal(5, 8, 16), normal(21, 5).float()
    scores[:, 3] = -9  # an idle expert
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(2).indices, True)
    routes = sort_by_expert(chosen, 2)
    assert_same(
        lambda x, weights: collect(grouped_linear(spread(x, routes), weights, routes.ends, choice.PLAIN), routes),
        lambda x, weights: torch.einsum("ti,eoi,te->to", x, weights, chosen.double()),
        *(x, weights),
    )


@pytest.mark.parametrize("kernel", ["scaled_mm", choice.PLAIN])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_equals_quantising_then_dequantising(device, kernel):
    def rounded(x):
        values, scales = fp8.quantize_rows(x)
        return values.double() * scales

    torch.manual_seed(0)
    x, grad, weight = (torch.randn(size, device=device).bfloat16() for size in ((37, 64), (37, 96), (96, 64)))
    values, scales = fp8.quantize_rows(weight * torch.rand_like(weight[:, :1]))
    y = fp8.fp8_linear(x.requires_grad_(), values, values.T.contiguous(), scales[:, 0], kernel)
    y.backward(grad)
    expected = rounded(x.detach()) @ (values.double() * scales).T, rounded(grad * scales.T) @ values.double()
    for found, wanted in zip((y, x.grad), expected, strict=True):
        assert (found - wanted).norm() <= ERROR[torch.bfloat16] * wanted.norm()
    assert (rounded(weight) - weight).norm() <= 2**-4 * weight.norm()
