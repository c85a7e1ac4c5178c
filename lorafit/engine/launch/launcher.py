"""The Launcher, which starts an engine's ranks, and starts them once more if loading runs out of memory."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorafit.config.engine import about_teacher
from lorafit.engine.launch.cluster import Cluster
from lorafit.engine.launch.commands import RANK, Assignment
from lorafit.engine.launch.failure import OutOfMemory
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.signals import StopSignals
from lorafit.models.files import model_folder
from lorafit.plan.layout import layout_overrides
from lorafit.plan.plan import Plan
from lorafit.plan.search import leaner_plan
from lorafit.runs.events import Event

log = logging.getLogger(__name__)


@dataclass
class Launcher:
    """Says where an engine's ranks run and how they report. Node 0 gives it to an Engine, and other nodes `host`."""

    log_file: Path  # whatever this node's ranks print goes here
    nodes: Nodes = field(default_factory=Nodes)
    show: Callable[[Event], None] = lambda event: None  # it gets the events that node 0 announces
    request: Mapping[str, Any] = field(default_factory=dict)  # see Assignment, for this and `entry`
    entry: str = RANK
    signals: StopSignals = field(default_factory=StopSignals)
    plan: Plan = field(init=False)  # a restart replaces this and `ranks`
    ranks: Cluster = field(init=False)

    def start(self, plan: Plan) -> None:
        """Download the weights here, where the user sees the progress. Then start the ranks, without waiting."""
        model_folder(plan.settings.model.path, plan.settings.model.revision)
        if plan.teacher:
            with about_teacher():
                model_folder(plan.teacher.settings.model.path, plan.teacher.settings.model.revision)
        if (nodes := self.nodes).count > 1:
            log.info("Node %d of %d, meeting the others at %s:%d.", nodes.rank, nodes.count, nodes.host, nodes.port)
        assignment = Assignment(plan, self.request, self.entry)
        self.plan, self.ranks = plan, Cluster(assignment, nodes, self.log_file, self.show, self.signals)

    def load(self, commands: Callable[[], None]) -> None:
        """Call `commands`, which load the model. If the ranks run out of memory, call it again on new ranks."""

        def attempt() -> None:
            commands()
            self.ranks.submit("loaded").result()

        self._restarting_once(attempt)

    def host(self, plan: Plan) -> None:
        """On any node but the first, run ranks until node 0 is done with them."""

        def attempt() -> None:
            with self.ranks:
                self.ranks.ended.result()

        self.start(plan)
        self._restarting_once(attempt)

    def announce(self, event: Event) -> None:
        """Show the event on every node."""
        self.ranks.announce(event)

    def told_to_stop(self) -> bool:
        """Whether a signal has asked any process of the job to save and stop."""
        return self.ranks.told_to_stop()

    def close(self, error: BaseException | None) -> Exception | None:
        """End the ranks, and return their own error if they had one. The other nodes end with the caller's `error`."""
        self.ranks.close(error)
        return self.ranks.ended.result()

    def _restarting_once(self, attempt: Callable[[], None]) -> None:
        try:
            return attempt()
        except OutOfMemory as error:
            if error.after_loading or not (leaner := leaner_plan(self.plan)):
                raise
        changes = ", ".join([*layout_overrides(self.plan.layout, leaner.layout), leaner.choices()])
        log.warning("Out of memory with %s. Starting again with %s.", self.plan.choices(), changes)
        # Node 0 may not have closed the old port yet, and no node must join that attempt again.
        self.nodes = replace(self.nodes, port=self.nodes.port and self.nodes.port + 1)
        self.start(leaner)
        return attempt()
