"""Planning a recipe: its engine's plan, its defaults that follow the model, and the checks that only a recipe needs."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from lorafit.adapters.tables import with_tokens_of
from lorafit.config.defaults import choose_length, default_lr
from lorafit.config.load import Draft
from lorafit.config.schema import Config
from lorafit.config.tasks import BUILT_IN_REWARDS
from lorafit.engine.settings import survey_model
from lorafit.errors import InputError
from lorafit.models.families import read_vision, takes_no_images
from lorafit.models.files import NO_CONTEXT_LIMIT, context_length, read_config
from lorafit.plan.gpus import find_gpus, nproc_problems
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan
from lorafit.plan.report import assumptions

SHORT_ROW = 256  # tokens


class PlannedRecipe(NamedTuple):
    config: Config  # with the backend and the learning rate filled in
    plan: Plan


def checked_plan(
    draft: Draft,
    ranks: int | None,
    gpu_memory: float | None = None,
    check_memory: bool = True,
    *,
    gpu: str | None = None,
    nodes: int = 1,
) -> PlannedRecipe:
    """Plan a draft, or raise its own problems together with those of its plan."""
    draft = replace(draft, config=_with_adapters_tokens(_with_assumed_length(draft.config)))
    check_memory &= not draft.faulty_keys  # with defaults in place of those, the estimate would be of another run
    try:
        plan = plan_recipe(draft.config, ranks, gpu_memory, check_memory, gpu=gpu, nodes=nodes, surveyor=survey_model)
    except InputError as error:
        raise InputError(*draft.with_problems(error.problems).problems) from None
    config = draft.checked().model_copy(update={"backend": plan.settings.backend})
    if config.optimizer.lr is None:
        family, hidden = (plan.sizes.family, plan.sizes.hidden) if plan.sizes else (None, None)
        config = config.changed(optimizer={"lr": default_lr(config.task, family, hidden)})
    return PlannedRecipe(config, replace(plan, warnings=(*config.warnings(), *plan.warnings)))


def plan_recipe(
    config: Config, ranks: int | None = None, gpu_memory: float | None = None, check_memory: bool = True, **where: Any
) -> Plan:
    """`make_plan` for the recipe's engine, with the problems and warnings that only a recipe can have."""
    is_elsewhere = gpu_memory is not None or where.get("gpu") is not None
    problems = list(_sampling_problems(config, is_elsewhere)) if config.has_sampler else []
    try:
        plan = make_plan(config.engine_settings(), ranks, gpu_memory, check_memory and not problems, **where)
    except InputError as error:
        raise InputError(*error.problems, *problems) from None
    if plan.vision and plan.teacher and not plan.teacher.vision:
        teacher = plan.teacher.settings.model
        reason = takes_no_images(read_config(teacher.path, teacher.revision))
        problems.append(f"distill.teacher: {reason}. If the run has no images, set data.images=false.")
    if problems:
        raise InputError(*problems)
    return replace(plan, warnings=(*plan.warnings, *_sampling_warnings(config))) if config.has_sampler else plan


def recipe_assumptions(config: Config, plan: Plan) -> Iterator[str]:
    """What the plan takes on trust, and what is assumed of rows that have not been read."""
    if not config.data.states("max_length"):
        yield f"The rows fit in {config.data.max_length:,} tokens. A run grows data.max_length to hold them."
    if not (config.samples or config.train.steps or config.train.states("batch_size")):
        yield f"There are rows enough for batches of {config.train.batch_size}. A small file gets smaller ones."
    if not config.data.states("images") and read_vision(read_config(config.model.path, config.model.revision)):
        yield "The rows have no images. data.images=true plans for the vision tower, as a run on images does."
    yield from assumptions(plan, ["math-verify"] * _has_math_reward(config) + [*config.train.loggers])


def _has_math_reward(config: Config) -> bool:
    return any(reward.name == "math" for reward in [*config.grpo.reward, *config.eval.reward])


