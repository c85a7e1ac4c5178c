"""`--dry-run`: the resolved config, the plan, and how long the run would take on the real data."""

import math
from typing import TYPE_CHECKING, Any

from lorafit.cli.console import console, printable
from lorafit.cli.plan_table import show_choices, show_plan
from lorafit.config.yaml_text import dump_yaml
from lorafit.plan.plan import Plan
from lorafit.plan.speed import Workload
from lorafit.tasks.rows import Rows

if TYPE_CHECKING:
    from lorafit.data.dataset import Dataset

SAMPLED_EXAMPLES = 1000


def show_dry_run(plan: Plan, rows: Rows) -> None:
    console.print(printable(dump_yaml(plan.config.as_recipe())))
    steps = plan.config.steps_for(len(rows.splits.train))
    show_plan(plan, _workload(plan, rows.splits.train, steps), steps, with_assumptions=True)
    show_choices(rows.choices)


def _workload(plan: Plan, rows: "Dataset[Any]", steps: int) -> Workload:
    config, sequences, lengths = plan.config, plan.step_sequences, rows.lengths.astype(float)
    if config.samples:
        lengths += config.rollout.max_new_tokens
        target_share = config.rollout.max_new_tokens / lengths.mean()
        shares_prompts = config.data.packing and config.train.share_prefixes
        sharing = 1 / (target_share + (1 - target_share) / config.grpo.group_size) if shares_prompts else 1
    else:
        target_share, sharing = _sample_batches(plan, rows)
        if not config.train.steps:  # the last step is short
            sequences = math.ceil(config.train.epochs * len(rows) / steps) * sequences // config.train.batch_size
        if config.task == "dpo":
            lengths /= 2
    span = (lengths**2).sum() / lengths.sum()
    return Workload(sequences, *map(float, (lengths.mean(), span, target_share, sharing)))


def _sample_batches(plan: Plan, rows: "Dataset[Any]") -> tuple[float, float]:
    """Of the run's first batches: the share of their tokens that are targets, and the tokens for each one computed."""
    from lorafit.data.packing.packs import computed_tokens, plan_packs
    from lorafit.data.pairs import as_examples

    config, size = plan.config, plan.config.train.batch_size
    order = rows.order(config)
    tokens = targets = computed = 0
    for start in range(0, min(len(rows), SAMPLED_EXAMPLES), size):
        batch = as_examples((rows[index] for index in order.indices(start, min(size, len(rows)))), config.data.packing)
        tokens += sum(map(len, batch))
        targets += sum(example.target_count for example in batch)
        computed += computed_tokens(
            plan_packs(
                batch, plan.micro_batch_tokens, plan.layout.data, config.data.packing, config.train.share_prefixes
            )
        )
    return targets / tokens, tokens / computed
