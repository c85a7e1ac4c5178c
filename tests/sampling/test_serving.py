"""Several `serving()` blocks, updates while requests run, and continuous batching, on the transformers sampler."""

import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch

from lorafit.engine import dispatch
from lorafit.errors import InputError, RunError
from lorafit.sampling import slot_cache, transformers_sampler
from lorafit.sampling.decoder import Decoder, Job
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.slot_cache import SlotCache, SlotLayer
from tests.engines import plan_for
from tests.grpo import REQUESTS, Policy, make_project, open_policy
from tests.published import save_published
from tests.reference import base_model
from tests.sampling.checks import check_blocks_at_once, check_top_logprobs, check_updates_in_flight, distance
from tests.tokenizer import tiny_tokenizer

MODES = {
    "merged": ["rollout.offload_base=true"],
    "adapter": ["rollout.merge_lora=false"],
    "apart": ["rollout.merge_lora=false", "rollout.colocate=false"],
}


@pytest.fixture(scope="module", params=MODES)
def policy(request, world, recipe):
    if request.param == "apart" and torch.cuda.device_count() == 1:
        pytest.skip("needs a second GPU")
    plan = plan_for(recipe, recipe.parent / "unused", "data.max_length=400", *MODES[request.param])
    with open_policy(world, plan) as policy:
        yield policy


@contextmanager
def watching(policy, watch):
    """`watch` gets the jobs of each forward pass's rows."""
    decoder = policy.rank.sampler.decoder
    use = decoder._use
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_use", lambda jobs: watch(jobs) or use(jobs))
        yield


def test_each_block_serves_its_own_weights(policy):
    check_blocks_at_once(policy)


@pytest.mark.parametrize("pauses", [False, True])
def test_each_token_is_of_its_own_version(policy, pauses):
    check_updates_in_flight(policy, pauses)


@pytest.mark.parametrize("policy", ["adapter"], indirect=True)
def test_unmerged_adapters_share_batches_and_a_diverged_one_harms_no_other(policy):
    broken, shared, sent = Policy(policy.engine, policy.engine.adapter()), [], threading.Event()
    broken.state.flat.values.fill_(torch.nan)
    long, late = Request([1, *range(10, 60)], 1, 12, 0, stop_ids=[]), Request([1, 20], 2, 4, 0)

    def watch(jobs):
        assert sent.wait(60)
        shared.append(len({job.version for job in jobs}))

    with policy.adapter.serving() as ours, broken.adapter.serving() as theirs, watching(policy, watch):
        running, diverged = ours.submit(long), theirs.submit(replace(long, count=2, max_tokens=3))
        answers = []
        diverged.add_done_callback(lambda _: answers.append(ours.submit(late)))  # It takes their rows of the cache.
        sent.set()
        assert distance(policy.adapter, long, running.result(60)[0]) < 1e-4
    assert max(shared) == 2 and torch.tensor(diverged.result()[0].logprobs).isnan().all()
    assert distance(policy.adapter, late, answers[0].result()[0]) < 1e-4


def test_adapters_on_experts_take_turns(world, tiny, tmp_path):
    recipe = make_project(tmp_path, tiny("qwen3_moe"))
    with open_policy(world, plan_for(recipe, tmp_path, "data.max_length=400", "rollout.merge_lora=false")) as policy:
        check_blocks_at_once(policy)


@pytest.mark.parametrize("policy", ["apart"], indirect=True)
def test_top_logprobs_are_those_of_transformers(policy, recipe):
    check_top_logprobs(policy.engine.base, recipe.parent / "model")


@pytest.mark.parametrize("policy", ["apart"], indirect=True)
def test_a_waiting_request_starts_when_another_ends_and_commands_go_on(policy, monkeypatch):
    monkeypatch.setattr(transformers_sampler, "SEQUENCES_AT_ONCE", 2)
    slow, *quick = (Request([1, 20 + n], 1, limit, n, stop_ids=[]) for n, limit in enumerate([30, 3, 3, 3]))
    release = threading.Event()

    def hold_up_the_slow_ones_end(jobs):
        assert len(jobs) <= 2 and (len(jobs[0].rows[0].tokens) < 20 or release.wait(60))

    with policy.adapter.serving() as sampler, watching(policy, hold_up_the_slow_ones_end):
        first, *others = sampler.submit_all([slow, *quick])
        assert distance(policy.adapter, quick[-1], others[-1].result(60)[0]) < 1e-4
        assert not first.done()
        release.set()
    assert first.done()


