import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from lorafit.adapters.peft import write_adapter
from lorafit.config.load import load_config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum
from lorafit.data.preferences import load_pairs
from lorafit.engine.adapter import Policy
from lorafit.errors import InputError
from tests.commands import adapter_of, curve, invoke, make_project, read_metrics
from tests.engines import evaluate_on, open_engine, plan_for, train_on
from tests.reference import TOLERANCE, base_model, random_adapter
from tests.tasks.test_sft import stop_after

RECIPE = """\
task: dpo
model: {path: model, dtype: float32}
data: {train: train.jsonl, eval: eval.jsonl, max_length: 64}
lora: {rank: 4, alpha: 8}
optimizer: {lr: 1e-3, eps: 1e-5, schedule: constant, warmup_steps: 0}
train: {batch_size: 6, epochs: 3, compile: false}
"""
PAIRS = 6  # one batch, so that the order of the rows is nothing to either trainer
CONTINUED = "lora.from_adapter={}/start"
FIGURES = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "chosen_logprob": "logps/chosen",
    "rejected_logprob": "logps/rejected",
    "loss": "loss",
}
# Our settings, and TRL's.
LOSSES = {
    "sigmoid": ([], {}),
    "ipo": (["dpo.loss=ipo", "dpo.beta=0.5"], {"loss_type": ["ipo"], "beta": 0.5}),
    "sigmoid_norm": (["dpo.loss=sigmoid_norm", "dpo.beta=2"], {"loss_type": ["sigmoid_norm"], "beta": 2}),
    "robust and sft": (
        ["dpo.label_smoothing=0.2", "dpo.sft_weight=0.3"],
        {"loss_type": ["robust", "sft"], "label_smoothing": 0.2, "loss_weights": [1, 0.3]},
    ),
}
MIXED = LOSSES["robust and sft"][0]


def write_pairs(path, count, seed):
    """Sides of uneven lengths, which may start alike."""
    rng = random.Random(seed)
    sums = [(rng.randrange(10 ** rng.randint(1, 6)), rng.randrange(100)) for _ in range(count)]
    rows = [{"prompt": f"{a}+{b}", "chosen": str(a + b), "rejected": str(a) + "?" * (b % 5 + 1)} for a, b in sums]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    recipe = make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))
    recipe.write_text(RECIPE)
    write_pairs(recipe.with_name("train.jsonl"), PAIRS, seed=0)
    write_pairs(recipe.with_name("eval.jsonl"), 5, seed=1)
    spec = plan_for(recipe, recipe.with_name("none")).spec
    write_adapter(recipe.with_name("start"), spec, random_adapter(spec).items(), base_model="tiny")
    return recipe


@pytest.fixture(scope="module")
def continued(world, recipe):
    return train_on(world, recipe, recipe.with_name("continued"), CONTINUED.format(recipe.parent), *MIXED)


def figures_of(run):
    lines = read_metrics(run)
    steps = [line[name] for line in lines for name in (*FIGURES, "grad_norm")]
    return steps + [lines[-1][f"eval_{name}"] for name in FIGURES]


def as_trl_rows(pairs):
    def reply(side):
        return side.tokens[side.is_target].tolist()

    return Dataset.from_list(
        [
            {
                "prompt_ids": pair.chosen.tokens[: pair.chosen.is_target.argmax()].tolist(),
                "chosen_ids": reply(pair.chosen),
                "rejected_ids": reply(pair.rejected),
            }
            for pair in pairs
        ]
    )


class GivenTokens(DPOTrainer):
    def _prepare_dataset(self, dataset, *_, **__):
        return dataset


