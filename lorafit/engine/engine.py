"""The Engine."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

from lorafit.adapters.spec import AdapterSpec
from lorafit.config.schema import Config
from lorafit.data.chat.messages import Message
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import Tools
from lorafit.data.datum import Datum
from lorafit.engine.adapter import Adapter, Policy, TeacherModel
from lorafit.engine.launch.assignment import Assignment
from lorafit.engine.launch.cluster import Cluster
from lorafit.engine.launch.commands import Ranks
from lorafit.engine.launch.failure import Failure
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.restart import restarting_for_memory
from lorafit.engine.session import Session
from lorafit.engine.settings import adapter_config, engine_plan
from lorafit.errors import InputError
from lorafit.models.files import model_folder
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import Tokenizer
from lorafit.plan.plan import Plan
from lorafit.runs.history import find_checkpoint
from lorafit.runs.resume import require_base_of
from lorafit.runs.trained import stored_prompting

log = logging.getLogger(__name__)


class Engine:
    """A frozen base model, loaded on ranks of its own, on which any number of adapters take turns.

    `model` is a hub id, a folder, or the recipe's `model` section. `nproc` is the number of ranks, by default one for
    each GPU. `max_length` bounds the tokens of a Datum and `max_rank` an adapter's rank; memory is planned for both.
    Other keywords are sections of a recipe, as dicts: `parallel`, `recompute`, `rollout` and so on.

    Use it in a `with` block, or call `close`. No rank outlives it or the calling process. Call it from one thread.
    """

    _cluster: Cluster | None = None  # if the ranks are its own

    def __init__(
        self,
        model: str | PathLike[str] | Mapping[str, Any],
        *,
        nproc: int | None = None,
        max_length: int = 2048,
        max_rank: int = 64,
        no_memory_check: bool = False,
        **sections: Any,
    ) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="lorafit-engine-"))
        try:
            plan = engine_plan(model, nproc, max_length, max_rank, not no_memory_check, self._scratch, sections)
            model_folder(plan.config.model.path, plan.config.model.revision)  # here, where a download can be seen
            for reason in plan.reasons:
                log.info("Chose %s", reason)
            for warning in plan.warnings:
                log.warning("%s", warning)
            restarting_for_memory(self._start, plan, Nodes())
        except (InputError, KeyboardInterrupt):
            shutil.rmtree(self._scratch)
            raise

    @classmethod
    def on(cls, ranks: Ranks, plan: Plan) -> Self:
        """An engine on ranks that the caller started, and will end. The base loads when it is first needed."""
        engine = cls.__new__(cls)
        engine._session = Session(ranks, plan)
        return engine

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
        """Whether a micro-batch may hold several Datums, as a `group` needs: if the config and the model allow it."""
        return self._session.packing

    @property
    def is_open(self) -> bool:
        """False once it has been closed, or its ranks have failed."""
        return self._session.is_open

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's, with the chat template that lorafit trains with; None if the model has none."""
        return self.renderer.tokenizer

    @property
    def renderer(self) -> Renderer:
        """How the model is prompted. A run sets the one that made its rows' tokens."""
        return self._session.renderer

    @renderer.setter
    def renderer(self, renderer: Renderer) -> None:
        self._session.renderer = renderer

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a completion."""
        return self._session.stop_ids

    @property
    def base(self) -> Policy:
        """The model with no adapter."""
        return Policy(self._session, self.plan.config)

    @property
    def teacher(self) -> TeacherModel | None:
        """The second model that a distillation run's plan may have."""
        return TeacherModel(self._session) if self.plan.teacher else None

    def render(self, row: Mapping[str, Any], **settings: Any) -> list[Datum]:
        """Turns a row of any SFT shape into Datums, with weight 1 on the tokens that SFT would train.

        There are several where the template rewrites earlier turns, or a text is long. The row's label or rating is
        left to the caller. `settings` are keys of the `data` section, such as `columns` and `allow_omissions`.
        """
        return self.base.render(row, **settings)

    def prompt(self, messages: Sequence[Message], tools: Tools | None = None) -> list[int]:
        """Returns the token ids that the model is served before it writes the conversation's next reply."""
        return self.base.prompt(messages, tools)

    def adapter(self, *, seed: int | None = None, optimizer: Mapping[str, Any] | None = None, **lora: Any) -> Adapter:
        """A new adapter. The keywords are those of the `lora` section, `from_adapter` among them.

        `seed` decides its first weights and its dropout. `optimizer` may give AdamW's `betas`, `eps` and
        `weight_decay`.
        """
        config = adapter_config(self.plan.config, lora, optimizer, seed)
        if not config.lora.from_adapter:
            self._check_rank(config.lora.rank, config.lora.expert_rank)
        adapter = self.adapter_for(config)
        with ExitStack() as refused:
            refused.enter_context(adapter)
            self._check_rank(adapter.spec.rank, adapter.spec.expert_rank)
            if config.lora.from_adapter:
                adapter.prompt_as(Prompting.read(Path(config.lora.from_adapter)))
            refused.pop_all()
        return adapter

    def adapter_for(self, config: Config, trainable: bool = True, spec: AdapterSpec | None = None) -> Adapter:
        """The adapter that a run of `config` starts from; or, to restore a checkpoint into, zeros of its `spec`."""
        self._session.require_base()  # DoRA starts from it
        return Adapter.new(self._session, config, trainable, spec)

    def load(self, path: str | PathLike[str]) -> Adapter:
        """The adapter that `Adapter.save` wrote, or that of a checkpoint or a run, with its optimizer's state."""
        checkpoint, config = find_checkpoint(Path(path).expanduser().absolute()), self.plan.config
        require_base_of(checkpoint, config.model.path, self._session.model_folder)
        self._check_rank(checkpoint.spec.rank, checkpoint.spec.expert_rank)
        number = next(self._session.numbers)
        self._session.call("add_saved", number, checkpoint)
        own = {name: getattr(checkpoint.config, name) for name in ("lora", "optimizer", "train")}
        adapter = Adapter(self._session, config.model_copy(update=own), number, checkpoint.spec, trainable=True)
        adapter.prompt_as(stored_prompting(checkpoint))
        return adapter

    def close(self) -> None:
        """End the ranks, and with them every adapter."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        was_open = self.is_open
        self._session.close()
        if cluster := self._cluster:
            cluster.close(error)
            if was_open and error is None and (failure := cluster.ended.result()):
                raise failure
            if was_open:  # otherwise an error has named the log
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _check_rank(self, rank: int, expert_rank: int | None) -> None:
        if (largest := max(rank, expert_rank or 0)) > self.plan.config.lora.rank:
            raise InputError(
                f"lora.rank: {largest} is above the engine's max_rank, {self.plan.config.lora.rank}, for which its "
                f"memory is planned. Lower it, or open the engine with max_rank={largest}."
            )

    def _start(self, plan: Plan, nodes: Nodes) -> None:
        self._cluster = cluster = Cluster(Assignment(plan), nodes, self._scratch / "logs" / "ranks.log")
        self._session = Session(cluster, plan)
        weakref.finalize(self._session, _abandon, cluster, self._scratch)  # a notebook may just drop its engine
        try:
            with self.adapter_for(plan.config) as largest:
                largest.rehearse(plan.config.data.max_length)
        except BaseException as error:
            cluster.close(error)
            raise


def _abandon(cluster: Cluster, scratch: Path) -> None:
    """It does not wait, as the collector may call it on any thread."""
    if not cluster.ended.done():  # otherwise it was closed, or an error has named the log
        cluster.fail(Failure("closed", []))
        shutil.rmtree(scratch, ignore_errors=True)
