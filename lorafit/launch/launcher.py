"""Run a job on this node to its end, and turn a failure into a message."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lorafit.errors import InputError, RunError
from lorafit.launch.assignment import Assignment
from lorafit.launch.attempt import Attempt
from lorafit.launch.nodes import Nodes
from lorafit.launch.signals import StopSignals
from lorafit.models.files import model_folder
from lorafit.plan.fit import leaner_plan, memory_advice
from lorafit.plan.plan import Plan
from lorafit.runs.events import Event
from lorafit.runs.folder import RunFolder

log = logging.getLogger(__name__)


def train(
    plan: Plan, nodes: Nodes, show: Callable[[Event], None], signals: StopSignals, *, resume: bool, overwrite: bool
) -> None:
    config, folder = plan.config, RunFolder(plan.config.output_dir)
    model_folder(config.model.path, config.model.revision)  # here, where a download's progress can be seen
    with ExitStack() as stack:
        if nodes.rank == 0:
            stack.enter_context(folder.claimed(config, resume, overwrite))
            stack.enter_context(folder.keeping_warnings(plan.warnings))
        if nodes.count > 1:
            log.info("Node %d of %d, meeting the others at %s:%d.", nodes.rank, nodes.count, nodes.host, nodes.port)
        assignment = Assignment(f"lorafit.loops.{config.task}:train", plan, resume)
        run_job(assignment, nodes, show, folder.logs / f"node-{nodes.rank}.log", signals)


def run_job(
    assignment: Assignment, nodes: Nodes, show: Callable[[Event], None], log_file: Path, signals: StopSignals
) -> None:
    """`show` gets what the first rank here shows; whatever the ranks print goes to `log_file`."""
    with signals.listening():
        failure = Attempt(assignment, nodes, show, log_file).run(signals)
        too_large = failure is not None and failure.kind == "memory" and not failure.was_training
        if too_large and (leaner := leaner_plan(assignment.plan)):
            log.warning("Out of memory with %s. Starting again with %s.", assignment.plan.choices(), leaner.choices())
            assignment = replace(assignment, plan=leaner)
            # Node 0 may not have closed the old port yet, and no node must join that attempt again.
            nodes = replace(nodes, port=nodes.port and nodes.port + 1)
            failure = Attempt(assignment, nodes, show, log_file).run(signals)
    if failure is None:
        return
    if failure.kind == "input":
        raise InputError(*failure.problems)
    advice = [memory_advice(assignment.plan)] if failure.kind == "memory" else []
    raise RunError("\n".join([*failure.problems, *advice, f"The ranks' own output is in {log_file}"]))
