"""Start the job that compares a checkpoint with its base model."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lorafit.adapters.peft import write_adapter
from lorafit.config.load import load_draft
from lorafit.config.yaml_text import dump_yaml
from lorafit.errors import InputError, RunError
from lorafit.launch.assignment import Assignment
from lorafit.launch.launcher import run_job
from lorafit.launch.nodes import Nodes
from lorafit.launch.prepare import checked_plan, ranks_here
from lorafit.launch.signals import StopSignals
from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.runs.checkpoint import Checkpoint
from lorafit.runs.comparison import FILE, Comparison
from lorafit.runs.folder import RunFolder
from lorafit.runs.resume import is_base_of

ADAPTER = "adapter"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Removed afterwards, but for the logs of a failed job, which its message names."""
    scratch = unwanted = Path(tempfile.mkdtemp(prefix="lorafit-eval-"))
    try:
        yield scratch
    except RunError:
        unwanted = scratch / ADAPTER
        raise
    finally:
        if unwanted.exists():
            shutil.rmtree(unwanted)


def evaluation_plan(
    checkpoint: Checkpoint, scratch: Path, overrides: Sequence[str], data: str | None, nproc: int | None
) -> Plan:
    """The run's own config, set to start from the checkpoint's adapter and to write only under `scratch`."""
    config, adapter, recipe = checkpoint.config, scratch / ADAPTER, scratch / "recipe.yaml"
    write_adapter(adapter, checkpoint.spec, checkpoint.adapter(), base_model=config.model.path)
    settings = config.model_dump(mode="json")
    settings["lora"] = {"from_adapter": str(adapter)}
    flags = {"task": config.task, "output_dir": str(scratch), "data.eval": data}
    if data:
        settings["data"]["eval_fraction"] = None
        if Path(data).is_file():  # a file has no splits, so it can stand in for training rows that may be gone
            flags["data.train"] = data
    recipe.write_text(dump_yaml(settings), encoding="utf-8")
    draft, ranks = ranks_here(load_draft(recipe, overrides, flags), nproc, nodes=1)
    if not (draft.config.data.eval or draft.config.data.eval_fraction):
        draft = draft.with_problems(["data.eval: the run held out no rows. Name some with --data."])
    plan = checked_plan(draft, ranks, check_memory=False)  # the estimate is of training, which needs more
    model = plan.config.model
    if not is_base_of(checkpoint, model_folder(model.path, model.revision)):
        raise InputError(f"model.path: {model.path} is not the model that {checkpoint.path} was trained on.")
    return plan


def run_evaluation(plan: Plan, signals: StopSignals) -> Comparison:
    folder = RunFolder(plan.config.output_dir)
    assignment = Assignment("lorafit.loops.evaluate:evaluate", plan)
    run_job(assignment, Nodes(), lambda _event: None, folder.logs / "eval.log", signals)
    return Comparison.model_validate_json((folder.path / FILE).read_bytes())
