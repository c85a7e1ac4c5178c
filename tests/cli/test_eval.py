"""`lorafit eval` against PEFT, and its standard errors against plain statistics."""

import json
import shutil
import statistics

import numpy as np
import pytest
import torch
from peft import PeftModel

from lorafit.api.chat import CUT, LEAST_TOKENS, held_out_answers
from lorafit.config.load import load_config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.sft import load_sft
from lorafit.runs.comparison import ModelResult, compare
from lorafit.runs.score import Figure, Scores
from lorafit.runs.trained import open_trained
from tests import grpo
from tests.cli.test_chat import generated, turns
from tests.commands import invoke, make_project, read_metrics, train_here, write_sums
from tests.engines import evaluate_on
from tests.models import save_tiny_model
from tests.reference import base_model


@pytest.fixture(scope="module")
def run(world, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    recipe = make_project(folder, tiny("qwen3"))
    return train_here(world, recipe, folder / "run", "train.steps=4", "checkpoint.every=2", "lora.type=fused")


def mean_loss(model, examples):
    total = 0.0
    for example in examples:
        tokens = torch.tensor(np.array(example.tokens), dtype=torch.int64)[None]
        labels = tokens.masked_fill(~torch.tensor(np.array(example.is_target))[None], -100)
        total += model(tokens, labels=labels).loss.item() * example.target_count
    return total / sum(example.target_count for example in examples)


def test_losses_are_those_of_transformers_and_peft(run):
    rows = run.parent / "eval.jsonl"
    before = sorted(run.rglob("*"))
    result = invoke("eval", run, "--data", rows, "--json", "--answers", "2")
    report = json.loads(result.stdout)
    config = load_config(run / "config.yaml", flags={"data.eval": str(rows)})
    examples, base = load_sft(config, Renderer.new(config)).eval, base_model(config.model.path)
    assert (report["step"], report["metric"], report["examples"]) == (4, "loss", 5)
    assert report["base"]["mean"] == pytest.approx(mean_loss(base, examples), abs=1e-4)
    tuned = PeftModel.from_pretrained(base, run / "adapter", torch_device="cpu")
    assert report["adapter"]["mean"] == pytest.approx(mean_loss(tuned, examples), abs=1e-4)
    assert report["difference"]["mean"] < -0.01
    assert sorted(run.rglob("*")) == before
    written = [json.loads(line) for line in rows.read_text().splitlines()]
    for shown, row in zip(report["answers"], (written[0], written[2]), strict=True):
        assert (shown["prompt"], shown["wanted"]) == (row["prompt"], row["completion"])
        for name, model in (("base", base_model(config.model.path)), ("adapter", tuned)):
            answer = generated(model, run / "adapter", turns(row["prompt"]), limit=LEAST_TOKENS)
            assert shown[name].removesuffix(CUT) == answer
    assert any(shown["base"] != shown["adapter"] for shown in report["answers"])


def test_a_document_is_continued_from_its_start(run, tmp_path):
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "0123456789"}))
    config = load_config(run / "config.yaml", flags={"data.eval": str(tmp_path / "text.jsonl")})
    [shown] = held_out_answers(load_sft(config, Renderer.new(config)).eval, open_trained(run), 3)
    assert (shown.prompt, shown.wanted) == ("01234", "56789")
    before = generated(base_model(config.model.path), run / "adapter", "01234", limit=LEAST_TOKENS)
    assert shown.base.removesuffix(CUT) == before


def test_an_earlier_checkpoint_is_scored_without_the_training_rows(world, run, tmp_path):
    write_sums(tmp_path / "rows.jsonl", 6, seed=5)
    train = run.parent / "train.jsonl"
    moved = train.rename(tmp_path / "moved.jsonl")
    try:
        early, late = (
            evaluate_on(world, source, data=str(tmp_path / "rows.jsonl")).model_dump()
            for source in (run / "checkpoints" / "step-000002", run)
        )
    finally:
        moved.rename(train)
    assert early["base"] == late["base"]
    assert early["adapter"]["mean"] > late["adapter"]["mean"]


