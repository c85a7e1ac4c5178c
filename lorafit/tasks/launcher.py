"""Start this node's ranks and, on node 0, run a task or a sweep on them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorafit.config.teacher import about_teacher
from lorafit.engine.launch.assignment import Assignment
from lorafit.engine.launch.cluster import Cluster
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.restart import restarting_for_memory
from lorafit.engine.launch.signals import StopSignals
from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.runs.events import Event
from lorafit.runs.folder import RunFolder
from lorafit.tasks.sweep import Sweep
from lorafit.tasks.task import Job, find_task

if TYPE_CHECKING:
    from lorafit.data.dataset import Splits
    from lorafit.engine.engine import Engine

log = logging.getLogger(__name__)


def train(
    plan: Plan,
    data: "Splits[Any]",
    nodes: Nodes,
    show: Callable[[Event], None],
    signals: StopSignals,
    *,
    resume: bool,
    overwrite: bool,
) -> None:
    config, folder = plan.config, RunFolder(plan.config.output_dir)

    def work(engine: "Engine", cluster: Cluster) -> None:
        task, job = find_task(config.task), Job(config, resume, cluster.announce, cluster.told_to_stop)
        task.train(job, engine, data)

    with _writing_to(folder, plan, nodes, resume, overwrite) as log_file:
        run_on_engine(work, Assignment(plan, resume), nodes, log_file, signals, show)


def train_sweep(sweep: Sweep, nodes: Nodes, show: Callable[[Event], None], signals: StopSignals) -> None:
    def work(engine: "Engine", cluster: Cluster) -> None:
        sweep.train(engine, cluster.announce, cluster.told_to_stop)

    with _writing_to(sweep.folder, sweep.plan, nodes, sweep.resume, sweep.overwrite) as log_file:
        run_on_engine(work, Assignment(sweep.plan, sweep.resume), nodes, log_file, signals, show)


@contextmanager
def _writing_to(folder: RunFolder, plan: Plan, nodes: Nodes, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Gives this node's log. The rest of the folder is node 0's."""
    with ExitStack() as stack:
        if nodes.rank == 0:
            stack.enter_context(folder.claimed(plan.config, resume, overwrite))
            stack.enter_context(folder.keeping_warnings(plan.warnings))
        yield folder.logs / f"node-{nodes.rank}.log"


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
