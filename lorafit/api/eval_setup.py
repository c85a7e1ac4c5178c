"""From a request to evaluate to a checked Evaluation: which rows, which settings, and a plan for each base."""

import logging
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorafit.adapters.peft_config import serving_rank
from lorafit.adapters.spec import AdapterSpec
from lorafit.api.evaluate import EvalRequest, Evaluation, as_text, without
from lorafit.api.planning import checked_plan, ranks_here
from lorafit.api.rows import load_rows
from lorafit.api.targets import Model, find_models
from lorafit.config.defaults import USUAL_ANSWER, choose_answer_length
from lorafit.config.engine import LoraConfig, StepSettings
from lorafit.config.load import Draft, load_draft
from lorafit.config.schema import NOTHING_TO_LEARN, Config
from lorafit.config.tasks import EPISODE_KEYS
from lorafit.data.columns import Columns
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.prompts import Prompt
from lorafit.engine.settings import largest_adapter
from lorafit.errors import InputError, RunError
from lorafit.models.files import context_length, read_config
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import can_send_unmerged, served_adapter
from lorafit.rl.environments import load_eval_prompts
from lorafit.rl.teacher_tokens import check_vocabulary
from lorafit.runs.answers import check_output
from lorafit.runs.resume import reference_problems

log = logging.getLogger(__name__)

ANSWER_KEYS = re.compile(r"^rollout\.(?=(temperature|max_new_tokens)=)")
OTHER_TASKS_COLUMN = re.compile(r"data\.columns\.\w+: has no effect")
MODELS_AT_ONCE = 8
MOST_GROUPS = 50  # values of the `by` column


@contextmanager
def open_evaluation(request: EvalRequest) -> Iterator[Evaluation]:
    """Its files are removed afterwards, except for the logs of a failed job, which its message names."""
    if not request.targets:
        raise InputError("Name what to evaluate: a run, a checkpoint, a sweep or an adapter's folder.")
    if request.output:
        check_output(request.output)
    scratch = Path(tempfile.mkdtemp(prefix="lorafit-eval-"))
    try:
        yield _prepare(request, scratch)
    except RunError:
        for path in scratch.glob("*.jsonl"):
            path.unlink()
        raise
    except BaseException:
        shutil.rmtree(scratch)
        raise
    shutil.rmtree(scratch)


def _prepare(request: EvalRequest, scratch: Path) -> Evaluation:
    models = find_models(
        request.targets, [word for word in request.overrides if word.startswith("model.")], request.best
    )
    targets = [model for model in models if model.is_target]
    source = _source(targets, has_data=bool(request.data) or _states(request, "data.eval"))
    draft = _draft(request, targets, source, scratch)
    evaluation = Evaluation(request, models, source, draft.checked(), scratch)
    _read_rows(evaluation, targets)
    for base in (model for model in models if model.is_base):
        evaluation.plans[base] = _plan(replace(draft, config=evaluation.config), base, models, request.nproc)

    sets = [evaluation.prompts, *(rows.eval for rows in evaluation.task_rows.values())]
    notes = [note for each in sets if each for note in each.notes]
    for warning in dict.fromkeys(
        [*notes, *(warning for plan in evaluation.plans.values() for warning in plan.warnings)]
    ):
        log.warning("%s", warning)
    if len(targets) > 1 and not request.data:
        log.info("The rows are those that %s held out.", source.name)
    return evaluation


def _read_rows(evaluation: Evaluation, targets: Sequence[Model]) -> None:
    """Give the evaluation its rows, and the lengths that follow from them."""
    request, config, source, models = evaluation.request, evaluation.config, evaluation.source, evaluation.models
    is_graded, renderer = config.grades_answers or config.grpo.has_rewards, source.trained.renderer
    if not is_graded and (flag := "--by" if request.by else "--output" if request.output else None):
        raise InputError(f"{flag}: needs answers, so name a reward with --reward, such as exact_match, json or f1")
    context = min(context_length(read_config(each.trained.model.path, each.trained.model.revision)) for each in models)
    roomy = config.changed(data={"max_length": context, "truncate": config.data.cuts_rows})
    reading = config if config.data.states("max_length") else roomy
    own_rows = None if request.data else load_rows(reading, renderer)

    # A run by itself is scored as it was in training. Otherwise a reward stands in for the task's loss.
    if config.task != "grpo" and not (is_graded and (len(targets) > 1 or _names_reward(request))):
        if source.trained.checkpoint and (problems := list(reference_problems(source.trained.checkpoint))):
            raise InputError(*problems)
        evaluation.task_rows = _task_rows(reading, models, source, own_rows or load_rows(reading, renderer))
        if reading is roomy:
            longest = max(rows.eval.longest for rows in evaluation.task_rows.values() if rows.eval)
            config = config.changed(data={"max_length": longest})
    if is_graded:
        held_out = own_rows.eval if own_rows else None
        is_bound = config.samples and config.grpo.is_interactive  # The run's own length ends its episodes.
        if not (held_out and config.samples):
            held_out = load_eval_prompts(config if is_bound else roomy, renderer, held_out)
        evaluation.prompts = prompts = held_out.sample(config.eval.rows)
        evaluation.groups = _groups(prompts, request.by) if request.by else {}
        limit = config.eval.max_new_tokens or _answer_limit(prompts, targets)
        log.info("Answering %s rows, in up to %s tokens each (eval.max_new_tokens).", f"{len(prompts):,}", f"{limit:,}")
        needed = min(2 * prompts.longest + limit, context)  # Another template or tokenizer may lengthen a prompt.
        length = max(0 if is_bound else needed, config.data.max_length if config.data.states("max_length") else 0)
        config = config.changed(eval={"max_new_tokens": limit}, data={"max_length": length})
    sets = [evaluation.prompts, *(rows.eval for rows in evaluation.task_rows.values())]
    has_images = config.data.images or any(rows.has_images for rows in sets if rows)
    evaluation.config = config.changed(data={"images": has_images})


