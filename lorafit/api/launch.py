"""Start this node's ranks and, on node 0, do some work on them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lorafit.config.teacher import about_teacher
from lorafit.engine.launch.assignment import Assignment
from lorafit.engine.launch.cluster import Cluster
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.restart import restarting_for_memory
from lorafit.engine.launch.signals import StopSignals
from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.runs.events import Event

if TYPE_CHECKING:
    from lorafit.engine.engine import Engine

log = logging.getLogger(__name__)


def run_on_engine[T](
    work: Callable[["Engine", Cluster], T],
    assignment: Assignment,
    nodes: Nodes,
    log_file: Path,
    signals: StopSignals,
    show: Callable[[Event], None] = lambda event: None,
) -> T | None:
    """Node 0 does the `work`, twice if the first plan runs out of memory. The others host ranks until it is done."""

    def attempt(plan: Plan, nodes: Nodes) -> T | None:
        with Cluster(replace(assignment, plan=plan), nodes, log_file, show, signals) as cluster:
            if nodes.rank:
                cluster.ended.result()
                return None
            from lorafit.engine.engine import Engine  # imports torch, while the ranks do

            with Engine.on(cluster, plan) as engine:
                return work(engine, cluster)

    model = assignment.plan.config.model
    model_folder(model.path, model.revision)  # here, where a download's progress can be seen
    if teacher := assignment.plan.teacher:
        with about_teacher():
            model_folder(teacher.config.model.path, teacher.config.model.revision)
    if nodes.count > 1:
        log.info("Node %d of %d, meeting the others at %s:%d.", nodes.rank, nodes.count, nodes.host, nodes.port)
    with signals.listening():
        return restarting_for_memory(attempt, assignment.plan, nodes)
