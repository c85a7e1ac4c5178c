"""Compare the memory plan with a GPU's own peak, on full-size shapes with random weights.

python -m scripts.check_memory ["SHAPE KEY=VALUE..."]...
"""

import argparse
import gc
from pathlib import Path

import torch

from lorafit.adapters.init import starting_adapter
from lorafit.backends.build import build_trainer
from lorafit.benchmark.contenders import random_weights
from lorafit.config.load import load_config
from lorafit.engine.launch.prepare import plan_recipe
from lorafit.plan.gpus import GIB
from lorafit.plan.memory import training_phase
from lorafit.plan.plan import Plan
from lorafit.world import World

SHAPES = Path(__file__).parent.parent / "tests" / "shapes"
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


def plan_of(case: str) -> Plan:
    name, *overrides = case.split()
    flags = {"model.path": str(SHAPES / name), "data.train": __file__}
    return plan_recipe(load_config(None, ["train.batch_size=1", *overrides], flags), 1, check_memory=False)


def measure(plan: Plan, world: World) -> tuple[float, float]:
    """The peak of the tensors, and all that the process then holds on the GPU, in GiB."""
    assert plan.shape is not None and plan.spec is not None
    trainer = build_trainer(plan, world, random_weights(plan.shape, getattr(torch, plan.dtype), world.device))
    adapter = trainer.add_adapter(plan.spec, plan.config.optimizer)
    trainer.load_adapter(adapter, starting_adapter(plan.config.lora, plan.spec, seed=0))
    if plan.compile:
        trainer.rehearse(adapter, plan.config.data.max_length)  # the compiler times its kernels on tensors of their own
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer.rehearse(adapter, plan.config.data.max_length)
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() / GIB, (total - free) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help="a folder of tests/shapes, then recipe keys")
    cases, world = parser.parse_args().cases, World.join()
    if world.device.type != "cuda":
        parser.error("this needs a GPU; tests/plan/test_memory.py makes the comparison on a CPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, GiB")
    print("tensors: plan  measured  error | with reserve: plan  in use")
    for case in cases:
        plan = plan_of(case)
        phase, (peak, in_use) = training_phase(plan), measure(plan, world)
        tensors = phase.total - phase.rows["reserve"]
        print(
            f"{tensors:13.2f} {peak:9.2f} {tensors / peak - 1:+6.1%} | {phase.total:18.2f} {in_use:7.2f}  {case}",
            flush=True,
        )
        gc.collect()


if __name__ == "__main__":
    main()