def trl_figures(recipe, scratch, **settings):
    folder = recipe.with_name("model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    data = load_pairs(load_config(recipe), Renderer.new(load_config(recipe)))
    arguments = DPOConfig(
        scratch,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=PAIRS,
        num_train_epochs=3,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        adam_epsilon=1e-5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    model = PeftModel.from_pretrained(base_model(folder), recipe.with_name("start"), is_trainable=True)
    rows = {"train_dataset": as_trl_rows(data.train), "eval_dataset": as_trl_rows(data.eval)}
    trainer = GivenTokens(model, args=arguments, processing_class=tokenizer, **rows)
    trainer.train()
    steps = [line[name] for line in trainer.state.log_history[:3] for name in (*FIGURES.values(), "grad_norm")]
    trainer.evaluate()
    return steps + [trainer.state.log_history[-1][f"eval_{name}"] for name in FIGURES.values()]


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_gradient_norms_and_metrics_are_those_of_trl(world, recipe, tmp_path, loss):
    ours, theirs = LOSSES[loss]
    run = train_on(world, recipe, tmp_path / "run", CONTINUED.format(recipe.parent), *ours)
    assert read_metrics(run)[-1]["margin"] > 0.1  # so the later steps are far from the trivial first
    assert figures_of(run) == pytest.approx(trl_figures(recipe, tmp_path / "trl", **theirs), abs=TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    ["train.micro_batch_tokens=16", "train.share_prefixes=false", "data.packing=false", "backend=fsdp2"],
)
def test_packing_and_the_backend_do_not_change_the_result(world, recipe, continued, tmp_path, settings):
    run = train_on(world, recipe, tmp_path, CONTINUED.format(recipe.parent), *MIXED, settings)
    assert figures_of(run) == pytest.approx(figures_of(continued), abs=TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        "train.micro_batch_tokens=64",
        "parallel.tensor=2",
        "parallel.pipeline=2 train.micro_batch_tokens=64",
        "parallel.context=2",
        "backend=fsdp2 train.micro_batch_tokens=64",
        "backend=fsdp2 parallel.tensor=2",
    ],
)
def test_the_layout_does_not_change_the_result(two_ranks, recipe, continued, tmp_path, settings):
    run = train_on(two_ranks, recipe, tmp_path, CONTINUED.format(recipe.parent), *MIXED, *settings.split())
    assert figures_of(run) == pytest.approx(figures_of(continued), abs=TOLERANCE)


def test_experts_may_be_split_and_a_rank_left_without_a_pair(world, two_ranks, recipe, tiny, tmp_path):
    model = make_project(tmp_path, tiny("qwen3_moe")).with_name("model")
    settings = [f"model.path={model}", "train.batch_size=5", "train.epochs=1"]
    alone = train_on(world, recipe, tmp_path / "alone", *settings)
    split = train_on(two_ranks, recipe, tmp_path / "split", *settings, "parallel.expert=2")
    assert figures_of(split) == pytest.approx(figures_of(alone), abs=TOLERANCE)


def test_a_model_that_cannot_run_on_packs_trains_in_two_passes(world, recipe, continued, tmp_path, monkeypatch):
    monkeypatch.setattr("lorafit.backends.fsdp2.trainer.why_not_packed", lambda model: "it has a recurrent layer")
    run = train_on(world, recipe, tmp_path, CONTINUED.format(recipe.parent), *MIXED, "backend=fsdp2")
    assert figures_of(run) == pytest.approx(figures_of(continued), abs=TOLERANCE)


def test_the_reference_scores_each_pair_once_and_a_prompt_is_computed_once(world, recipe, tmp_path, monkeypatch):
    scored, logprobs = [], Policy.logprobs

    def counted(policy, data):
        if type(policy) is Policy:
            scored.extend(datum.tokens.tobytes() for datum in data)
        return logprobs(policy, data)

    monkeypatch.setattr(Policy, "logprobs", counted)
    write_pairs(tmp_path / "few.jsonl", 2, seed=2)
    repeating = (
        f"data.train=[{{path: {recipe.parent}/train.jsonl, weight: 1}}, {{path: {tmp_path}/few.jsonl, weight: 1}}]"
    )
    run = train_on(world, recipe, tmp_path / "run", repeating, "train.batch_size=5", "train.eval_every=2")
    assert len(scored) == len(set(scored)) == 2 * (PAIRS + 2 + 5)
    first = read_metrics(run)[0]
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert first["computed_tokens"] < 0.6 * first["tokens"]


def test_a_run_resumed_in_a_later_epoch_equals_the_unbroken_one(world, recipe, tmp_path):
    settings = [CONTINUED.format(recipe.parent), "train.batch_size=4", "lora.dropout=0.2"]
    unbroken = train_on(world, recipe, tmp_path / "unbroken", *settings)
    train_on(world, recipe, tmp_path / "run", *settings, **stop_after(2))
    resumed = train_on(world, recipe, tmp_path / "run", *settings, resume=True)
    assert len(read_metrics(resumed)) == 5 and curve(resumed) == curve(unbroken)
    np.testing.assert_equal(adapter_of(resumed), adapter_of(unbroken))


def test_eval_compares_with_the_policy_that_the_run_started_from(world, continued):
    comparison, last = evaluate_on(world, continued), read_metrics(continued)[-1]
    rows = {row.metric: row for row in (comparison, *comparison.more)}
    assert {name: rows[name].adapter.mean for name in FIGURES} == pytest.approx(
        {name: last[f"eval_{name}"] for name in FIGURES}, abs=1e-5
    )
    assert (comparison.metric, comparison.examples, rows["margin"].base.mean) == ("loss", 5, 0)


def test_a_reference_that_was_replaced_is_refused(world, recipe, tmp_path):
    start, run = shutil.copytree(recipe.with_name("start"), tmp_path / "start"), tmp_path / "run"
    train_on(world, recipe, run, CONTINUED.format(tmp_path), "train.epochs=1")
    shutil.copytree(run / "adapter", start, dirs_exist_ok=True)
    with pytest.raises(InputError, match="the run's reference"):
        train_on(world, recipe, run, CONTINUED.format(tmp_path), resume=True)
    shutil.rmtree(start)
    result = invoke("eval", run)
    assert result.exit_code == 2 and "the run's reference" in result.output


def test_the_report_leads_with_accuracy(continued, tmp_path):
    assert invoke("report", continued, "--output", tmp_path / "page.html").exit_code == 0
    assert "Last eval_accuracy" in (tmp_path / "page.html").read_text()


def test_a_dry_run_counts_pairs_and_plans_for_both_sides(recipe, tmp_path):
    output = invoke("dpo", recipe, "--dry-run", "--gpu", "H100", "train.batch_size=4", "--output", tmp_path).output
    assert "5 steps, about" in output and "beta: 0.1" in output and "grpo:" not in output
    assert plan_for(recipe, tmp_path, "train.micro_batch_tokens=16").largest_pack == 128
    assert plan_for(recipe, tmp_path, "data.packing=false").largest_pack == 64


def test_inspect_data_shows_both_sides(recipe):
    output = invoke("inspect-data", recipe, "--examples", 1).output
    row = json.loads(recipe.with_name("train.jsonl").read_text().splitlines()[0])
    assert output.index(f"[[{row['chosen']}</s>]]") < output.index("Pair 1, rejected") < output.index("?</s>]]")
    assert "data.train: 6 pairs" in output and "Shared prefixes save" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dpo.loss=ipo dpo.label_smoothing=0.1", "dpo.label_smoothing: has no effect"),
        ("dpo.label_smoothing=0.5", "dpo.label_smoothing:"),
        ("dpo.beta=0", "dpo.beta:"),
        ("grpo.group_size=4", "grpo: has no effect on DPO"),
        ("task=sft dpo.beta=0.2", "dpo: has no effect on SFT"),
        ("task=sft data.columns.chosen=good", "data.columns.chosen: has no effect on SFT"),
        ("data.columns.completion=good", "data.columns.completion: has no effect on DPO"),
        ("data.split_turns=true", "data.split_turns: has no effect on DPO"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(recipe, words, message):
    with pytest.raises(InputError, match=message):
        load_config(recipe, words.split())


def test_a_dpo_section_implies_the_task():
    assert load_config(None, ["dpo.beta=0.2", "model.path=a/b", "data.train=a/b"]).task == "dpo"


def test_the_named_loss_refuses_what_is_not_pairs_and_the_engine_goes_on(world, recipe, tmp_path):
    def side(group, weights=(0, 1, 1)):
        return Datum([5, 6, 7], weights, {"reference_sum": -9.0}, group)

    with open_engine(world, plan_for(recipe, tmp_path)) as engine, engine.adapter(rank=2) as adapter:
        for data in [side(0)], [side(0), side(1)], [side(None), side(None)], [side(0), side(0, torch.zeros(3))]:
            with pytest.raises(InputError, match=r"^data"):
                adapter.forward_backward(data, "dpo")
        with pytest.raises(InputError, match=r"^label_smoothing"):
            adapter.forward_backward([side(0), side(0)], "dpo", variant="ipo", label_smoothing=0.1)
        assert adapter.forward_backward([side(0), side(0)], "dpo").loss == pytest.approx(math.log(2))
