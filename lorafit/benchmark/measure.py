"""Timing one contender, in a process of its own, so that neither its patches nor its failure reach the others."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from lorafit.backends.protocol import StepResult
from lorafit.benchmark import contenders
from lorafit.benchmark.work import Work
from lorafit.noise import hide_library_noise
from lorafit.plan.plan import Plan
from lorafit.world import World

KERNELS_SHOWN = 30


@dataclass(frozen=True)
class Timing:
    contender: str
    work: str
    tokens_per_s: float
    spread: float  # between the slowest and the fastest round
    peak_gib: float | None
    first_step_s: float  # building the model and compiling included, for the contender's first work
    profile: str | None


def measure_apart(name: str, plan: Plan, works: Sequence[Work], rounds: int, profile: bool) -> list[Timing | str]:
    """Return a Timing for each work, or why there is none."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide_library_noise) as process:
        try:
            return process.submit(measure, name, plan, works, rounds, profile).result()
        except Exception as error:
            return [f"{name} failed: {_summary(error)}"]


def measure(name: str, plan: Plan, works: Sequence[Work], rounds: int, profile: bool) -> list[Timing | str]:
    world, found = World.join(), list[Timing | str]()
    on_gpu, start = world.device.type == "cuda", _clock()
    step = contenders.build(name, plan, world)
    for work in works:
        try:
            step(work.batches[0] if on_gpu else work.batches[0][:2])  # a CPU's whole step can take minutes
            first_step = _clock() - start
            if on_gpu:  # for each new size, peers compile, cuDNN plans and lorafit records its graphs
                _seconds_a_step(step, work)
                _seconds_a_step(step, work)
                torch.cuda.reset_peak_memory_stats()
            seconds = [_seconds_a_step(step, work) for _ in range(rounds)]
        except torch.OutOfMemoryError:
            found.append(f"{name} ran out of memory on {work.name}.")
        else:
            speed, spread = work.tokens / statistics.median(seconds), max(seconds) / min(seconds) - 1
            peak = _peak_gib(step(work.batches[0])) if on_gpu and name != "floor" else None
            kernels = "\n".join(_profile(step, work)) if profile else None
            found.append(Timing(name, work.name, speed, spread, peak, first_step, kernels))
        start = _clock()
    torch.distributed.destroy_process_group()
    return found


def _clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds_a_step(step: Callable[..., object], work: Work) -> float:
    start = _clock()
    for batch in work.batches:
        step(batch)
    return (_clock() - start) / len(work.batches)


def _peak_gib(result: object) -> float:
    """lorafit's own figure includes the pool of its CUDA graphs."""
    return result.peak_memory_gib if isinstance(result, StepResult) else torch.cuda.max_memory_allocated() / 2**30


def _profile(step: Callable[..., object], work: Work) -> Iterator[str]:
    with torch.profiler.profile() as profile:
        step(work.batches[0])
        _clock()
    on_gpu = torch.cuda.is_available()
    events = [event for event in profile.key_averages() if (event.device_type.name == "CUDA") == on_gpu]
    events = [event for event in events if not (on_gpu and event.is_user_annotation)]
    times = sorted((e.self_device_time_total if on_gpu else e.self_cpu_time_total, e.count, e.key) for e in events)
    yield f"{sum(each[0] for each in times) / 1e3:.1f} ms in {sum(each[1] for each in times):,} kernels"
    for microseconds, count, kernel in reversed(times[-KERNELS_SHOWN:]):
        yield f"{microseconds / 1e3:8.2f} ms {count:5}x  {kernel[:100]}"


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