def _sampling_problems(config: Config, is_elsewhere: bool) -> Iterator[str]:
    grpo, rollout = config.grpo, config.rollout
    if config.task == "grpo" and not grpo.has_rewards:
        yield f"grpo.reward: is required. Use {', '.join(BUILT_IN_REWARDS)} or file.py:function."
    if _has_math_reward(config) and not is_elsewhere and find_spec("math_verify") is None:
        key = "grpo" if any(reward.name == "math" for reward in grpo.reward) else "eval"
        yield f"{key}.reward: needs math_verify, which is not installed. Install math-verify."
    named = {
        "grpo.reward": [each.name for each in grpo.reward],
        "eval.reward": [each.name for each in config.eval.reward],
        "grpo.tools": grpo.tools,
        "grpo.environment": [grpo.environment or ""],
    }
    for key, names in named.items():
        yield from (f"{key}: {problem}" for name in names for problem in _missing_definition(name))
    if (grpo.overlong_tokens or 0) > rollout.max_new_tokens:
        yield f"grpo.overlong_tokens: must be at most rollout.max_new_tokens, which is {rollout.max_new_tokens}."
    if rollout.overlap and grpo.steps_per_rollout > 1:
        yield (
            "rollout.overlap: it already trains on samples of earlier steps, so it does not go with "
            "grpo.steps_per_rollout above 1. Choose one."
        )


def _missing_definition(name: str) -> Iterator[str]:
    """Look for `file.py:name` in the file's source. None of the user's code runs until the job starts."""
    file, _, wanted = name.rpartition(":")
    if not file:
        return
    try:
        tree = ast.parse(Path(file).read_bytes(), file)
    except (OSError, SyntaxError, ValueError) as error:
        yield f"{file} cannot be read as Python: {error}"
        return
    # A def, a class, an import or an assignment will do.
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")}
    if not names & {wanted, "*"}:
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        defined = ", ".join(node.name for node in tree.body if isinstance(node, kinds)) or "none"
        yield f"{file} has no {'class' if wanted[0].isupper() else 'function'} {wanted}. It defines {defined}."


def _sampling_warnings(config: Config) -> Iterator[str]:
    grpo = config.grpo
    if config.task == "distill" and grpo.reward:
        yield "grpo.reward is only logged in distillation, whose advantages come from the teacher."
    if not grpo.is_interactive:
        for key in grpo.changed_from_default("max_turns", "tool_timeout", "concurrent_episodes"):
            yield f"grpo.{key} has no effect without grpo.tools or grpo.environment."
    clips_stale_samples = config.rollout.overlap and grpo.tis_cap is None
    if grpo.steps_per_rollout == 1 and (grpo.clip_low or grpo.clip_high) and not clips_stale_samples:
        yield "grpo.clip_low and clip_high have no effect with grpo.steps_per_rollout=1, where every ratio is 1."


def _with_adapters_tokens(config: Config) -> Config:
    with suppress(InputError):  # the plan reports it, with the other problems
        return config.model_copy(update={"model": with_tokens_of(config.lora.from_adapter, config.model)})
    return config


def _with_assumed_length(config: Config) -> Config:
    """Until the rows are read, an unstated length is the one that short rows would get."""
    if config.data.states("max_length"):
        return config
    try:
        context = context_length(read_config(config.model.path, config.model.revision))
    except InputError:  # the plan reports it, with the other problems
        context = NO_CONTEXT_LIMIT
    length = choose_length(config, SHORT_ROW, context).value
    return config.model_copy(update={"data": config.data.assuming(max_length=length)})


def ranks_here(draft: Draft, nproc: int | None, nodes: int, is_elsewhere: bool = False) -> tuple[Draft, int | None]:
    """Count the job's ranks, or give None to leave that to the plan. The draft gains a problem if GPUs are lacking."""
    if is_elsewhere:
        return draft, nproc and nproc * nodes
    draft = draft.with_problems(nproc_problems(nproc))
    if nproc is None and nodes > 1:
        nproc = max(len(find_gpus()) - draft.config.rollout.own_gpus, 1)
    return draft, nproc and nproc * nodes
