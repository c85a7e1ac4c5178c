"""Compare a checkpoint with its base model, by the task's own held-out scores."""

import importlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lorafit.adapters.peft import write_adapter
from lorafit.api.planning import PlannedRecipe, checked_plan, ranks_here
from lorafit.api.rows import load_rows
from lorafit.config.engine import LoraConfig
from lorafit.config.load import load_draft
from lorafit.config.schema import Config
from lorafit.engine.engine import Engine
from lorafit.engine.launch.launcher import Launcher
from lorafit.errors import RunError
from lorafit.models.files import model_folder
from lorafit.models.tokenizer import save_template
from lorafit.plan.plan import Plan
from lorafit.rl.teacher_tokens import check_vocabulary
from lorafit.run import Run
from lorafit.runs.checkpoint import Checkpoint
from lorafit.runs.folder import RunFolder
from lorafit.runs.resume import reference_problems, require_base_of
from lorafit.runs.score import Comparison, compare
from lorafit.runs.trained import stored_model, stored_prompting

log = logging.getLogger(__name__)

ADAPTER = "adapter"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """The folder is removed afterwards, except for the logs of a failed job, which its message names."""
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
    checkpoint: Checkpoint, scratch: Path, overrides: Sequence[str], data: str | list[str] | None, nproc: int | None
) -> PlannedRecipe:
    """The run's own config, set to start from the checkpoint's adapter and to write only under `scratch`."""
    config, adapter = checkpoint.config, scratch / ADAPTER
    write_adapter(adapter, checkpoint.spec, checkpoint.adapter(), base_model=config.model.path)
    prompting = stored_prompting(checkpoint)
    prompting.write(adapter)
    save_template(adapter, prompting.chat_template or {})
    settings = config.model_dump(mode="json") | {"model": stored_model(checkpoint)}
    if any(word.startswith("model.path") for word in overrides):
        settings["model"]["revision"] = None  # that was the old base's
    settings["lora"] = {"from_adapter": str(adapter)}
    flags = {"task": config.task, "output_dir": str(scratch), "data.eval": data}
    if data:
        settings["data"]["eval_fraction"] = None
        # A file has no splits, so it can stand in for training rows that may be gone.
        if all(Path(each).is_file() for each in ([data] if isinstance(data, str) else data)):
            flags["data.train"] = data
    draft, ranks = ranks_here(load_draft(None, overrides, flags, settings), nproc, nodes=1)
    if not (draft.config.data.eval or draft.config.data.eval_fraction):
        draft = draft.with_problems(["data.eval: the run held out no rows. Name some with --data."])
    draft = draft.with_problems(reference_problems(checkpoint))
    planned = checked_plan(draft, ranks, check_memory=False)  # the estimate is of training, which needs more
    check_vocabulary(planned.plan)
    model = planned.config.model
    require_base_of(checkpoint, model.path, model_folder(model.path, model.revision))
    return planned


def run_evaluation(config: Config, plan: Plan, start: LoraConfig) -> Comparison:
    launcher = Launcher(RunFolder(config.output_dir).logs / "eval.log")
    with launcher.signals.listening(), Engine(plan, launcher=launcher) as engine:
        return evaluate(engine, config, start)


def evaluate(engine: Engine, config: Config, start: LoraConfig) -> Comparison:
    """Score the held-out rows with the adapter that the config's `lora.from_adapter` names, and without it.

    `start` is the run's own `lora` section. Where the loss is defined against a reference, that is the base.
    """
    data, score = load_rows(config, engine.renderer), importlib.import_module(f"lorafit.tasks.{config.task}").evaluate
    assert data.eval is not None
    for note in data.eval.notes:
        log.warning("%s", note)
    log.info("Scoring %d held-out examples with and without the adapter.", len(data.eval))
    began = config.model_copy(update={"lora": start}) if config.has_reference else config
    with Run(began.changed(eval={"rows": None}), engine, data) as run:
        run.step = run.steps  # a reward that follows a schedule is scored as at the end of training
        base = score(run, run.reference if config.has_reference else engine.base)
        with engine.adapter(from_adapter=config.lora.from_adapter, frozen=True) as adapter:
            comparison = compare(base, score(run, adapter))
    if comparison is None:
        raise RunError("The reward failed on every held-out prompt.")
    if left_out := len(data.eval) - comparison.examples:
        log.warning("%d prompts are left out, as the reward failed on a completion.", left_out)
    return comparison