def test_rewards_are_those_that_the_run_logged(world, tiny, tmp_path):
    recipe = grpo.make_project(tmp_path, tiny("qwen3"))
    held_out = f"data.eval={tmp_path / 'eval.jsonl'}"
    trained = train_here(world, recipe, tmp_path / "run", held_out, "train.steps=3")
    untrained = train_here(world, recipe, tmp_path / "still", held_out, "train.steps=1", "optimizer.lr=1e-12")
    report = evaluate_on(world, trained).model_dump()
    logged = [read_metrics(each)[-1]["eval_reward"] for each in (untrained, trained)]
    assert [report["base"]["mean"], report["adapter"]["mean"]] == pytest.approx(logged)
    assert logged[0] != logged[1]


def test_a_run_without_held_out_rows_asks_for_some(run):
    result = invoke("eval", run)
    assert result.exit_code == 2
    assert "--data" in result.output


def test_another_base_model_is_refused(run, tmp_path):
    other = shutil.copytree(run.parent / "model", tmp_path / "other")
    save_tiny_model(other, "qwen3", rms_norm_eps=0.1, attention_bias=True)
    result = invoke("eval", run, f"model.path={other}", "--data", run.parent / "eval.jsonl")
    assert result.exit_code == 2
    assert "is not the model that" in result.output


def test_with_equal_weights_the_error_is_the_plain_standard_error():
    base, adapter = [0, 1, 0, 0, 1, 0], [1, 1, 0, 1, 1, 0]
    scores = {"base": Scores({"reward": [*base, None]}), "run": Scores({"reward": [*adapter, 1]})}
    result = compare([ModelResult(name="base"), ModelResult(name="run", base="base")], [scores]).comparison(
        "run", "base"
    )
    assert result.adapter.standard_error == pytest.approx(statistics.stdev(adapter) / 6**0.5)
    assert result.difference.standard_error == pytest.approx(statistics.stdev([1, 0, 0, 1, 0, 0]) / 6**0.5)
    assert Figure.of([3.0]).standard_error is None


def test_the_error_of_a_token_mean_is_its_spread_over_samples_of_examples():
    random = np.random.default_rng(0)

    def sample():
        tokens = random.integers(3, 300, 200)
        losses = tokens * random.normal(1 + tokens / 300, 0.5)
        return Figure.of(Scores({"loss": losses.tolist()}, {"loss": tokens.tolist()}).by_row("loss"))

    figures = [sample() for _ in range(500)]
    spread = statistics.stdev(figure.mean for figure in figures)
    assert statistics.fmean(figure.standard_error for figure in figures) == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("kind", ["right or wrong", "graded", "weighted by tokens"])
def test_the_errors_are_those_of_a_bootstrap(kind):
    random, count = np.random.default_rng(0), 400
    ease, tokens = random.random(count), random.integers(3, 300, count)
    weights = tokens if kind == "weighted by tokens" else np.ones(count)
    old, new = (ease + shift + random.normal(0, 0.2, count) for shift in (0, 0.1))
    old, new = (old > 0.5, new > 0.5) if kind == "right or wrong" else (old * weights, new * weights)
    stated = {"reward": tokens.tolist()} if kind == "weighted by tokens" else {}
    scores = {
        name: Scores({"reward": each.astype(float).tolist()}, stated) for name, each in {"a": old, "b": new}.items()
    }
    ours = compare([ModelResult(name="a"), ModelResult(name="b", base="a")], [scores]).comparison("b", "a")
    draws = random.integers(count, size=(4000, count))
    before, after = (each[draws].sum(1) / weights[draws].sum(1) for each in (old, new))
    errors = [figure.standard_error for figure in (ours.base, ours.adapter, ours.difference)]
    assert errors == pytest.approx([before.std(), after.std(), (after - before).std()], rel=0.04)


def test_luck_passes_for_a_difference_in_at_most_one_comparison_of_twenty():
    random = np.random.default_rng(0)
    for rows, accuracy in [(12, 0.5), (28, 0.85), (200, 0.7)]:
        changes = (random.random((2, 2000, rows)) < accuracy).astype(float)
        assert np.mean([Figure.of_changes(each.tolist()).is_beyond_noise for each in changes[0] - changes[1]]) <= 0.05
    assert Figure.of_changes([-1.0] * 4 + [0.0] * 24).p_value == pytest.approx(2 / 2**4)
    assert Figure.of_changes([-1.0] * 7 + [1.0] + [0.0] * 20).p_value == pytest.approx(2 * 9 / 2**8)
    assert Figure.of_changes([-1.0] * 6 + [0.0] * 22).is_beyond_noise
