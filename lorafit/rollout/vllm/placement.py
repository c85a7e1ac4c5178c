"""Where vLLM runs: on the trainer's GPUs, on GPUs of its own, or outside the job."""

from contextlib import ExitStack
from pathlib import Path

from lorafit.plan.plan import Plan
from lorafit.rollout.protocol import Sampler
from lorafit.rollout.ranks import LeaderSampler
from lorafit.rollout.vllm.external_server import join_servers
from lorafit.rollout.vllm.managed_server import start_servers
from lorafit.rollout.vllm.sampler import VllmSampler
from lorafit.world import World


def place_vllm(plan: Plan, world: World, model: Path, stop_ids: list[int], stack: ExitStack) -> Sampler:
    """What must be closed goes on `stack`."""
    rollout = plan.config.rollout

    def build(drivers: World) -> Sampler:
        if rollout.servers:
            servers, sync = join_servers(plan, drivers, stack)
        else:
            servers, sync = start_servers(plan, drivers, model, stack)
        sampler = VllmSampler(servers, sync, drivers, rollout, stop_ids)
        sampler.rest()
        return sampler

    return build(world) if rollout.colocate else LeaderSampler(world, build)
