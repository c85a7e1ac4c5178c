"""The Engine."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.adapters.tables import with_tokens_of
from lorafit.config.engine import LoraConfig, about_teacher
from lorafit.data.chat.messages import Message
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import Tools
from lorafit.data.datum import Datum
from lorafit.engine.adapter import Adapter, Policy, TeacherModel
from lorafit.engine.launch.commands import Failure
from lorafit.engine.launch.launcher import Launcher
from lorafit.engine.losses import named_loss, value_of
from lorafit.engine.session import Session
from lorafit.engine.settings import adapter_settings, engine_plan, largest_adapter
from lorafit.errors import InputError, RunError
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import Tokenizer
from lorafit.plan.plan import Plan
from lorafit.runs.checkpoint import Checkpoint, find_checkpoint
from lorafit.runs.resume import require_base_of
from lorafit.runs.trained import stored_prompting

log = logging.getLogger(__name__)

MAX_LENGTH, MAX_RANK = 2048, 64


class Engine:
    """A frozen base model, loaded on ranks of its own, on which any number of adapters take turns.

    `model` is a hub id, a folder, or the recipe's `model` section. `nproc` is the number of ranks, by default one for
    each GPU. `max_length` bounds the tokens of a Datum and `max_rank` an adapter's rank; memory is planned for both.
    `adapts_vocabulary` plans for adapters on the embedding and the LM head too, which vLLM must know of.
    Other keywords are `teacher`, and sections of a recipe as dicts: `parallel`, `recompute`, `rollout` and so on.

    A caller that has planned already gives its Plan in place of all those. The base then loads when it is first
    needed, so that the caller's own quick checks can fail first. `launcher` says on which nodes the ranks run.

    Use it in a `with` block, or call `close`. No rank outlives it or the calling process. Call it from one thread.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Mapping[str, Any] | Plan,
        *,
        nproc: int | None = None,
        max_length: int = MAX_LENGTH,
        max_rank: int = MAX_RANK,
        adapts_vocabulary: bool = False,
        no_memory_check: bool = False,
        launcher: Launcher | None = None,
        **sections: Any,
    ) -> None:
        self._max_rank: int | None = None
        self._scratch: Path | None = None  # it holds the logs of an engine that has no run folder
        if isinstance(model, Plan):
            if (
                nproc
                or adapts_vocabulary
                or no_memory_check
                or sections
                or (max_length, max_rank) != (MAX_LENGTH, MAX_RANK)
            ):
                raise InputError("model: a Plan holds all of an engine's settings, so give no keyword but `launcher`")
            self._start(model, launcher)
            return
        self._max_rank, self._scratch = max_rank, Path(tempfile.mkdtemp(prefix="lorafit-engine-"))
        try:
            largest = largest_adapter(max_rank, adapts_vocabulary)
            plan = engine_plan(model, nproc, max_length, largest, not no_memory_check, self._scratch, sections)
            for reason in plan.reasons:
                log.info("Chose %s", reason)
            for warning in plan.warnings:
                log.warning("%s", warning)
            self._start(plan, launcher)
        except BaseException:
            shutil.rmtree(self._scratch)
            raise
        with ExitStack() as on_error:
            on_error.push(self)
            self.start()
            on_error.pop_all()

    @property
    def plan(self) -> Plan:
        """The layout, and what was chosen for each `auto`."""
        return self._session.plan

    @property
    def kernels(self) -> dict[str, Any]:
        """Which implementation of each operation the ranks run."""
        return self._session.call("kernels")

    @property
    def packing(self) -> bool:
        """Whether a micro-batch may hold several Datums, as a `group` needs. The model may rule that out."""
        return self._session.packing

    @property
    def is_open(self) -> bool:
        """False once it has been closed, or its ranks have failed."""
        return self._session.is_open

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with the chat template that lorafit trains with. It is None if the model has none."""
        return self.renderer.tokenizer

    @property
    def renderer(self) -> Renderer:
        """How the model is prompted. Once it is set, as by a run, it also holds for adapters that are loaded."""
        return self._session.renderer

    @renderer.setter
    def renderer(self, renderer: Renderer) -> None:
        self._session.renderer = renderer

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a completion."""
        return self.renderer.prompting.stop_ids

    @property
    def vocabulary(self) -> int:
        """How many token ids the model has."""
        return self._session.vocabulary

    @property
    def base(self) -> Policy:
        """The model with no adapter."""
        return Policy(self._session, self.plan.settings)

    @cached_property
    def teacher(self) -> Policy | TeacherModel | None:
        """The model or the adapter that the `teacher` keyword named, whose `logprobs` can be asked for."""
        settings = self.plan.settings
        if settings.teacher is None or settings.teacher.kind == "server":
            return None
        if settings.teacher.kind == "model":
            return self.base if settings.teacher_is_base else TeacherModel(self._session)
        with about_teacher():
            own = settings.model_copy(update={"lora": LoraConfig(from_adapter=settings.teacher.path)})
            return Adapter.new(self._session, own, frozen=True)

    def start(self) -> None:
        """Load the base now, if that has not happened yet."""
        self._session.load()

    def check(self, data: Sequence[Datum]) -> None:
        """Raise the InputError that scoring or training on `data` would."""
        self._session.batch(data)

    def loss(self, data: Sequence[Datum], logprobs: Sequence[Tensor], loss: str, **options: Any) -> float:
        """The value of a named loss at the `logprobs` that a policy gave for `data`. It runs in this process."""
        return value_of(named_loss(loss), self._session.batch(data), logprobs, options)

    def render(self, row: Mapping[str, Any], **settings: Any) -> list[Datum]:
        """Turns a row of any SFT shape into Datums, with weight 1 on the tokens that SFT would train.

        There are several where the template rewrites earlier turns, or a text is long. The row's label or rating is
        left to the caller. `settings` are keys of the `data` section, such as `columns` and `allow_omissions`.
        """
        return self.base.render(row, **settings)

    def prompt(self, messages: Sequence[Message], tools: Tools | None = None) -> list[int]:
        """Returns the token ids that the model is served before it writes the conversation's next reply."""
        return self.base.prompt(messages, tools)

    def adapter(
        self, *, frozen: bool = False, seed: int | None = None, optimizer: Mapping[str, Any] | None = None, **lora: Any
    ) -> Adapter:
        """Make an adapter from the keys of the `lora` section, `from_adapter` among them.

        `seed` decides its first weights and its dropout. `optimizer` may give AdamW's `betas`, `eps` and
        `weight_decay`. A `frozen` adapter has no optimizer, and can only be scored, sampled and exported.
        """
        settings = adapter_settings(self.plan.settings, lora, optimizer, seed)
        if settings.lora.train_tokens == "untrained":
            raise InputError("lora.train_tokens: `untrained` follows a run's rows, and an engine has none; name them")
        if not (folder := settings.lora.from_adapter):
            self._check_rank(settings.lora)
            return Adapter.new(self._session, settings, frozen)
        settings = settings.model_copy(update={"model": with_tokens_of(folder, settings.model)})
        with ExitStack() as on_error:
            adapter = on_error.enter_context(Adapter.new(self._session, settings, frozen))
            self._check_rank(adapter.spec)
            adapter.prompt_as(Prompting.read(Path(folder)))
            on_error.pop_all()
        return adapter

    def load(
        self,
        path: str | PathLike[str] | Checkpoint,
        *,
        frozen: bool = False,
        seed: int | None = None,
        optimizer: Mapping[str, Any] | None = None,
        dropout: float | None = None,
    ) -> Adapter:
        """Read the adapter that `Adapter.save` wrote, or that of a checkpoint or a run, with its optimizer's state.

        The keywords are those of `adapter`, and replace the values that were saved.
        """
        checkpoint = path if isinstance(path, Checkpoint) else find_checkpoint(Path(path).expanduser().absolute())
        require_base_of(checkpoint, self.plan.settings.model.path, self._session.model_folder)
        self._check_rank(checkpoint.spec)
        saved = checkpoint.config.engine_settings()
        inherited = self.plan.settings.model_copy(update={"optimizer": saved.optimizer})
        lora = {"dropout": saved.lora.dropout if dropout is None else dropout}
        own = adapter_settings(inherited, lora, optimizer, saved.train.seed if seed is None else seed)
        settings = own.model_copy(update={"lora": saved.lora.model_copy(update={"dropout": own.lora.dropout})})
        settings = settings.changed(model={"new_tokens": saved.model.new_tokens})
        adapter = Adapter.new(self._session, settings, frozen, checkpoint)
        adapter.prompt_as(stored_prompting(checkpoint))
        return adapter

    def close(self) -> None:
        """End the ranks, and with them every adapter."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._finalizer.detach()
        self._session.close()
        has_ended = self._launcher.ranks.ended.done()
        failure = self._launcher.close(error)
        is_log_named = isinstance(failure, RunError) and (has_ended or error is None)
        if self._scratch and not is_log_named:
            shutil.rmtree(self._scratch, ignore_errors=True)
        if failure and not (error or has_ended):  # if the ranks had ended before, a call has raised their error
            raise failure

    def _start(self, plan: Plan, launcher: Launcher | None) -> None:
        self._launcher = launcher or Launcher(Path(plan.settings.output_dir, "logs", "ranks.log"))
        self._launcher.start(plan)
        self._session = Session(self._launcher)
        # A notebook may drop its engine without closing it.
        self._finalizer = weakref.finalize(self._session, _abandon, self._launcher, self._scratch)

    def _check_rank(self, adapter: LoraConfig | AdapterSpec) -> None:
        if isinstance(adapter, AdapterSpec):
            largest = adapter.largest_rank
        else:
            largest = max(adapter.rank, adapter.expert_rank or 0)
        if self._max_rank and largest > self._max_rank:
            raise InputError(
                f"lora.rank: {largest} is above the engine's max_rank, {self._max_rank}, for which its "
                f"memory is planned. Lower it, or open the engine with max_rank={largest}."
            )


def _abandon(launcher: Launcher, scratch: Path | None) -> None:
    """End the ranks without waiting, as the garbage collector may call this on any thread."""
    if not launcher.ranks.ended.done():  # otherwise an error has named the log, which must stay
        launcher.ranks.fail(Failure("closed", []))
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
