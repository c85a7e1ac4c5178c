"""Compare the memory plan with a GPU's own peak, on full-size shapes with random weights.

python -m scripts.check_memory ["SHAPE KEY=VALUE..."]...

It fails if the plan's tensors are over 3% below the peak or 10% above it, or if the process takes more than the plan's
total. On a CPU it only runs the steps; there tests/plan/test_memory.py makes the comparison.
"""

import argparse
import gc
import re
import sys
import tempfile
from pathlib import Path

import torch

from lorafit.adapters.init import starting_adapter
from lorafit.api.planning import plan_recipe
from lorafit.backends.build import build_trainer
from lorafit.benchmark.contenders import random_weights
from lorafit.config.load import load_config
from lorafit.plan.gpus import GIB
from lorafit.plan.memory import training_phase
from lorafit.plan.plan import Plan
from lorafit.world import World
from tests.standin.models import model_config

SHAPES = Path(__file__).parent.parent / "tests" / "shapes"
LOWEST, HIGHEST = 0.97, 1.1
EAGER = "train.compile=false"
CASES = (
    f"Qwen3-0.6B {EAGER} data.max_length=8192 recompute.granularity=none",
    f"Qwen3-8B {EAGER} data.max_length=4096 recompute.granularity=none",
    f"Qwen2.5-7B {EAGER} data.max_length=16384 recompute.granularity=selective",
    f"Qwen2.5-7B {EAGER} data.max_length=16384 recompute.granularity=full",
    f"Qwen2.5-7B {EAGER} data.max_length=16384 recompute.granularity=full recompute.offload=true",
    f"Qwen3-30B-A3B {EAGER} data.max_length=4096 recompute.granularity=full lora.expert_rank=2",
    "Qwen3-8B data.max_length=4096 recompute.granularity=none",
    "Qwen3-8B data.max_length=16384 recompute.granularity=full",
)


def plan_of(case: str, arguments: argparse.Namespace, scratch: str) -> Plan:
    shortened = re.sub(r"(max_length|tile_tokens)=(\d+)", lambda m: f"{m[1]}={int(m[2]) // arguments.shorten}", case)
    name, *overrides = shortened.split()
    changes = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    model_config(str(arguments.shapes.resolve() / name), **changes).save_pretrained(scratch)
    flags = {"model.path": scratch, "data.train": __file__}
    return plan_recipe(load_config(None, ["train.batch_size=1", *overrides], flags), 1, check_memory=False)


def measure(plan: Plan, world: World) -> tuple[float, float] | None:
    """Return the peak of the tensors, and all that the process then holds on the GPU, in GiB."""
    assert plan.shape is not None and plan.spec is not None
    trainer = build_trainer(plan, world, random_weights(plan.shape, getattr(torch, plan.dtype), world.device))
    adapter = trainer.add_adapter(plan.spec, plan.settings.optimizer)
    trainer.load_adapter(adapter, starting_adapter(plan.settings.lora, plan.spec, 0, plan.settings.model))
    trainer.probe_memory(adapter, plan.settings.data.max_length)  # the compiler tunes on tensors of its own
    if world.device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer.probe_memory(adapter, plan.settings.data.max_length)
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() / GIB, (total - free) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help="a folder of tests/shapes, then recipe keys")
    parser.add_argument("--layers", type=int, help="cut each model down to this many")
    parser.add_argument("--never-under", action="store_true", help="fail if the plan is below the peak at all")
    parser.add_argument("--shapes", type=Path, default=SHAPES, help="the folder of models")
    parser.add_argument("--shorten", type=int, default=1, help="divide the lengths by this")
    arguments, world, failed = parser.parse_args(), World.join(), []
    print(f"{torch.cuda.get_device_name() if world.device.type == 'cuda' else 'CPU'}, torch {torch.__version__}, GiB")
    print("tensors: plan  measured  error | with reserve: plan  in use")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            plan = plan_of(case, arguments, scratch)
            phase, measured = training_phase(plan), measure(plan, world)
        gc.collect()
        tensors = phase.total - phase.rows.get("reserve", 0)
        if measured is None:
            print(f"{tensors:13.2f}  ran, with no GPU to measure: {case}", flush=True)
            continue
        peak, in_use = measured
        figures = f"{tensors:13.2f} {peak:9.2f} {tensors / peak - 1:+6.1%} | {phase.total:18.2f} {in_use:7.2f}"
        print(f"{figures}  {case}", flush=True)
        if not (1 if arguments.never_under else LOWEST) <= tensors / peak <= HIGHEST or in_use > phase.total:
            failed.append(f"The plan does not hold for {case}")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
