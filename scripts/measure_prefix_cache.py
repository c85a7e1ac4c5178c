"""Counts the prompt tokens that two real vLLM engines find in their caches, over episodes of eight turns.

    python -m scripts.measure_prefix_cache VLLM_PROGRAM

Those that could be found are each turn's history: the last turn's prompt and reply. No two episodes have text in
common. For comparison, the same step is then run with each turn sent to the other engine.
"""

import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from lorafit import Run, rl
from lorafit.api.rows import load_rows
from lorafit.rl.dialogue import EpisodeRunner
from lorafit.world import World
from tests.engines import planned
from tests.grpo import Policy, make_project, open_policy
from tests.models import save_tiny_model

HITS = re.compile(r"(?m)^vllm:prefix_cache_hits_total\S* (\S+)")
TALKER = """\
import secrets

class Talker:
    def step(self, reply):
        return secrets.token_hex(200), len(reply), False
"""


def hits(policy: Policy) -> float:
    pages = (server._http.get("/metrics").text for server in policy.rank.sampler.servers)
    return sum(float(count) for page in pages for count in HITS.findall(page))


def measure(name: str, policy: Policy, rollouts: rl.Rollouts) -> None:
    before, possible = hits(policy), 0
    for episode in (episode for group in rollouts.collect(4) for episode in group.episodes):
        assert [turn.continues for turn in episode.turns] == [False] + [True] * 7
        lengths = [len(turn.read) + len(turn.completion.tokens) for turn in episode.turns]
        possible += sum(sum(lengths[:turn]) for turn in range(8))
    found = hits(policy) - before
    print(f"{name}: {found:,.0f} of {possible:,} tokens, {found / possible:.1%}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        recipe = make_project(folder, save_tiny_model(folder / "tiny", "qwen3", max_position_embeddings=4096))
        (folder / "talker.py").write_text(TALKER)
        words = [f"grpo.environment={folder}/talker.py:Talker", "data.max_length=4096", "rollout.engine=vllm"]
        words += [f"rollout.executable={sys.argv[1]}", "rollout.colocate=false", "rollout.gpus=2"]
        config, plan = planned(recipe, folder / "run", *words)
        own_request = EpisodeRunner._request

        def in_turn(runner, dialogue, count, seed):
            return replace(own_request(runner, dialogue, count, seed), engine=len(dialogue.episode.turns) % 2)

        with (
            open_policy(World.join(), plan) as policy,
            Run(config, policy.engine, load_rows(config, policy.engine.renderer)) as run,
            rl.Rollouts(run) as rollouts,
        ):
            measure("An episode stays on its engine", policy, rollouts)
            with mock.patch.object(EpisodeRunner, "_request", in_turn):
                measure("Its turns alternate", policy, rollouts)


if __name__ == "__main__":
    main()