def test_a_block_that_has_ended_serves_nothing(policy):
    with pytest.raises(ZeroDivisionError), policy.adapter.serving() as sampler:
        sampler.pause()
        held = sampler.submit(REQUESTS[1])
        _ = 1 / 0
    with pytest.raises(RunError, match="block ended before this request did"):
        held.result(0)
    for call in (sampler.update, lambda: sampler.submit(REQUESTS[1])):
        with pytest.raises(InputError, match="only inside"):
            call()
    [late] = policy.engine._session._dispatcher._relay.submit(0, sampler.version, REQUESTS[1:2])
    assert [each.tokens for each in late.result(60)] == [[], []]


def test_mistakes_are_refused_and_the_engine_goes_on(policy, monkeypatch):
    monkeypatch.setattr("lorafit.engine.session.MOST_BLOCKS", 2)
    with ExitStack() as stack:
        with policy.adapter.copy() as copy:
            sampler, _ = (stack.enter_context(copy.serving()) for _ in range(2))
            with pytest.raises(InputError, match="at most 2 blocks"):
                stack.enter_context(copy.serving())
        with pytest.raises(InputError, match="The adapter is closed"):
            sampler.update()
        for wrong in ({"top_logprobs": 101}, {"engine": 1}):
            with pytest.raises(InputError, match=f"^{min(wrong)}: give"):
                sampler.submit(replace(REQUESTS[1], **wrong))
        assert len(sampler.sample(REQUESTS[1:2])[0]) == 2


def test_a_stop_string_may_straddle_an_update():
    tokenizer = tiny_tokenizer()
    first, second = (tokenizer.encode(text, add_special_tokens=False) for text in ("xa", "bcd"))
    parts = Completion(first, [-1.0] * 2, True, "old"), Completion(second, [-2.0] * 3, True, "new")
    joined = dispatch._joined(*parts, Request([1], 1, 9, 0, stop=["abc"]), tokenizer)
    assert (tokenizer.decode(joined.tokens), joined.truncated) == ("xabc", False)
    assert (joined.logprobs, joined.versions) == ([-1, -1, -2, -2], ["old", "old", "new", "new"])


@pytest.mark.parametrize(
    ("family", "has_slots"),
    [("qwen3", True), ("mistral", True), ("gemma4_edge", True), ("qwen3_5", True), ("qwen3", False)],
)
def test_rows_that_come_and_go_get_the_models_own_logprobs(tiny, tmp_path, monkeypatch, family, has_slots):
    """Full, windowed, shared and recurrent caches, and one that takes no new rows."""
    monkeypatch.setattr(slot_cache, "SPARE_COLUMNS", 5)
    monkeypatch.setattr(SlotCache, "can_hold", SlotCache.can_hold if has_slots else lambda _: False)
    model = base_model(save_published(tmp_path, family) if family in ("gemma4_edge", "qwen3_5") else tiny(family))
    sizes = [(3, 2, 20), (40, 1, 4), (9, 3, 7), (1, 2, 9), (41, 2, 1), (25, 1, 12)]
    requests = [Request([1, *range(10, 9 + size)], *rest, seed=size) for size, *rest in sizes]
    decoder, jobs = Decoder(model, None), [Job(request, "", model.device) for request in requests]
    waiting = [jobs[:1], jobs[1:3], [], [], jobs[3:5], [], [], [], [], jobs[5:]]
    while waiting or decoder.running:
        decoder.admit(waiting.pop(0) if waiting and decoder.admits else [])
        decoder.step()
    assert bool(decoder._slots) == has_slots
    for job in jobs:
        for row in job.rows:
            with torch.no_grad():
                logits = model(torch.tensor([job.request.tokens + row.tokens])).logits[0, -len(row.tokens) - 1 : -1]
            expected = logits.log_softmax(-1)[range(job.request.max_tokens), row.tokens]
            torch.testing.assert_close(torch.tensor(row.logprobs), expected, rtol=0, atol=1e-4)


def test_a_new_row_takes_a_free_one_and_no_cache_is_copied(tiny, monkeypatch):
    decoder = Decoder(base_model(tiny("qwen3")), None)
    long, short, late = (Job(Request([1, 20, n], 1, n, 0), "", torch.device("cpu")) for n in (30, 2, 28))
    decoder.admit([long, short])
    decoder.step()
    for copying in ("_lay_out", "move"):
        monkeypatch.delattr(SlotLayer, copying)
    decoder.admit([late])
    for _ in range(20):
        decoder.step()
    assert [len(job.rows[0].tokens) for job in (long, short, late)] == [22, 2, 21]
