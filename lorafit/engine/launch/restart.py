"""Starting again, once, with settings that need less memory."""

import logging
from collections.abc import Callable
from dataclasses import replace

from lorafit.engine.launch.failure import OutOfMemory
from lorafit.engine.launch.nodes import Nodes
from lorafit.plan.layout import layout_overrides
from lorafit.plan.plan import Plan
from lorafit.plan.search import leaner_plan

log = logging.getLogger(__name__)


def restarting_for_memory[T](attempt: Callable[[Plan, Nodes], T], plan: Plan, nodes: Nodes) -> T:
    """`attempt` starts its own ranks. It is called again if they run out of memory before training has begun."""
    try:
        return attempt(plan, nodes)
    except OutOfMemory as error:
        if error.was_training or not (leaner := leaner_plan(plan)):
            raise
    settings = ", ".join([*layout_overrides(plan.layout, leaner.layout), leaner.choices()])
    log.warning("Out of memory with %s. Starting again with %s.", plan.choices(), settings)
    # Node 0 may not have closed the old port yet, and no node must join that attempt again.
    return attempt(leaner, replace(nodes, port=nodes.port and nodes.port + 1))
