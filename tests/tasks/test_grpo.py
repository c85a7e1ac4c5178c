"""The GRPO loop on a tiny model, with the transformers sampler."""

import json
import logging
import re
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafit import rl
from lorafit.backends.trainer import Trainer
from lorafit.engine.rank import Rank
from lorafit.errors import InputError, RunError
from lorafit.runs.ownership import Ownership
from lorafit.sampling import build
from lorafit.sampling.decoder import Job
from lorafit.sampling.transformers_model import LoadedAdapter
from lorafit.sampling.transformers_sampler import TransformersSampler
from lorafit.tasks import grpo
from tests.commands import adapter_of, checkpoints_of, read_metrics, train_here
from tests.engines import open_engine, planned, train, train_on
from tests.grpo import KL_LIMIT, make_project, read_rollouts
from tests.tokenizer import tiny_tokenizer

BUSY = ["grpo.loss=dapo", "grpo.steps_per_rollout=3", "grpo.kl_coef=0.1", "data.eval=EVAL", "train.eval_every=2"]
LAYOUTS = {
    "dp": [],
    "tp": ["parallel.tensor=2", "rollout.merge_lora=false"],
    "pp": ["parallel.pipeline=2", "recompute.granularity=full"],
    "cp": ["parallel.context=2"],
    "fsdp2": ["backend=fsdp2"],
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))


@pytest.fixture(scope="module")
def busy(recipe):
    return [word.replace("EVAL", str(recipe.parent / "eval.jsonl")) for word in BUSY]


@pytest.fixture(scope="module")
def unbroken(world, recipe, busy):
    return train_here(world, recipe, recipe.parent / "unbroken", *busy)


def figures(run):
    names = ("step", "loss", "grad_norm", "reward", "kl", "entropy", "clip_fraction", "tokens", "eval_reward")
    return [line.get(name, 0) for line in read_metrics(run) for name in names]


