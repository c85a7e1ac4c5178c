"""Inductor writes its kernels and Triton compiles them, and ours, for the card. A launch is only recorded."""

from types import SimpleNamespace

import torch
import torch._inductor.compile_fx
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tests.standin.case import Launch
from tests.standin.device import CUDA, footprint, tensors
from tests.standin.driver import DeviceGuard, returning


def take_compilations():
    """How many graphs were compiled since the last call, and the guards whose failure led to them."""
    failures = torch._dynamo.utils.guard_failures
    reasons = [f"{code.co_name}: {each[-1][:200]}" for code, each in failures.items()]
    failures.clear()
    return torch._dynamo.utils.counters["stats"].pop("unique_graphs", 0), reasons


def replace_launchers(device):
    major, minor = device.card.capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    answers = {"get_current_target": target, "get_current_device": 0, "get_current_stream": 0}
    limits = {"max_shared_mem": device.card.shared_memory, "multiprocessor_count": device.card.processors}
    driver = SimpleNamespace(**{name: returning(value) for name, value in answers.items()})
    driver.utils = SimpleNamespace(get_device_properties=returning(limits))  # fla-core chooses its blocks by them
    triton.runtime.driver.set_active(driver)
    _describe_card(target)
    _configure_inductor()

    def build(name, compile_it):
        try:
            kernel = compile_it()
        except Exception as error:
            device.refuse("Triton", f"{name} does not compile for sm_{target.arch}: {str(error)[-600:]}")
            return None
        device.outcome.triton_kernels.add(kernel.hash)
        if kernel.metadata.shared > device.card.shared_memory:
            device.refuse("broken limit", f"{name} needs {kernel.metadata.shared} bytes of shared memory")
        return kernel.hash

    def record(name, arguments, moved=None):
        given = tensors(arguments)
        if not all(x.is_cuda for x in given):
            device.refuse("CPU tensor", f"{name} cannot read it")
        shapes = tuple(tuple(x.shape) for x in given)
        device.step.launches.append(Launch(name, shapes, moved or sum(map(footprint, given))))

    def precompile(self, *_, **__):
        """A GPU would time several block sizes of the same source."""
        build(self.inductor_meta["kernel_name"], lambda: self._precompile_config(self.configs[0]).kernel)

    def run_generated(self, *args, **_):
        record(self.inductor_meta["kernel_name"], args, int(self.inductor_meta.get("kernel_num_gb", 0) * 1e9))

    def run_ours(self, *args, grid, warmup, **kwargs):
        named, binary = dict(zip(self.arg_names, args, strict=False)) | kwargs, None
        if device.outcome.case.compiles_fla or not self.__module__.startswith("fla."):
            binary = build(self.__name__, lambda: real_run(self, *args, grid=grid, warmup=True, **kwargs))
        if not warmup:
            constants = tuple((each.name, str(named.get(each.name))) for each in self.params if each.is_constexpr)
            device.step.variants.add((self.__name__, constants, binary))
            device.check_offsets(f"{self.__module__}.{self.__name__}", tensors(named))
            record(self.__name__, (args, kwargs))

    real_run = JITFunction.run
    CachingAutotuner.precompile, CachingAutotuner.run, JITFunction.run = precompile, run_generated, run_ours
    Autotuner._bench = returning([1.0] * 3)


def _describe_card(target):
    """Dynamo took its own references to torch.cuda's functions when it was imported."""
    for name in ("is_available", "current_device", "set_device", "get_device_properties", "is_bf16_supported"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    CudaInterface.Worker.current_device = staticmethod(torch.cuda.current_device)
    CudaInterface.Worker.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.get_compute_capability = staticmethod(returning(target.arch))
    CudaInterface.device = DeviceGuard
    has_triton.cache_clear()
    triton_helpers.set_driver_to_gpu = returning()


def _configure_inductor():
    config = torch._inductor.config
    config.compile_threads = 1
    config.benchmark_kernel = True  # each kernel then states the bytes that it moves
    torch._inductor.graph.print = returning()  # and each module would print its path
    config.joint_graph_constant_folding = False  # it makes real tensors on the device
    config.shape_padding = False  # it is chosen by timing
    config.use_static_cuda_launcher = config.use_static_triton_launcher = False
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False

    # Generated code calls these, which go round the dispatcher.
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=CUDA)
    guards._reinterpret_tensor = lambda x, size, stride, offset=0: x.as_strided(
        size, stride, x.storage_offset() + offset
    )
    guards.assert_alignment = returning()
    torch._C._cuda_getCurrentRawStream = returning(0)
