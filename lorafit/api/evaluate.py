"""Scores adapters beside their bases on the same rows: by a reward on their answers, or by their task's own loss."""

import importlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import batched, count, pairwise
from pathlib import Path
from typing import Any

from lorafit.api.targets import Model
from lorafit.config.engine import LoraConfig
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.prompts import Prompt, served_by
from lorafit.engine.adapter import Policy
from lorafit.engine.engine import Engine
from lorafit.engine.launch.launcher import Launcher
from lorafit.errors import InputError, RunError
from lorafit.plan.plan import Plan
from lorafit.rl.episode import Group
from lorafit.rl.grading import Grader, as_line
from lorafit.rl.reward_function import TrainerState
from lorafit.run import Run
from lorafit.runs.answers import AnswerFiles
from lorafit.runs.comparison import EvalResult, ModelResult, common_rows, compare
from lorafit.runs.files import open_private, writing
from lorafit.runs.score import Scores

log = logging.getLogger(__name__)

AT_THE_END = TrainerState(1, 1)  # A reward that follows a schedule scores as at the end of training.


@dataclass(frozen=True)
class EvalRequest:
    targets: Sequence[str]
    overrides: Sequence[str] = ()  # KEY=VALUE words
    data: Any = None  # a value for `data.eval`
    rewards: Sequence[Any] = ()  # entries for `eval.reward`
    by: str | None = None
    output: Path | None = None
    best: bool = False
    nproc: int | None = None
    examples: int = 2  # fixed and broken rows to return for each adapter