def _source(targets: Sequence[Model], has_data: bool) -> Model:
    runs = [(target, target.recipe) for target in targets if target.recipe]
    if has_data:
        return runs[0][0] if runs else targets[0]
    holding = [(target, recipe) for target, recipe in runs if recipe.data.eval or recipe.data.eval_fraction]
    if not holding:
        raise InputError("data.eval: no run among the targets held out any rows. Name some with --data.")
    source, own = holding[0]
    files = {each.path for each in own.data.sources("eval" if own.data.eval else "train")}
    for target, recipe in runs:
        if files & {each.path for each in recipe.data.sources("train")} and _split(recipe) != _split(own):
            raise InputError(
                f"--data: {target.name} may have trained on the rows that {source.name} held out, as it splits "
                "the same file in another way. Name rows that neither trained on."
            )
    return source


def _split(recipe: Config) -> Any:
    """What decides which rows a run holds out."""
    keys = {"train", "eval", "eval_fraction", "deduplicate_eval"}
    reader = "grpo" if recipe.samples else recipe.task  # Each task draws its fraction from the rows that it can use.
    return recipe.data.model_dump(include=keys), recipe.data.eval_fraction and reader


def _draft(request: EvalRequest, targets: Sequence[Model], source: Model, scratch: Path) -> Draft:
    """The source's recipe, without what concerns only training. The first target that has a reward gives that."""
    recipe = source.recipe
    stored: dict[str, Any] = recipe.as_recipe() if recipe else {"task": "sft", "data": {}}
    stored |= {"model": source.trained.model.model_dump(mode="json"), "lora": {}, "eval": {"rows": None}}
    stored["train"] = {key: value for key, value in stored.get("train", {}).items() if key in StepSettings.model_fields}
    recipes = (each.recipe for each in (source, *targets) if each.recipe)
    if rewarded := next((each for each in recipes if each.grades_answers or each.grpo.has_rewards), None):
        theirs = rewarded.as_recipe()
        stored["eval"]["reward"] = theirs["eval"]["reward"]
        if not (recipe and recipe.samples):
            stored["eval"]["reward"] = theirs["eval"]["reward"] or theirs["grpo"]["reward"]
            stored["grpo"] = {key: theirs["grpo"][key] for key in EPISODE_KEYS}
            stored["rollout"] = without(theirs["rollout"], "temperature", "max_new_tokens", "overlap")
        stored["rollout"] = without(stored["rollout"], "stop")  # each model has its own
    flags: dict[str, Any] = {"output_dir": str(scratch), "data.eval": request.data}
    if request.rewards:
        flags["eval.reward"] = list(request.rewards)
        if recipe and recipe.samples:  # Neither its own rewards nor its teacher are needed, and they may be gone.
            stored = without(stored, "distill") | {"task": "grpo"}
            stored["grpo"] = {key: stored["grpo"][key] for key in EPISODE_KEYS} | {"reward": flags["eval.reward"]}
    if request.data:
        stored["data"]["eval_fraction"] = None
        # A file has no splits, so it can stand in for training rows that may be gone.
        paths = request.data if isinstance(request.data, list) else [request.data]
        are_files = all(isinstance(each, str) and Path(each).is_file() for each in paths)
        if are_files or not recipe or _names_reward(request):
            flags["data.train"] = request.data
    overrides = [word for word in request.overrides if not word.startswith("model.")]
    if recipe and recipe.task == "grpo":  # The run's own names for these two do as well.
        overrides = [ANSWER_KEYS.sub("eval.", word) for word in overrides]
    draft = load_draft(None, overrides, flags | {"task": stored["task"]}, stored)
    problems = [each for each in draft.problems if each != NOTHING_TO_LEARN]  # The students are trained already.
    if _names_reward(request):  # Rows of any shape can be answered, whichever columns the run's task uses.
        problems = [each for each in problems if not OTHER_TASKS_COLUMN.match(each)]
    return replace(draft, problems=tuple(problems))


