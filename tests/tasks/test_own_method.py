"""Methods of the user's own, on the public Run."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import lorafit
from lorafit import rl
from lorafit.errors import InputError
from tests.commands import curve, invoke, make_project, read_metrics
from tests.engines import train_on
from tests.tasks.test_sft import stop_after

ROOT = Path(__file__).parents[2]
TASKS = sorted((ROOT / "lorafit/tasks").glob("[a-z]*.py"))
REJECTION = ROOT / "examples/rejection_sampling.py"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))


@pytest.mark.parametrize("file", [*TASKS, REJECTION], ids=lambda file: file.name)
def test_a_method_uses_only_public_names(file):
    public, nodes = (
        {"lorafit": {*lorafit.__all__, "rl"}, "rl": set(rl.__all__)},
        list(ast.walk(ast.parse(file.read_text()))),
    )
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = [(node.value.id, node.attr) for node in attributes if getattr(node.value, "id", None) in public]
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("lorafit"))
    used += [(node.module.removeprefix("lorafit."), each.name) for node in imports for each in node.names]
    assert used and [(module, name) for module, name in used if name not in public.get(module, ())] == []
    assert [n.attr for n in attributes if n.attr.startswith("_") and getattr(n.value, "id", None) != "self"] == []


def test_the_manuals_method_trains_as_a_script_and_only_it_resumes_its_run(here, recipe, tmp_path, monkeypatch):
    script, output = tmp_path / "mine.py", tmp_path / "run"
    script.write_text(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/methods.md").read_text())[1])

    def run_script(*words):
        monkeypatch.setattr("sys.argv", [str(script), *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        return ended.value.code

    here.stop_after = 1
    assert run_script(recipe, f"data.eval={recipe.with_name('eval.jsonl')}", "--output", output) == 143
    here.stop_after = None
    refused = invoke("sft", output, "--resume")
    assert refused.exit_code == 2 and "resume it with mine.py" in refused.output
    assert run_script(output, "lora.rank=oops", "--resume") == 2
    assert run_script(output, "--resume") == 0
    assert [line["step"] for line in read_metrics(output) if "eval_loss" in line] == [1, 2, 3]
    assert "a custom loop" in (output / "adapter/README.md").read_text()


def test_state_and_position_resume_as_they_were_at_the_last_step(here, recipe, tmp_path):
    def counting(run, fails_at=None):
        while run.continues():
            rows = run.take_rows(3)
            run.state["seen"] = run.state.get("seen", 0) + sum(map(len, rows))
            if run.step == fails_at:
                raise ZeroDivisionError
            run.adapter.forward_backward(rows)
            run.take_step(sum(map(len, rows)), run.state)

    unbroken = lorafit.sft(recipe, output=tmp_path / "unbroken", method=counting)
    with pytest.raises(ZeroDivisionError):
        lorafit.sft(recipe, output=tmp_path / "run", method=lambda run: counting(run, fails_at=2))
    resumed = lorafit.sft(recipe, output=tmp_path / "run", method=counting, resume=True)
    assert curve(resumed.output) == curve(unbroken.output)
    assert resumed.metrics[-1]["seen"] == sum(line["tokens"] for line in unbroken.metrics)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda run: run.take_step(0), "not while run.evaluation_is_due"),
        (lambda run: run.record_evaluation(lorafit.Scores({"mine": [0] * 5})), "a value of `loss` for each row"),
    ],
)
def test_a_wrong_use_of_the_run_is_named(world, recipe, tmp_path, method, message):
    with pytest.raises(InputError, match=message):
        train_on(world, recipe, tmp_path, f"data.eval={recipe.with_name('eval.jsonl')}", method=method)


def test_rejection_sampling_trains_on_what_is_rewarded_and_resumes(world, recipe, tmp_path):
    assert len(REJECTION.read_text().splitlines()) < 80
    (tmp_path / "reward.py").write_text("def odd(completion):\n    return len(completion) % 2\n")
    (tmp_path / "never.py").write_text("def zero(completion):\n    return 0\n")
    settings = ["task=grpo", "rollout.engine=transformers", "rollout.max_new_tokens=5", "grpo.group_size=4"]
    rewarded, method = [*settings, f"grpo.reward={tmp_path}/reward.py:odd"], runpy.run_path(str(REJECTION))["train"]
    unbroken = train_on(world, recipe, tmp_path / "unbroken", *rewarded, method=method)
    assert all(line["kept"] and line["grad_norm"] for line in read_metrics(unbroken))
    train_on(world, recipe, tmp_path / "run", *rewarded, method=method, **stop_after(1))
    assert curve(train_on(world, recipe, tmp_path / "run", *rewarded, method=method, resume=True)) == curve(unbroken)
    idle = train_on(world, recipe, tmp_path / "idle", *settings, f"grpo.reward={tmp_path}/never.py:zero", method=method)
    assert [line["grad_norm"] for line in read_metrics(idle)] == [0, 0, 0]
