"""Train on GSM8K with `lorafit sft` and `lorafit grpo` by the path that a GPU takes, on a machine that has none.

    python -m scripts.check_tuned_path GSM8K_FOLDER [--vllm PROGRAM] [--only sft|grpo]

Each command trains SmolLM2-135M-Instruct for a few steps with its layers traced, and replayed on the emulator of CUDA
graphs. SFT must give the losses of a plain run. GRPO samples on vLLM, whose log-probs must follow the updates. Then the
stand-in takes the same batches and losses through two layers of that model, with its kernels compiled for an H100.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from tests.standin import host
from tests.standin.case import Case, RecordedRows

MODEL, ROOT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent.parent
ROWS, STEPS = 32, 5
AGREEMENT, HIGHEST_KL = 1e-4, 1e-4
# So small a model solves almost no problem, and a group whose rewards are equal teaches nothing.
DIGITS = "def digits(completion):\n    return sum(map(str.isdigit, completion)) / 100\n"


class RankHook:
    """Every process of a run installs this. Only the ranks import the Trainer, and so reach `emulate`."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "lorafit.backends.megatron.trainer":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), emulate(module))
        return spec


def emulate(module) -> None:
    """Give this rank CUDA graphs, and record what it trains on."""
    from lorafit.engine import rank
    from lorafit.plan.search import GraphPlan
    from tests.standin.emulator import emulated_graphs

    module.emulation = emulated_graphs()  # it lasts as long as something holds it
    emulator, record = module.emulation.__enter__(), Path(os.environ["LORAFIT_TEST_RECORD"])
    module.plan_graphs = lambda plan: GraphPlan(tokens=1024, pool_bytes=2**20)
    bind, forward_backward, losses = rank.bind, module.MegatronTrainer.forward_backward, []

    def noting_the_loss(loss, inputs, options, device):
        losses.append((loss, inputs, options))
        return bind(loss, inputs, options, device)

    def recording(self, adapter, batch, loss_fn, **scoring):
        rows = RecordedRows([(datum.tokens, datum.is_target) for datum in batch], losses[-1], scoring)
        (record / f"{len(losses):03}.pickle").write_bytes(pickle.dumps(rows))
        sums = forward_backward(self, adapter, batch, loss_fn, **scoring)
        (record / "replays").write_text(str(emulator.replays if self.graph_plan else 0))
        return sums

    rank.bind, module.MegatronTrainer.forward_backward = noting_the_loss, recording


def train(scratch: Path, task: str, *keys: str, tuned: bool = True) -> list[dict[str, float]]:
    folder, environment = scratch / (task if tuned else "plain"), os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    folder.mkdir()
    if tuned:
        hook = "import sys\nfrom scripts.check_tuned_path import RankHook\nsys.meta_path.insert(0, RankHook)\n"
        (folder / "sitecustomize.py").write_text(hook)
        environment |= {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "LORAFIT_TEST_RECORD": str(folder)}
    command = [sys.executable, "-m", "lorafit", task, "--model", MODEL, "--data", scratch / "rows.jsonl"]
    keys = (*keys, f"train.steps={STEPS}", f"train.compile={tuned}", "data.max_length=512")
    subprocess.run([*command, *keys, "--output", folder / "run"], check=True, env=environment, stdout=sys.stderr)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def check_sft(scratch: Path, _vllm: str) -> bool:
    tuned, plain = (train(scratch, "sft", "train.batch_size=1", tuned=each) for each in (True, False))
    error = max(abs(x[name] / y[name] - 1) for x, y in zip(tuned, plain, strict=True) for name in ("loss", "grad_norm"))
    print(f"sft: {len(tuned)} steps, whose losses and gradient norms are within {error:.1e} of a plain run's.")
    return error < AGREEMENT


def check_grpo(scratch: Path, vllm: str) -> bool:
    (scratch / "rewards.py").write_text(DIGITS)
    keys = [f"grpo.reward=[gsm8k,{scratch}/rewards.py:digits]", "grpo.group_size=4", "train.batch_size=1"]
    keys += ["rollout.engine=vllm", f"rollout.executable={vllm}", "rollout.max_new_tokens=24", "optimizer.lr=1e-3"]
    lines = train(scratch, "grpo", *keys)
    updates, kl = sum(line["grad_norm"] > 0 for line in lines[:-1]), max(line["rollout_kl"] for line in lines)
    print(f"grpo: {len(lines)} steps; {updates} updates went to vLLM, and rollout_kl was at most {kl:.1e}.")
    return updates > 0 and kl < HIGHEST_KL


def check_graphs_and_kernels(folder: Path) -> bool:
    replays, batches = int((folder / "replays").read_text()), tuple(map(str, sorted(folder.glob("*.pickle"))))
    with host.hosts() as pool:
        outcome = pool.submit(host.run, Case("SmolLM2-135M", batches=batches, checks_kernels=True)).result()
    print(
        f"{folder.name}: {replays:,} graphs were replayed. The stand-in took {len(outcome.steps)} steps with "
        f"{len(outcome.triton_kernels)} Triton kernels, and found {len(outcome.faults())} faults.",
        *outcome.faults(),
        sep="\n",
    )
    return replays > 0 and not outcome.faults()


def main() -> None:
    checks = {"sft": check_sft, "grpo": check_grpo}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="it holds GSM8K's train.jsonl")
    parser.add_argument("--vllm", default=os.environ.get("LORAFIT_TEST_VLLM", "vllm"))
    parser.add_argument("--only", choices=checks)
    arguments, passed = parser.parse_args(), []
    if not (file := arguments.folder / "train.jsonl").is_file():
        parser.error(f"there is no {file}")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.jsonl").write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:ROWS]))
        for task in [arguments.only] if arguments.only else checks:
            passed += [checks[task](Path(scratch), arguments.vllm), check_graphs_and_kernels(Path(scratch, task))]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
