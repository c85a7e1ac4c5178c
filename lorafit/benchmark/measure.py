"""Timing the contenders. Each has a process of its own, so that its patches and failures reach no other."""

import json
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from lorafit.backends.protocol import StepResult
from lorafit.benchmark import contenders
from lorafit.benchmark.work import CONTENDERS, PEERS, SYNTHETIC, Work, real_rows
from lorafit.config.load import load_config
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.noise import hide_library_noise
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan
from lorafit.world import World

log = logging.getLogger(__name__)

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

    def __str__(self) -> str:
        line = f"{self.contender}, {self.work}: {self.tokens_per_s:,.0f} tokens/s, ready in {self.first_step_s:.0f} s"
        return f"{line}\n{self.profile}" if self.profile else line


def compare(
    model: str, overrides: Sequence[str], names: Sequence[str], kinds: Sequence[str], data: str | None,
    tokens: int, layers: int | None, rounds: int, batches: int, profile: bool,
) -> tuple[Plan, list[Timing | str]]:  # fmt: skip
    """Time the contenders in `names` on these `kinds` of work, and on `data`. Each result is logged as it comes."""
    keys = [f"data.max_length={tokens}", f"train.micro_batch_tokens={tokens}", *overrides]
    keys += [] if any(key.startswith("recompute.") for key in keys) else ["recompute.granularity=none"]
    flags = {"model.path": model, "data.train": data or __file__}
    config = load_config(None, keys, flags)

    def plan_with(*more: str) -> Plan:
        return make_plan(load_config(None, [*keys, *more], flags).engine_settings(), 1, check_memory=False)

    results: list[Timing | str] = []
    with tempfile.TemporaryDirectory() as scratch:
        flags["model.path"] = _with_layers(model, layers, Path(scratch)) if layers else model
        plan = plan_with()
        if plan.shape is None:
            raise InputError(f"{model}: the benchmark needs a family that the Megatron backend knows.")
        works = [SYNTHETIC[kind](plan.shape.vocab, tokens, batches) for kind in kinds]
        works += [real_rows(config, batches)] if data else []
        for name in names:
            own = [each for each in works if name != "floor" or each.name == "long"]
            if reason := next(_reasons_to_skip(name, plan), None if own else "it is for the work `long` alone"):
                log.info("Leaving out %s: %s.", name, reason)
                continue
            is_profiled = profile and name.startswith("lorafit")
            for result in measure_apart(name, plan_with(*CONTENDERS[name]), own, rounds, is_profiled):
                results.append(result)
                log.info("%s", result)
    return plan, results


def _with_layers(model: str, layers: int, folder: Path) -> str:
    config = read_config(model)
    text = config.get("text_config") or config
    text["num_hidden_layers"] = layers
    text.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _reasons_to_skip(name: str, plan: Plan) -> Iterator[str]:
    if name in ("lorafit-fp8", "floor", "liger", "unsloth") and plan.gpu is None:
        yield "it needs a GPU"
    yield from (f"{package} is not installed" for package in PEERS.get(name, ()) if not find_spec(package))
    if name in ("floor", "lorafit-fp8") and plan.shape and plan.shape.experts:
        yield "it is for dense models"
    if name == "floor" and plan.shape and plan.shape.delta_net:
        yield "it is for models with attention in every layer"
    if name in ("floor", "lorafit-fp8") and plan.dtype != "bfloat16":
        yield "it needs bfloat16"
    if name == "lorafit-fp8" and plan.kernel("fp8") != "scaled_mm":
        yield "this GPU has no FP8"


def measure_apart(name: str, plan: Plan, works: Sequence[Work], rounds: int, profile: bool) -> list[Timing | str]:
    """Return a Timing for each work, or why there is none."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide_library_noise) as process:
        try:
            return process.submit(measure, name, plan, works, rounds, profile).result()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return [f"{name} failed: {type(error).__name__}: {first_line}"]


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
