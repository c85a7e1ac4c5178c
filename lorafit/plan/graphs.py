"""Which packs are replayed as CUDA graphs, and the memory that this sets aside."""

from dataclasses import replace
from typing import NamedTuple

from lorafit.plan.gpus import GIB
from lorafit.plan.memory import training_phase
from lorafit.plan.plan import Plan
from lorafit.plan.search import SHORT_EXAMPLE
from lorafit.plan.speed import StepTime, Workload

GRAPH_MULTIPLE = 256  # such packs are padded to a multiple of this, so that few sizes are recorded
POOL_MARGIN = 1.25  # over the activations, for gaps between them
FREE_SHARE = 0.5  # the most that the pool takes of the memory that the plan leaves free


class GraphPlan(NamedTuple):
    tokens: int  # of the largest pack that is replayed
    pool_bytes: int


def plan_graphs(plan: Plan) -> GraphPlan | None:
    """Replay packs up to the size at which the device sets the pace anyway, as far as there is room."""
    if not plan.can_replay or plan.shape is None:
        return None
    phase, largest = training_phase(plan), plan.largest_pack
    bytes_a_token = POOL_MARGIN * phase.rows["activations"] * GIB / largest
    step = StepTime(replace(plan, micro_batch_tokens=largest), plan.shape, Workload(1, largest, SHORT_EXAMPLE))
    host_bound = largest * step.host / step.device
    room = FREE_SHARE * (phase.left or 0) * GIB / bytes_a_token
    tokens = int(min(largest + -largest % GRAPH_MULTIPLE, host_bound, room)) // GRAPH_MULTIPLE * GRAPH_MULTIPLE
    return GraphPlan(tokens, int(tokens * bytes_a_token)) if tokens > 0 else None
