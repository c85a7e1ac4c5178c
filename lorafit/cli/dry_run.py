"""`--dry-run`: the resolved config, the plan, and how long the run would take on the real data."""

import math
from typing import TYPE_CHECKING, Any

from lorafit.cli.console import console, printable
from lorafit.cli.plan_table import show_plan
from lorafit.config.yaml_text import dump_yaml
from lorafit.errors import InputError
from lorafit.plan.plan import Plan
from lorafit.plan.speed import Workload

if TYPE_CHECKING:
    from lorafit.data.mixture import Dataset

SAMPLED_EXAMPLES = 1000  # for the share of tokens that are targets


def show_dry_run(plan: Plan) -> None:
    """Raises InputError for rows that the run would refuse."""
    from lorafit.data.dataset import load_sft
    from lorafit.data.prompts import load_prompts
    from lorafit.models.tokenizer import load_tokenizer

    config = plan.config
    console.print(printable(dump_yaml(config.as_recipe())))
    try:
        rows = (load_sft if config.task == "sft" else load_prompts)(config, load_tokenizer(config.model)).train
    except InputError:
        show_plan(plan)
        raise
    steps = config.train.steps or math.ceil(config.train.epochs * len(rows) / config.train.batch_size)
    show_plan(plan, _workload(plan, rows, steps), steps, with_assumptions=True)


def _workload(plan: Plan, rows: "Dataset[Any]", steps: int) -> Workload:
    config, sequences, lengths = plan.config, plan.step_sequences, rows.lengths.astype(float)
    if config.task == "grpo":
        lengths += config.rollout.max_new_tokens
        target_share = config.rollout.max_new_tokens / lengths.mean()
    else:
        sample = rows[:: math.ceil(len(rows) / SAMPLED_EXAMPLES)]
        target_share = sum(example.target_count for example in sample) / sum(map(len, sample))
        if not config.train.steps:  # the last step is short
            sequences = math.ceil(config.train.epochs * len(rows) / steps)
    return Workload(sequences, float(lengths.mean()), float((lengths**2).sum() / lengths.sum()), float(target_share))
