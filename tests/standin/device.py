"""The device: every operator on a CUDA tensor comes here, is checked and recorded, and gives a fake result.

Tensors on the CPU stay real.
"""

import math
import traceback
from functools import cache, partial

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # registers the collectives' meta functions
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import arg_tree_leaves, tree_leaves

from tests.plan.live_bytes import Ledger
from tests.standin.case import Launch, Step
from tests.standin.limits import LIMITS, is_fused_grouped_product, offsets

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)

NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
NO_LAUNCH |= {"resize_", "resize_storage_bytes_", "is_same_size", "record_stream", "split_with_sizes_copy"}
OVERWRITES_FIRST = {"copy_", "fill_", "zero_", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like"}
LOOKUPS = {"embedding", "index", "index_select", "gather"}
PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1}  # where the factors start


class Device(TorchDispatchMode):
    def __init__(self, card, outcome, own_operators):
        super().__init__()
        self.card, self.outcome, self.own_operators = card, outcome, own_operators
        self.fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.step, self.memory = Step(), Ledger()
        self.host_group = None  # the one group whose collectives take CPU tensors
        self.answer = lambda tensor, place: None  # the values that the host is to find in a tensor, if not ones

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would run eagerly under this mode

    def wait(self, why):
        self.step.waits.append(f"{why} at {caller()}")

    def refuse(self, kind, why):
        self.outcome.errors.append(f"{kind}: {why}, at {caller()}")

    def check_offsets(self, name, given):
        for rule in offsets(name, given):
            self.refuse("broken limit", f"{name}: {rule}")

    def read(self, tensor):
        with _disable_current_modes():
            values = self.answer(tensor, caller())
            return torch.ones(tensor.shape, dtype=tensor.dtype) if values is None else values

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if is_on_device(kwargs.get("device")):
            kwargs["device"] = CUDA
        kwargs.pop("pin_memory", None)  # which needs the driver
        leaves = arg_tree_leaves(*args, **kwargs)
        is_collective = "c10d" in op.namespace
        if is_collective:
            self._check_collective(op, leaves)
        if op.namespace == "prim" or not any(map(is_on_device, leaves)):
            return op(*args, **kwargs)
        if op.namespace == self.own_operators:
            return self._run_body(op, args, kwargs)
        if is_composite(op):  # as inside an operator's body, where autograd has not broken it up
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if (result := self._meet_host(op, args, kwargs)) is not NotImplemented:
            return result
        name = op.overloadpacket.__name__
        if name in LIMITS:
            named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
            for rule in LIMITS[name](self.card.capability, **named):
                self.refuse("broken limit", f"{name}: {rule}")
        result = self._fake_result(op, args, kwargs)
        self.memory.note(filter(is_on_device, tensors(result)))
        if not (is_collective or op.is_view or name in NO_LAUNCH or torch.Tag.inplace_view in op.tags):
            self._launch(name, tensors((args, {k: v for k, v in kwargs.items() if k != "out"})), tensors(result))
        return result

    def _fake_result(self, op, args, kwargs):
        if op is aten._scaled_mm.out:  # only its functional form has a meta function
            out = kwargs.pop("out")
            self._fake_result(aten._scaled_mm.default, args, kwargs)
            return out
        with self.fake:
            if op is aten._efficient_attention_backward.default:  # its meta function lacks one of its arguments
                return *(x.new_empty(x.shape) for x in args[1:4]), None
            return op(*args, **kwargs)

    def _run_body(self, op, args, kwargs):
        """One of our operators runs its real body, whose result must be what it promised the compiler."""
        with self:
            result = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        made, promised = (layouts(each) for each in (result, self._fake_result(op, args, kwargs)))
        if made != promised:
            self.refuse("broken limit", f"{op} returns {made}, and its fake promises {promised}")
        return result

    def _meet_host(self, op, args, kwargs):
        """Note where the host would wait. Returns the result of an operator that needs values."""
        if op is aten._local_scalar_dense.default:
            self.wait("item")
            return self.read(args[0]).item()
        if op in (aten.nonzero.default, aten.masked_select.default):
            self.wait(op.overloadpacket.__name__)
            count = args[0].numel() // 2
            if op is aten.nonzero.default:
                return self._fake_result(
                    aten.new_empty.default, (args[0], [count, args[0].ndim]), {"dtype": torch.long}
                )
            return self._fake_result(aten.new_empty.default, (args[0], [count]), {})
        if op is aten._to_copy.default and is_on_device(args[0]) != is_on_device(kwargs.get("device", args[0])):
            if not kwargs.get("non_blocking"):
                self.wait("blocking copy")
            if is_on_device(args[0]):
                return self.read(args[0]).to(kwargs.get("dtype"))
        if op is aten.copy_.default and is_on_device(args[0]) != is_on_device(args[1]):
            is_fill = is_on_device(args[0]) and args[1].ndim == 0  # as `x[i] = 1` makes
            if not (is_fill or any(args[2:]) or kwargs.get("non_blocking")):
                self.wait("blocking copy")
            if is_on_device(args[1]) and args[0].dtype == torch.uint8:  # offloaded bytes, which the host never reads
                self.step.offloaded += args[0].nbytes
                return args[0]
            if is_on_device(args[1]):
                return args[0].copy_(self.read(args[1]))
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
            for index in tensors(args[1]):
                if not is_on_device(index) or (index.dtype == torch.bool and op.overloadpacket is aten.index):
                    self.wait("indexing by a mask or a CPU tensor")
        if op.overloadpacket is aten._grouped_mm and not is_fused_grouped_product(self.card.capability, args[0]):
            self.wait("unfused grouped product")
        return NotImplemented

    def _check_collective(self, op, leaves):
        boxed = [x for x in leaves if isinstance(x, torch.ScriptObject) and "ProcessGroup" in str(x._type())]
        if any(dist.ProcessGroup.unbox(group) is self.host_group for group in boxed):
            return
        name = op.overloadpacket.__name__
        self.step.collectives.append(name)
        if not all(map(is_on_device, tensors(leaves))):
            self.refuse("CPU tensor", f"NCCL cannot take it in {name}")

    def _launch(self, name, inputs, outputs):
        if outputs and not any(x.numel() for x in outputs):
            return
        self.check_offsets(name, inputs + outputs)
        read = inputs[1:] if name in OVERWRITES_FIRST else outputs if name in LOOKUPS else inputs
        flops = 0
        if name in PRODUCTS:
            left, right = inputs[PRODUCTS[name] :][:2]
            flops = 2 * left.numel() * right.shape[-1]
        shapes = tuple(tuple(x.shape) for x in inputs)
        self.step.launches.append(Launch(name, shapes, sum(map(footprint, read + outputs)), flops))


def is_on_device(value):
    return isinstance(value, FakeTensor | torch.device) and getattr(value, "device", value).type == "cuda"


@cache
def is_composite(op):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def layouts(tree):
    """The stride of a dimension of one element means nothing."""
    return [
        (x.dtype, [(n, step if n > 1 else 0) for n, step in zip(x.shape, x.stride(), strict=True)])
        for x in tensors(tree)
    ]


def footprint(tensor):
    """In bytes. A broadcast dimension is read once."""
    return tensor.itemsize * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def caller():
    """The innermost line that is neither torch's nor the stand-in's own."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if not any(
            part in file
            for part in (
                "/torch/",
                "/triton/",
                "/standin/device.py",
                "/standin/driver.py",
                "/standin/compiler.py",
                "/contextlib.py",
            )
        ):
            return f"{'/'.join(file.split('/')[-2:])}:{line}"
    return "an unknown place"
