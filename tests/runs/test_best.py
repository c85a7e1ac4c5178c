"""The best checkpoint, `train.patience`, and resuming by the run folder's name."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import lorafit
from lorafit.runs.checkpoint import find_checkpoint
from lorafit.runs.score import Evaluation, Result, Scores, evaluations_without_gain
from tests import grpo
from tests.commands import adapter_of, checkpoints_of, curve, invoke, make_project, read_metrics

HERE = Path(__file__).parent
STOPPED = 128 + signal.SIGTERM
# At this rate the model soon learns its 12 rows by heart, and the held-out loss turns up.
OVERFIT = ["data.eval=eval.jsonl", "train.eval_every=2", "train.steps=40", "optimizer.schedule=constant"]
RATE, PATIENT = "optimizer.lr=3e-2", "train.patience=2"


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch, here):
    monkeypatch.chdir(tmp_path)
    return make_project(tmp_path, tiny("qwen3"))


def run(*words, status=0):
    result = invoke(*words)
    assert result.exit_code == status, result.output
    return result.output


def best_line(folder, name="eval_loss", pick=min):
    return pick((line for line in read_metrics(folder) if name in line), key=lambda line: line[name])


def assert_is_of_step(adapter, folder, step):
    tensors = find_checkpoint(Path(folder, f"checkpoints/step-{step:06d}")).adapter()
    expected = {f"base_model.model.{name}": tensor.numpy() for name, tensor in tensors}
    np.testing.assert_equal(load_file(Path(adapter, "adapter_model.safetensors")), expected)


@pytest.mark.parametrize(
    ("costs", "count"), [([], 0), ([3, 2], 0), ([2, 2, 2], 2), ([2, None, 3], 2), ([None, None], 2), ([2, 3, 0], 0)]
)
def test_a_tie_or_a_missing_score_is_no_gain(costs, count):
    assert evaluations_without_gain(costs) == count


def test_a_step_that_is_surely_better_is_delivered_and_the_runs_name_stands_for_it(recipe, tmp_path):
    output = run("sft", recipe, "data.eval=eval.jsonl", "train.steps=40", RATE, "checkpoint.keep=1", "--output=run")
    scored, best = [line["step"] for line in read_metrics("run") if "eval_loss" in line], best_line("run")["step"]
    assert scored == list(range(5, 41, 5)) and best < 40 and "holds that step, not the last, 40" in output
    assert checkpoints_of("run") == [f"step-{best:06d}", "step-000040"]
    assert_is_of_step("run/adapter", "run", best)
    assert find_checkpoint(Path("run")).step == best
    run("export-adapter", "run", "--output=again")
    assert_is_of_step("again", "run", best)
    start = json.loads(Path("run/result.json").read_text())["start"]
    assert (
        f"from {start:.4f} at the start" in output and f"| {start:.4g} |" in Path("run/adapter/README.md").read_text()
    )
    run("report", "run")
    assert f"holds step {best}. eval_loss went from {start:.4f}" in Path("run/report.html").read_text()


def test_a_run_that_ends_worse_than_it_began_says_so_and_never_delivers_step_0(recipe):
    Path("letters.jsonl").write_text(json.dumps({"prompt": "1+1", "completion": "abcdefghijklmnopqrstuvwxyz"}))
    output = run("sft", recipe, "data.eval=letters.jsonl", "train.steps=8", RATE, "--output=run")
    assert "the run ended no better than it began" in output and find_checkpoint(Path("run")).step > 0


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([3, 4, 5], [2, 3.1, 3.9], "better, beyond noise"),
        ([3, 4, 5], [1, 5, 5], "within noise"),
        ([3], [1], "within noise"),
    ],
)
def test_a_gain_is_judged_row_by_row(before, after, words):
    start, end = (Evaluation.of("eval_loss", Scores({"loss": scores})) for scores in (before, after))
    assert words in Result.of(1, 1, start, end).verdict


def test_the_last_step_stays_if_the_best_is_within_noise_and_the_printed_command_exports_that(recipe, tmp_path):
    # With one held-out row, no difference is beyond noise.
    words = [*OVERFIT, RATE, "eval.rows=1", "train.steps=24", "checkpoint.keep=1", "--output=my run"]
    lines = run("sft", recipe, *words).splitlines()
    best, folder = best_line("my run"), tmp_path / "my run"
    name = f"checkpoints/step-{best['step']:06d}"
    assert best["step"] < 24
    assert_is_of_step(folder / "adapter", folder, 24)
    [place] = [
        n for n, line in enumerate(lines) if f"is {folder / name}, with eval_loss {best['eval_loss']:.4f}" in line
    ]
    run(*shlex.split(lines[place + 1])[1:])
    assert_is_of_step(folder / "adapter-best", folder, best["step"])
    run("report", folder)
    assert f"<td>{name}</td>" in (folder / "report.html").read_text()
    assert "is one checkpoint" in run("export-adapter", folder / name, "--best", "--output=other", status=2)

    (folder / name / "state-00001.safetensors").unlink()
    assert "is damaged" in run("export-adapter", folder, "--best", "--output=next")
    assert_is_of_step("next", folder, 24)


def test_without_held_out_scores_there_is_no_best_and_no_patience(recipe):
    assert "best checkpoint" not in run("sft", recipe, "train.steps=1", "--output=run")
    assert "has a held-out score" in run("export-adapter", "run", "--best", "--output=best", status=2)
    refusal = run("sft", recipe, PATIENT, "train.eval_every=null", status=2)
    assert "set data.eval or data.eval_fraction" in refusal and "set train.eval_every" in refusal


def test_patience_delivers_the_best_and_counts_across_a_resume(recipe, here, tmp_path):
    output = run("sft", recipe, *OVERFIT, RATE, PATIENT, "--output=unbroken")
    best, last = best_line("unbroken")["step"], read_metrics("unbroken")[-1]["step"]
    assert last == best + 4 < 40 and checkpoints_of("unbroken")[-1] == f"step-{last:06d}"
    assert f"Finished at step {last} of 40" in output and "The adapter holds that step" in output
    assert_is_of_step("unbroken/adapter", "unbroken", best)
    assert find_checkpoint(Path("unbroken")).step == best

    here.stop_after = best + 3  # after one evaluation without a gain
    output = run("sft", recipe, *OVERFIT, RATE, PATIENT, "--output=broken", status=STOPPED)
    here.stop_after = None
    run(*shlex.split(output.partition("So does: lorafit ")[2]))
    assert curve("broken") == curve("unbroken")
    np.testing.assert_equal(adapter_of("broken"), adapter_of("unbroken"))

    shutil.rmtree("broken/adapter")
    result = lorafit.sft("broken", resume=True, train={"steps": 50})
    assert here.steps == 0 and result.best_checkpoint == tmp_path / f"broken/checkpoints/step-{best:06d}"
    assert_is_of_step(result.adapter, "broken", best)
    run("sft", "broken", "--resume", "train.patience=3")
    assert here.steps >= 2


def test_a_sweep_ranks_its_points_by_the_adapters_that_patience_delivered(recipe, here):
    words = ["sft", recipe, *OVERFIT, PATIENT, "--sweep=optimizer.lr=3e-2,0.1", "--output=grid"]
    for resume in ([], ["--resume"]):
        run(*words, *resume)
        record = json.loads(Path("grid/sweep.json").read_text())
        bests = {point["name"]: best_line(f"grid/{point['name']}") for point in record["points"]}
        assert [(point["status"], point["metrics"]) for point in record["points"]] == [
            ("done", line) for line in bests.values()
        ]
        assert record["best"] == min(bests, key=lambda name: bests[name]["eval_loss"])
    assert here.steps == 0
    assert "holds a sweep" in run("sft", "grid", "--resume", status=2)


def test_patience_in_grpo_waits_for_a_higher_reward(tiny, here, tmp_path):
    recipe = grpo.make_project(tmp_path, tiny("qwen3"))
    train = {"steps": 20, "eval_every": 1, "patience": 1}
    result = lorafit.grpo(recipe, output=tmp_path / "run", data={"eval": tmp_path / "eval.jsonl"}, train=train)
    *rising, last = (line["eval_reward"] for line in result.metrics)
    assert rising == sorted(set(rising)) and last <= rising[-1]
    assert_is_of_step(result.adapter, result.output, len(rising))


def test_a_moved_dpo_run_resumes_by_its_name_where_it_now_is(recipe, here, tmp_path):
    rows = [{"prompt": f"{n}+1", "chosen": str(n + 1), "rejected": f"no {n}"} for n in range(8)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    here.stop_after = 1
    run("dpo", recipe, "--output=first", status=STOPPED)
    here.stop_after = None
    Path("first").rename("moved")
    for words, message in {
        ("dpo", "moved"): "Add --resume",
        ("dpo", "moved", "--overwrite"): "Add --resume",
        ("sft", "moved", "--resume"): "use `lorafit dpo`",
        ("dpo", "moved", "--resume", "--output=other"): "is resumed where it is",
        ("dpo", "moved", "--resume", "--sweep=dpo.beta=0.1,0.2"): "takes a recipe",
        ("dpo", "model", "--resume"): "with no config.yaml",
    }.items():
        assert message in run(*words, status=2)
    assert "warning" not in run("dpo", "moved/", "--resume")
    assert len(read_metrics("moved")) == 2 and Path("moved/adapter").is_dir() and not Path("first").exists()


def test_a_folder_of_format_1_resumes_by_its_name(here, tmp_path):
    fixture = HERE / "format-1"
    folder = shutil.copytree(fixture / "stopped", tmp_path / "run")
    run("sft", folder, "--resume", "--model", fixture / "model", "--data", fixture / "rows.jsonl")  # both have moved
    assert curve(folder) == pytest.approx(curve(fixture / "unbroken"), rel=1e-4)