def with_reward(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def score(prompt, completion, answer):\n    return {body}\n")
    return f"grpo.reward={tmp_path}/mine.py:score"


def test_the_reward_rises(world, recipe, tmp_path):
    lines = read_metrics(train_here(world, recipe, tmp_path, "train.steps=15", "grpo.group_size=8"))
    assert fmean(line["reward"] for line in lines[-3:]) > 2 * lines[0]["reward"]
    assert max(line["rollout_kl"] for line in lines) < KL_LIMIT


def test_each_step_is_logged_with_its_samples(unbroken):
    lines, rows = read_metrics(unbroken), read_rollouts(unbroken)
    names = {"reward", "rollout_kl", "entropy", "clip_fraction", "completion_length", "truncated_fraction"}
    names |= {"no_signal_fraction", "reward_failures", "kl", "sync_s", "sample_s", "reward_s", "train_s"}
    assert all(names <= line.keys() for line in lines)
    assert [line["step"] for line in lines if "eval_reward" in line] == [2, 4]
    assert [row["step"] for row in rows] == [step for step in (1, 2, 3, 4) for _ in range(12)]
    assert all(row["reward"] == sum(map(str.isupper, row["completion"])) / 8 for row in rows)


def test_later_steps_of_a_rollout_are_clipped_against_the_policy_that_sampled(unbroken):
    lines = read_metrics(unbroken)
    assert [line["clip_fraction"] > 0 for line in lines] == [False, True, True, False]
    assert [line["sync_s"] > 0 for line in lines] == [True, False, False, True]
    assert max(line["rollout_kl"] for line in lines) < KL_LIMIT


def test_one_step_a_rollout_takes_no_extra_forward_pass(world, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(rl, "check_sync", lambda *_: None)
    monkeypatch.setattr("lorafit.Adapter.is_finite", lambda _: True)  # which only a save asks
    monkeypatch.delattr(Trainer, "scores")
    assert len(read_metrics(train_here(world, recipe, tmp_path))) == 4


def test_the_trial_sync_leaves_no_trace(world, recipe, busy, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(rl, "check_sync", lambda *_: None)
    assert figures(train_here(world, recipe, tmp_path, *busy)) == figures(unbroken)


@pytest.mark.parametrize("stop_after", [1, 3], ids=["inside_a_rollout", "between_rollouts"])
def test_a_resumed_run_is_the_unbroken_one(world, recipe, busy, unbroken, tmp_path, stop_after):
    steps = count(1)
    train_here(world, recipe, tmp_path, *busy, told_to_stop=lambda: next(steps) == stop_after)
    later = tmp_path / "rollouts/step-000009.jsonl"  # as a killed run leaves
    Ownership(tmp_path).claim(later)
    later.write_text("{}\n")
    train_here(world, recipe, tmp_path, *busy, resume=True)
    assert figures(tmp_path) == figures(unbroken)
    assert [row["completion"] for row in read_rollouts(tmp_path)] == [r["completion"] for r in read_rollouts(unbroken)]
    torch.testing.assert_close(adapter_of(tmp_path), adapter_of(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_takes_the_same_steps(two_ranks, recipe, busy, unbroken, layout, tmp_path):
    run = train_on(two_ranks, recipe, tmp_path, *busy, *LAYOUTS[layout])
    assert figures(run) == pytest.approx(figures(unbroken), rel=1e-4, abs=1e-5)


def test_fewer_prompts_than_ranks(two_ranks, world, recipe, tmp_path):
    alone = figures(train_here(world, recipe, tmp_path / "one", "train.batch_size=1"))
    shared = figures(train_on(two_ranks, recipe, tmp_path / "two", "train.batch_size=1"))
    assert shared == pytest.approx(alone, rel=1e-4, abs=1e-5)


def test_a_run_on_a_used_engine_is_the_run_alone(world, recipe, busy, unbroken, tmp_path):
    config, plan = planned(recipe, tmp_path / "run", *busy)
    failing = planned(recipe, tmp_path / "failed", with_reward(tmp_path, "misspelt"), "lora.target_modules=[v_proj]")
    with open_engine(world, plan) as engine:
        with pytest.raises(RunError, match="misspelt"):
            train(engine, failing.config)
        assert figures(train(engine, config)) == figures(unbroken)
        assert not engine._session.ranks.rank.adapters


def test_the_reference_is_the_adapter_that_the_run_started_from(world, recipe, unbroken, tmp_path):
    settings = [f"lora.from_adapter={unbroken}/adapter", "grpo.kl_coef=0.1", "train.steps=2"]
    whole = read_metrics(train_here(world, recipe, tmp_path / "whole", *settings))
    assert whole[0]["kl"] < 1e-9 < 1e-3 < whole[1]["kl"]
    train_here(world, recipe, tmp_path / "broken", *settings, told_to_stop=lambda: True)
    assert (
        read_metrics(train_here(world, recipe, tmp_path / "broken", *settings, resume=True))[1]["kl"] == whole[1]["kl"]
    )


def test_the_trainer_gets_the_sampled_ids_and_not_their_text(world, recipe, tmp_path, monkeypatch):
    trained, forward_backward = [], Trainer.forward_backward

    def watched(self, adapter, batch, *args, **options):
        trained.extend(example.tokens[example.is_target].tolist() for example in batch)
        return forward_backward(self, adapter, batch, *args, **options)

    monkeypatch.setattr(Trainer, "forward_backward", watched)
    settings = ["train.steps=1", "grpo.group_size=16", "rollout.temperature=2"]
    rows = [row for row in read_rollouts(train_here(world, recipe, tmp_path, *settings)) if row["advantage"]]
    tokenizer = tiny_tokenizer()
    assert [row["completion"] for row in rows] == tokenizer.batch_decode(trained, skip_special_tokens=True)
    assert [row["tokens"] for row in rows] == list(map(len, trained))
    encoded = [tokenizer.encode(row["completion"], add_special_tokens=False) for row in rows]
    assert any(again != ids for again, ids, row in zip(encoded, trained, rows, strict=True) if row["truncated"])
    assert read_metrics(tmp_path)[0]["rollout_kl"] < KL_LIMIT


def test_dynamic_sampling_trains_on_groups_with_signal_and_reports_all(world, recipe, tmp_path):
    reward = with_reward(tmp_path, "sum(map(ord, completion)) if int(answer) % 2 else -1")
    run = train_here(world, recipe, tmp_path / "run", reward, "grpo.resample_rounds=9")
    assert all(row["reward"] >= 0 for row in read_rollouts(run))
    assert len(read_rollouts(run)) == 4 * 12
    assert max(line["no_signal_fraction"] for line in read_metrics(run)) > 0


@pytest.mark.parametrize("loss", ["grpo", "dapo", "dr_grpo"])
def test_samples_of_zero_advantage_get_no_pass_and_change_no_result(world, recipe, tmp_path, monkeypatch, loss):
    passes, packs = [], Trainer._packs

    def counted(self, batch, offsets):
        passes.append(len(batch))
        return packs(self, batch, offsets)

    monkeypatch.setattr(rl, "check_sync", lambda *_: None)
    monkeypatch.setattr(Trainer, "_packs", counted)
    reward = with_reward(tmp_path, "sum(map(ord, completion)) % 7 if int(answer) % 2 else 0")
    settings = [reward, f"grpo.loss={loss}", "grpo.resample_rounds=0", "grpo.steps_per_rollout=2", "train.steps=2"]
    skipping = train_here(world, recipe, tmp_path / "skipping", *settings)
    first, second = (sum(row["advantage"] != 0 for row in read_rollouts(skipping) if row["step"] == n) for n in (1, 2))
    assert passes == [second, first, second, 1]  # the second step's old log-probs come first, and a save's probe last
    assert first + second < 24
    monkeypatch.setattr(grpo, "needs_pass", lambda *_: [True] * 12)
    whole = train_here(world, recipe, tmp_path / "whole", *settings)
    for name in ("loss", "grad_norm", "tokens"):
        ours, theirs = ([line[name] for line in read_metrics(run)] for run in (skipping, whole))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    ours, theirs = (sum(line["computed_tokens"] for line in read_metrics(run)) for run in (skipping, whole))
    assert ours < theirs


def test_a_step_with_no_signal_checks_the_sampler_on_one_group(world, recipe, tmp_path, monkeypatch, caplog):
    def too_cold(self, engine, version, requests):
        return submit(self, engine, version, [replace(request, temperature=0.1) for request in requests])

    submit = TransformersSampler.submit
    monkeypatch.setattr(rl, "check_sync", lambda *_: None)
    monkeypatch.setattr(TransformersSampler, "submit", too_cold)
    settings = [with_reward(tmp_path, "1"), "train.steps=1", "train.share_prefixes=false"]
    [line] = read_metrics(train_here(world, recipe, tmp_path / "run", *settings))
    assert line["computed_tokens"] < line["tokens"] / 2
    assert line["grad_norm"] == 0
    assert "the sampler's policy is far from the trainer's" in caplog.text


def test_equal_rewards_give_no_gradient_and_a_warning(world, recipe, tmp_path, caplog):
    settings = [with_reward(tmp_path, "0.1"), "train.steps=5", "grpo.resample_rounds=1"]
    lines = read_metrics(train_here(world, recipe, tmp_path / "run", *settings))
    assert {(line["loss"], line["grad_norm"], line["no_signal_fraction"]) for line in lines} == {(0, 0, 1)}
    assert "5 steps have given no gradient" in caplog.text


def test_a_reward_that_raises_on_wrong_answers_does_not_look_like_success(world, recipe, tmp_path, caplog):
    settings = [with_reward(tmp_path, "1 / (sum(map(ord, completion)) % 2)"), f"data.eval={recipe.parent}/eval.jsonl"]
    greedy = train_here(world, recipe, tmp_path / "greedy", *settings, "train.steps=1")
    assert [(line["eval_reward"], line["eval_reward_failures"]) for line in read_metrics(greedy)] == [(0, 5)]
    run = train_here(world, recipe, tmp_path / "run", *settings, "train.steps=1", "eval.temperature=0.7")
    [line], failed = read_metrics(run), [row for row in read_rollouts(run) if row["failure"]]
    assert {row["reward"] for row in failed} == {0} and min(row["advantage"] for row in failed) < 0
    assert (line["reward_failures"], line["left_out"]) == (len(failed), 0)
    assert line["reward"] == pytest.approx(1 - len(failed) / 12) and line["grad_norm"] > 0
    assert 0 < line["eval_reward"] == pytest.approx(1 - line["eval_reward_failures"] / 5) and line["eval_reward"] < 1
    assert "held-out completions failed, and score 0" in caplog.text


def test_a_failure_scores_the_rounds_worst_where_that_is_below_zero(world, recipe, tmp_path):
    reward = with_reward(tmp_path, "-int(answer) / (sum(map(ord, completion)) % 2)")
    rows = read_rollouts(train_here(world, recipe, tmp_path / "run", reward, "train.steps=1"))
    worst = min(row["reward"] for row in rows if not row["failure"])
    assert worst < 0 and {row["reward"] for row in rows if row["failure"]} == {worst}


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ("5 if sum(map(ord, completion)) % 2 else None", []),
        ("5 / (sum(map(ord, completion)) % 2)", ["grpo.leave_out_failures=true"]),
    ],
)
def test_samples_that_are_left_out_are_counted_and_are_not_zeros(world, recipe, tmp_path, caplog, body, settings):
    run = train_here(world, recipe, tmp_path / "run", with_reward(tmp_path, body), "train.steps=1", *settings)
    [line], failed = read_metrics(run), [row for row in read_rollouts(run) if row["reward"] is None]
    assert line["reward_failures"] == line["left_out"] == len(failed) > 0
    assert (line["reward"], line["grad_norm"]) == (5, 0)
    assert "failed, and are left out" in caplog.text


def test_a_reward_that_always_fails_stops_the_run(world, recipe, tmp_path):
    with pytest.raises(RunError, match=r"failed for all 12 completions: score raised NameError.*mine.py, line 2"):
        train_here(world, recipe, tmp_path / "run", with_reward(tmp_path, "misspelt"))


def test_a_round_that_fails_whole_saves_the_run_and_a_resume_takes_the_same_prompts(world, recipe, tmp_path):
    """The reward scores the first rollout's 12 completions, and then fails for as long as the file `down` exists."""
    (tmp_path / "down").touch()
    source = "import os\ncalls = []\ndef score(completion):\n    calls.append(1)\n"
    source += f"    assert len(calls) <= 12 or not os.path.exists('{tmp_path}/down')\n    return len(set(completion))\n"
    (tmp_path / "mine.py").write_text(source)
    settings = [f"grpo.reward={tmp_path}/mine.py:score", "train.steps=2"]
    with pytest.raises(RunError, match="failed for all 12 completions"):
        train_here(world, recipe, tmp_path / "run", *settings)
    assert checkpoints_of(tmp_path / "run") == ["step-000001"]
    (tmp_path / "down").unlink()
    resumed = train_here(world, recipe, tmp_path / "run", *settings, resume=True)
    assert figures(resumed) == figures(train_here(world, recipe, tmp_path / "whole", *settings))


def test_a_reward_is_checked_before_the_model_loads(world, recipe, tmp_path, monkeypatch):
    monkeypatch.delattr(Rank, "prepare")
    with pytest.raises(InputError, match="regex needs `pattern`"):
        train_here(world, recipe, tmp_path, "grpo.reward=regex")


def test_long_prompts_are_dropped_and_the_sampler_is_named(world, recipe, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = [{"question": "1+1", "answer": "SECRET"}, {"question": "x" * 90, "answer": "2"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = train_here(world, recipe, tmp_path / "run", f"data.train={tmp_path}/rows.jsonl", "train.steps=1")
    assert {row["prompt"] for row in read_rollouts(run)} == {"1+1"}
    assert "1 of 2 rows: dropped" in caplog.text
    assert "Sampling with transformers" in caplog.text


def faulty_sync(fault):
    sync, calls = TransformersSampler.sync, count(1)

    def faulty(self, spec, weights, version):
        number = next(calls)
        if (fault == "skipped" and number > 1) or (fault == "never_undone" and number > 2):
            self._adapters[version] = LoadedAdapter()
        elif fault == "wrong_scale":
            held = self.model.get_parameter  # half way from the weights that it has
            sync(self, spec, [[(n, (t + held(n).to(t)) / 2) for part in weights for n, t in part]], version)
        elif fault == "some_modules_ignored":
            sync(self, spec, [[(n, t) for part in weights for n, t in part if "mlp" not in n]], version)
        else:
            sync(self, spec, weights, version)

    return faulty


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("skipped", "A trial update moved"),
        ("wrong_scale", "A trial update moved"),
        ("some_modules_ignored", "A trial update moved"),
        ("never_undone", "Undoing a trial update"),
    ],
)
def test_a_broken_sync_stops_the_run(world, recipe, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(TransformersSampler, "sync", faulty_sync(fault))
    with pytest.raises(RunError, match=message):
        train_here(world, recipe, tmp_path)
    assert not read_metrics(tmp_path)


def test_samples_of_another_version_stop_the_run(world, recipe, tmp_path, monkeypatch):
    completions = Job.completions

    def stuck(job):
        """The fifth sync is that of step 2."""
        return [replace(each, version=re.sub("-5$", "-4", each.version)) for each in completions(job)]

    monkeypatch.setattr(Job, "completions", stuck)
    with pytest.raises(RunError, match="answered with weights of version"):
        train_here(world, recipe, tmp_path)
    assert len(read_metrics(tmp_path)) == 1


def test_a_quantised_trainer_passes_the_trial_only_if_it_syncs(world, recipe, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    assert len(read_metrics(train_here(world, recipe, tmp_path / "sound", "model.quantize=nf4", "train.steps=1"))) == 1
    monkeypatch.setattr(TransformersSampler, "sync", faulty_sync("skipped"))
    with pytest.raises(RunError, match="A trial update moved"):
        train_here(world, recipe, tmp_path / "skipped", "model.quantize=nf4")


def test_experts_are_refused_for_a_vllm_on_a_cpu(world, tiny, tmp_path):
    recipe, on_cpu = make_project(tmp_path, tiny("qwen3_moe")), replace(world, device=torch.device("cpu"))
    with pytest.raises(InputError, match="vLLM cannot update a mixture of experts"):
        train_here(on_cpu, recipe, tmp_path / "run", "rollout.engine=vllm", "rollout.executable=cat")


def test_the_trial_finds_one_stale_engine_among_eight(world, recipe, tmp_path, monkeypatch):
    open_sampler = build.open_sampler

    @contextmanager
    def eight_engines(*args):
        with open_sampler(*args) as sound, open_sampler(*args) as stale:

            def sync(spec, adapter, version):
                sound.sync(spec, adapter, version)
                stale._adapters[version] = LoadedAdapter()

            def submit(engine, version, requests):
                return (stale if engine == 7 else sound).submit(0, version, requests)

            stale.model.to(world.device)
            yield Mock(engines=8, needs=sound.needs, base_needs=None, sync=sync, submit=submit)

    monkeypatch.setattr(build, "open_sampler", eight_engines)
    with pytest.raises(RunError, match="A trial update moved"):
        train_here(world, recipe, tmp_path)


def test_an_update_that_bf16_rounds_away_shows_and_the_warning_has_the_remedy(
    world, tiny, tmp_path, caplog, monkeypatch
):
    """Each down_proj gets large weights that cancel, so that their bf16 spacing is wider than any step."""
    monkeypatch.setattr(rl, "check_sync", lambda *_: None)  # it would already refuse so coarse a model
    recipe = make_project(tmp_path, tiny("llama3"))
    weights = load_file(tmp_path / "model/model.safetensors")
    for layer in range(3):
        gate, up, down = (weights[f"model.layers.{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        gate[48:], up[48:], down[:, :48], down[:, 48:] = gate[:48], up[:48], 48.0, -48.0
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    settings = ["model.dtype=bfloat16", "lora.target_modules=[down_proj]"]

    def worst_kl(name, *more):
        return max(
            line["rollout_kl"] for line in read_metrics(train_here(world, recipe, tmp_path / name, *settings, *more))
        )

    unmerged = worst_kl("unmerged", "rollout.merge_lora=false")
    assert "rollout_kl" not in caplog.text
    assert worst_kl("merged") > 10 * unmerged
    assert "try rollout.merge_lora=false" in caplog.text


def test_a_reward_is_told_when_the_prompt_has_opened_the_reasoning(world, recipe, tmp_path):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>{% endif %}"
    (tmp_path / "think.jinja").write_text(template)
    (tmp_path / "mine.py").write_text("def score(starts_in_reasoning=False):\n    return starts_in_reasoning\n")
    settings = [f"grpo.reward={tmp_path}/mine.py:score", "train.steps=1"]
    opened = train_here(world, recipe, tmp_path / "opened", *settings, f"model.chat_template={tmp_path}/think.jinja")
    plain = train_here(world, recipe, tmp_path / "plain", *settings)
    assert [read_metrics(run)[0]["reward"] for run in (opened, plain)] == [1, 0]
