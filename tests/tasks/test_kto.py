import json
import random

import pytest
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import KTOConfig, KTOTrainer

import lorafit
from lorafit.adapters.peft import write_adapter
from lorafit.api.rows import RowReader
from lorafit.config.load import load_config
from lorafit.errors import InputError
from tests.commands import curve, invoke, make_project, read_metrics
from tests.engines import evaluate_on, plan_for, train_on
from tests.reference import base_model, random_adapter
from tests.tasks.test_sft import stop_after

RECIPE = """\
task: kto
model: {path: model, dtype: float32}
data: {train: train.jsonl, eval: eval.jsonl, max_length: 64, shuffle: false}
lora: {from_adapter: start}
optimizer: {lr: 3e-3, eps: 1e-5, schedule: constant, warmup_steps: 0}
train: {batch_size: 6, epochs: 3, compile: false}
kto: {beta: 0.3}
"""
LABELS = [True, True, False, True, False, True, True, True, True, False, True, True]
FIGURES = {"loss": "loss", "grad_norm": "grad_norm", "kl": "kl", "desirable_reward": "rewards/chosen"}


def write_rows(path, labels, seed=0):
    """The replies of each label are alike, so that mismatched ones gain too and the baseline rises above zero."""
    rng = random.Random(seed)
    rows = [
        {"prompt": f"{rng.randrange(10**4)}+1", "completion": ("7" if up else "?") * rng.randint(1, 6), "label": up}
        for up in labels
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    recipe = make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))
    spec = plan_for(recipe, recipe.with_name("none")).spec
    write_adapter(recipe.with_name("start"), spec, random_adapter(spec).items(), base_model="tiny")
    recipe.write_text(RECIPE)
    write_rows(recipe.with_name("train.jsonl"), LABELS)
    write_rows(recipe.with_name("eval.jsonl"), LABELS[:6], seed=1)
    return recipe


@pytest.fixture(scope="module")
def unbroken(world, recipe):
    return train_on(world, recipe, recipe.with_name("unbroken"))


class GivenTokens(KTOTrainer):
    def _prepare_dataset(self, dataset, *_, **__):
        return dataset


def test_losses_gradient_norms_and_baselines_are_those_of_trl(recipe, unbroken, tmp_path):
    folder, splits = recipe.with_name("model"), RowReader().read(load_config(recipe)).splits

    def as_trl_rows(rows):
        parts = [(row.datum.tokens[: row.prompt_length], row.datum.tokens[row.datum.is_target]) for row in rows]
        prompts, replies = ([part.tolist() for part in side] for side in zip(*parts, strict=True))
        mismatched = [replies[n - 1 if n % 6 else n + 5] for n in range(len(replies))]
        labels = [row.desirable for row in rows]
        return Dataset.from_dict(
            {"prompt_ids": prompts, "completion_ids": replies, "KL_completion_ids": mismatched, "label": labels}
        )

    arguments = KTOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=6,
        per_device_eval_batch_size=6,
        num_train_epochs=3,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        adam_epsilon=1e-5,
        beta=0.3,
        undesirable_weight=3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = PeftModel.from_pretrained(base_model(folder), recipe.with_name("start"), is_trainable=True)
    rows = {"train_dataset": as_trl_rows(splits.train), "eval_dataset": as_trl_rows(splits.eval)}
    trainer = GivenTokens(model, args=arguments, processing_class=AutoTokenizer.from_pretrained(folder), **rows)
    trainer.train()
    theirs = [line[name] for line in trainer.state.log_history[:6] for name in FIGURES.values()]
    lines = read_metrics(unbroken)
    assert [line[name] for line in lines for name in FIGURES] == pytest.approx(theirs, abs=1e-4)
    assert lines[-1]["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)
    assert max(line["kl"] for line in lines) > 0.1  # otherwise the baseline would go untested


def test_a_run_resumes_to_the_same_result_on_two_ranks_with_small_micro_batches(
    world, two_ranks, recipe, unbroken, tmp_path
):
    train_on(world, recipe, tmp_path, **stop_after(2))
    train_on(two_ranks, recipe, tmp_path, "train.micro_batch_tokens=16", resume=True)
    assert curve(tmp_path) == pytest.approx(curve(unbroken), abs=1e-4)


def test_eval_compares_with_the_policy_that_the_run_started_from(world, unbroken):
    result = evaluate_on(world, unbroken / "checkpoints/step-000006")
    assert result.base.mean == pytest.approx(0.5 * (4 * 1 + 2 * 3) / 6)  # every sigmoid is a half
    assert result.adapter.mean == pytest.approx(read_metrics(unbroken)[-1]["eval_loss"], abs=1e-5)
    assert "`kto.undesirable_weight`" in (unbroken / "adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("labels", "stated", "expected"),
    [
        ("up down UP Down", [], (1, 1)),
        ("1 0 0 0", [], (3, 1)),
        ("true true true false", [], (1, 3)),
        ("true true true false", ["kto.desirable_weight=2"], (2, 6)),
        ("true true true false", ["kto.undesirable_weight=1.5"], (0.5, 1.5)),
        ("true true", ["kto.desirable_weight=1", "kto.undesirable_weight=1"], (1, 1)),
    ],
)
def test_unstated_weights_balance_the_labels(recipe, tmp_path, labels, stated, expected):
    lines = (f"{number}+1,{number + 1},{label}\n" for number, label in enumerate(labels.split()))
    (tmp_path / "rows.csv").write_text("prompt,completion,label\n" + "".join(lines))
    config = load_config(recipe, [f"data.train={tmp_path}/rows.csv", *stated])
    kto = RowReader().read(config).settled(config).kto
    assert (kto.desirable_weight, kto.undesirable_weight) == expected


def test_what_cannot_teach_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match=r"every row is desirable.*`lorafit sft`"):
        lorafit.kto(recipe, data=write_rows(tmp_path / "up.jsonl", [True] * 4), output=tmp_path / "run", dry_run=True)
    result = invoke("kto", recipe, "train.batch_size=1", "--output", tmp_path / "run")
    assert result.exit_code == 2 and "train.batch_size: KTO's baseline" in result.output


def test_a_sweep_of_beta_goes_by_accuracy_and_a_last_batch_of_one_has_no_baseline(here, recipe, tmp_path):
    swept = lorafit.kto(recipe, train={"batch_size": 11, "epochs": 1}, sweep={"kto.beta": [0.1, 1]}, output=tmp_path)
    assert json.loads((tmp_path / "sweep.json").read_text())["metric"] == "eval_accuracy"
    assert [point.metrics[1]["kl"] for point in swept.points] == [0, 0]