def _states(request: EvalRequest, *keys: str) -> bool:
    return any(word.startswith(keys) for word in request.overrides)


def _names_reward(request: EvalRequest) -> bool:
    return bool(request.rewards) or _states(request, "eval.reward", "grpo.environment")


def _task_rows(config: Config, models: Sequence[Model], source: Model, rows: Splits[Any]) -> dict[Model, Splits[Any]]:
    """Read the rows again for each model that is prompted in another way."""
    assert rows.eval is not None
    read, found = [(source.trained.renderer.identity(), rows)], {}
    expected = len(rows.eval), rows.eval.source_rows()
    for model in models:
        identity = model.trained.renderer.identity()  # It holds the whole tokenizer, so it is made once.
        if (own := next((each for known, each in read if known == identity), None)) is None:
            read.append((identity, own := load_rows(config, model.trained.renderer)))
        if not own.eval or (len(own.eval), own.eval.source_rows()) != expected:
            raise InputError(
                f"--reward: {model.name} and {source.name} make different examples of these rows, so their losses "
                "cannot be paired. Compare their answers by a reward."
            )
        found[model] = own
    return found


def _groups(prompts: Sequence[Prompt], column: str) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for number, prompt in enumerate(prompts):
        columns = {name.lower(): value for name, value in prompt.columns.items()}
        value = Columns(columns, {}).at("answer" if column.lower() == "completion" else column)
        groups["(none)" if value is None else as_text(value)].append(number)
        if len(groups) > MOST_GROUPS:
            raise InputError(
                f"--by: {column} has over {MOST_GROUPS} values. Name a column that sorts rows into groups."
            )
    if groups.keys() == {"(none)"}:
        raise InputError(
            f"--by: no row has {column}. The first has {', '.join(prompts[0].columns) or 'no other column'}."
        )
    return dict(sorted(groups.items()))


def _answer_limit(prompts: Dataset[Prompt], targets: Sequence[Model]) -> int:
    """Take the most that any target's run allowed. A run's own limit grows only for references that would not fit."""
    answering = [target.recipe if target.recipe and target.recipe.has_sampler else None for target in targets]
    usual = max(each.for_answers().rollout.max_new_tokens if each else USUAL_ANSWER for each in answering)
    longest = max(prompt.reference_tokens for prompt in prompts)
    return usual if all(answering) and longest < usual else int(choose_answer_length(longest, usual).value)


def _plan(draft: Draft, base: Model, models: Sequence[Model], nproc: int | None) -> Plan:
    """The estimate of memory is not checked, since it is of training, which needs more."""
    adapters = [model for model in models if model.base is base]
    specs = [each.trained.spec for each in adapters]
    tables = [site.table for spec in specs for site in spec.tables]
    rank = max(serving_rank(spec) if spec.tables else spec.largest_rank for spec in specs)
    model = base.trained.model.without_new_tokens()  # each adapter has its own, within the rows of the largest
    model = model.model_copy(update={"vocab_size": max((each.rows for each in tables if each.is_grown), default=None)})
    lora = LoraConfig(**largest_adapter(rank, adapts_vocabulary=bool(tables)))
    config = draft.config.model_copy(update={"model": model, "lora": lora})
    draft, ranks = ranks_here(replace(draft, config=config), nproc, nodes=1)
    plan = checked_plan(draft, ranks, check_memory=False).plan
    check_vocabulary(plan)
    return _answering_together(plan, specs) if len(specs) > 1 and plan.settings.samples else plan


def _answering_together(plan: Plan, specs: Sequence[AdapterSpec]) -> Plan:
    """Adapters share the sampler's batches if they are sent unmerged, so `auto` does that where it can."""
    has_experts = any(site.projection.is_expert for spec in specs for site in spec.sites.values())
    are_plain = not (has_experts or any(spec.dora or spec.tables for spec in specs))
    config_json = read_config(plan.settings.model.path, plan.settings.model.revision)
    if plan.settings.rollout.merge_lora == "auto" and are_plain and can_send_unmerged(plan, config_json):
        plan = replace(plan, merge_lora=False)
    plan = plan.changed(usage={"adapters_at_once": min(len(specs) + 1, MODELS_AT_ONCE)})
    if plan.merge_lora or plan.sampler != "vllm" or not plan.sizes:
        return plan
    return replace(plan, lora_slot_values=served_adapter(plan.settings, plan.spec).slot_values(plan.sizes))