@dataclass
class Evaluation:
    """A checked request. It has read its rows, and loaded no model."""

    request: EvalRequest
    models: list[Model]
    source: Model  # the target whose run gives the rows and the settings
    config: Config
    scratch: Path
    task_rows: dict[Model, Splits[Any]] = field(default_factory=dict)  # as each model reads them, for the task's loss
    prompts: Dataset[Prompt] | None = None  # for a reward
    groups: dict[str, list[int]] = field(default_factory=dict)  # the prompts with each value of the `by` column
    plans: dict[Model, Plan] = field(default_factory=dict)  # by base

    @property
    def answers(self) -> AnswerFiles:
        files = {model.name: self.scratch / f"answers-{number}.jsonl" for number, model in enumerate(self.models)}
        return AnswerFiles(files, self.config.eval.samples)

    def run(self, new_launcher: Callable[[Path], Launcher] = Launcher) -> EvalResult:
        """Load each base once, and score it and its adapters. Those that are sent unmerged answer together."""
        losses: dict[str, Scores] = {}
        rewards: dict[str, Scores] = {}
        logs, task = self.scratch / "logs", importlib.import_module(f"lorafit.tasks.{self.config.task}")
        with Grader.open(self.config, self.prompts, logs) if self.prompts else nullcontext() as grader:
            for base, plan in self.plans.items():
                launcher = new_launcher(logs / "eval.log")
                with launcher.signals.listening(), Engine(plan, launcher=launcher) as engine, ExitStack() as stack:
                    runs: dict[int, Run] = {}  # Models that read the same tokens share one, and its reference's scores.
                    family = [each for each in self.models if base in (each, each.base)]
                    for models in batched(family, 1 if plan.merge_lora else plan.settings.usage.adapters_at_once):
                        with ExitStack() as adapters:
                            policies: dict[Model, Policy] = {}
                            for model in models:
                                log.info("Scoring %s.", model.name)
                                if (data := self.task_rows.get(model)) and id(data) not in runs:
                                    runs[id(data)] = stack.enter_context(self._run_on(engine, base, data))
                                engine.renderer = model.trained.renderer
                                policies[model] = adapters.enter_context(_policy(engine, model))
                                if data:
                                    losses[model.name] = task.evaluate(runs[id(data)], policies[model])
                            rewards |= self._grade(grader, engine, policies) if grader else {}
        return self._result(losses, rewards)

    def _run_on(self, engine: Engine, base: Model, data: Splits[Any]) -> Run:
        """Where a loss is defined against a reference, that is the policy that the source's run started from."""
        recipe = self.source.recipe
        start = recipe.lora if recipe and recipe.has_reference and base is self.source.base else LoraConfig()
        config = self.config.changed(rollout={"stop": self.config.rollout.stop or data.renderer.prompting.stop})
        run = Run(config.model_copy(update={"lora": start, "model": base.trained.model}), engine, data)
        run.step = run.steps
        return run

    def _grade(self, grader: Grader, engine: Engine, policies: dict[Model, Policy]) -> dict[str, Scores]:
        if most := self.config.grpo.concurrent_episodes:  # The models share it.
            shared = self.config.changed(grpo={"concurrent_episodes": max(most // len(policies), 1)})
            grader = replace(grader, config=shared)
        answers = {}
        with ExitStack() as blocks:
            for model, policy in policies.items():
                engine.renderer = model.trained.renderer
                answers[model.name] = blocks.enter_context(self._answering(grader, model, policy))
        return {name: scores() for name, scores in answers.items()}

    @contextmanager
    def _answering(self, grader: Grader, model: Model, policy: Policy) -> Iterator[Callable[[], Scores]]:
        assert self.prompts is not None
        renderer, numbers, grpo = model.trained.renderer, count(), self.config.for_answers().grpo
        is_as_read = renderer.identity() == self.source.trained.renderer.identity()
        prompts = (each if is_as_read else self._served(each, model) for each in self.prompts)
        path = self.answers.files[model.name]
        with open(path, "w", encoding="utf-8", errors="backslashreplace", opener=open_private) as file:

            def keep(group: Group) -> None:
                row = next(numbers)
                for sample, episode in enumerate(group.episodes):
                    line = {"model": model.name, "row": row, "sample": sample, **as_line(episode, group.prompt, grpo)}
                    line["reference"] = _reference(episode.columns)
                    with writing(path):
                        print(json.dumps(line, ensure_ascii=False), file=file)

            with grader.answering(policy, prompts, AT_THE_END, may_all_fail=True, keep=keep) as scores:
                yield scores

    def _served(self, prompt: Prompt, model: Model) -> Prompt:
        served = served_by(prompt, model.trained.renderer, self.config.data)
        if len(served.tokens) >= self.config.data.max_length:
            raise InputError(
                f"data.max_length: {model.name}'s template makes a prompt of {len(served.tokens):,} tokens"
            )
        return served

    def _result(self, losses: dict[str, Scores], rewards: dict[str, Scores]) -> EvalResult:
        adapters = [model for model in self.models if not model.is_base]
        previous = {later: earlier.name for earlier, later in pairwise(adapters)}
        models = [
            ModelResult(
                name=model.name,
                step=model.step,
                base=model.base and model.base.name,
                previous=previous.get(model),
                parent=model.parent and model.parent.name,
                truncated_fraction=rewards[model.name].metrics["truncated_fraction"] if rewards else None,
                reward_failures=int(rewards[model.name].metrics["reward_failures"]) if rewards else 0,
            )
            for model in self.models
        ]
        if not rewards:
            return compare(models, [losses])
        assert self.prompts is not None
        self._require_scored(rewards)
        # Distillation's own scores have the reward of its samples, where this has that of the answers.
        losses = {name: replace(own, values=without(own.values, "reward")) for name, own in losses.items()}
        if len(parts := {name for own in rewards.values() for name in own.values if name.count("/") == 1}) == 1:
            rewards = {name: replace(own, values=without(own.values, *parts)) for name, own in rewards.items()}
        result, matrices = compare(models, [losses, rewards] if losses else [rewards]), self.answers.confusion()
        for model in result.models:
            model.confusion = matrices.get(model.name)
        uncut = [model.model_copy(update={"truncated_fraction": None, "reward_failures": 0}) for model in models]
        result.by = {
            value: compare(uncut, [rewards], rows) for value, rows in self.groups.items() if common_rows(rewards, rows)
        }
        result.changes = self.answers.changes(result, self.request.examples)
        if self.request.output:
            self.answers.write(self.request.output, result, self.request.by)
            result.output = self.request.output
        return result

    def _require_scored(self, rewards: dict[str, Scores]) -> None:
        assert self.prompts is not None
        answers, scored = len(self.prompts) * self.config.eval.samples, len(common_rows(rewards))
        if not scored or all(own.metrics["reward_failures"] == answers for own in rewards.values()):
            lines = (line for row in self.answers.rows() for lines in row.values() for line in lines)
            raise RunError(f"The reward failed on every row: {next(filter(None, (line['failure'] for line in lines)))}")
        if left_out := len(self.prompts) - scored:
            log.warning("%d rows are left out for every model, as the reward could not score an answer.", left_out)


def _policy(engine: Engine, model: Model) -> Policy:
    if model.is_base:
        return engine.base
    if model.trained.folder:
        return engine.adapter(from_adapter=str(model.trained.folder.absolute()), frozen=True)
    assert model.trained.checkpoint is not None
    return engine.load(model.trained.checkpoint, frozen=True, dropout=0.0)


def _reference(columns: dict[str, Any]) -> str | None:
    value = columns.get("tool_calls") or columns.get("answer")
    return None if value is None else as_text(value)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without[T](mapping: Mapping[str, T], *keys: str) -> dict[str, T]:
    return {key: value for key, value in mapping.items() if key not in keys}
