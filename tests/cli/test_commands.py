import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from lorafit import __version__
from lorafit.cli.train import closing_message
from lorafit.config.load import load_config
from lorafit.runs.events import Finished
from lorafit.runs.score import Result
from tests.commands import Launched, checkpoints_of, invoke, make_project, read_metrics, run_to_end


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_project(tmp_path, tiny("qwen3"))


def test_version():
    assert invoke("--version").output == f"lorafit {__version__}\n"


@pytest.mark.parametrize("command", ["validate-config", "sft"])
def test_every_problem_is_reported_at_once(recipe, command):
    faults = {
        "lora.aplha=1": "lora.alpha",
        "lora.target_modules=[q_porj, v_proj]": "q_proj",
        "lora.rank=0": "1",
        "recompute.num_layers=2": "recompute.granularity=full",
        "recompute.modules=[mpl]": "did you mean mlp",
        "parallel.tensor=3": "heads",
        "parallel.expert=3": "dense",
        "data.train=absent.jsonl": "does not exist",
    }
    result = invoke(command, recipe, "recompute.granularity=selective", *faults)
    assert result.exit_code == 2
    for fault, fix in faults.items():
        assert any(fault.partition("=")[0] in line and fix in line for line in result.stderr.splitlines()), fault
    assert not Path("runs").exists()


def test_more_recomputed_layers_than_a_stage_has_are_refused(recipe):
    result = invoke("validate-config", recipe, "recompute={granularity: full, num_layers: 3}", "parallel.pipeline=2")
    assert result.exit_code == 2 and "recompute.num_layers" in result.stderr


def test_a_missing_model_and_data_set_name_their_flags():
    assert invoke("sft").stderr.splitlines() == [
        "error: model.path: is required; set it in the recipe or with --model",
        "error: data.train: is required; set it in the recipe or with --data",
    ]


def test_validate_config_gives_a_line_of_json_for_each_recipe(recipe):
    result = invoke("validate-config", recipe, "absent.yaml", "optimizer.lr=null", "--json", "--gpu-memory=80")
    good, bad = map(json.loads, result.stdout.splitlines())
    assert result.exit_code == 2
    assert good["valid"] and good["config"]["optimizer"]["lr"] > 0 and good["plan"]["gpu_memory_gib"] == 80
    assert not bad["valid"] and bad["errors"] == ["absent.yaml: No such file or directory"]


def test_validate_config_needs_only_config_json_and_imports_no_torch(recipe, tmp_path):
    for file in (tmp_path / "model").iterdir():
        if file.name != "config.json":
            file.unlink()
    command = [sys.executable, "-X", "importtime", "-m", "lorafit", "validate-config", recipe, "--gpu=H100"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pydantic" in packages and not packages & {"torch", "transformers", "megatron", "huggingface_hub"}


def test_a_dry_run_shows_the_resolved_config_and_writes_nothing(recipe):
    result = invoke("sft", recipe, "lora.rank=12", "train.steps=2", "train.epochs=3", "--dry-run")
    assert result.exit_code == 0 and "rank: 12" in result.stdout and "train.epochs has no effect" in result.stderr
    assert not Path("runs").exists()


def test_a_dry_run_counts_steps_from_the_rows_and_hours_for_a_named_card(recipe):
    def run_line(*words):
        result = invoke("sft", recipe, "train.batch_size=5", *words, "--dry-run")
        assert result.exit_code == 0, result.output
        return next(line for line in result.stdout.splitlines() if line.startswith("run "))

    assert run_line("train.steps=null", "train.epochs=3").split() == ["run", "8", "steps"]  # of 12 rows
    flags = ("--gpu", "L4", "--gpu-memory", 20, "--nproc", 2, "--nnodes", 2)
    lines = [run_line(f"train.steps={steps}", *flags) for steps in (10**7, 2 * 10**7)]
    short, long = (float(re.search(r"about ([\d.]+) hours", line)[1]) for line in lines)
    assert long == pytest.approx(2 * short, rel=0.01)


def test_a_dry_run_counts_a_shared_prefix_once(recipe, tmp_path):
    rows = ({"input_ids": [5] * 2000 + [6 + n, 7]} for n in range(32))
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ("data.max_length=2048", "train.batch_size=32", "--gpu=T4", "--dry-run")
    outputs = (invoke("sft", recipe, f"train.share_prefixes={on}", *words).output for on in (False, True))
    apart, shared = (int(re.search(r"about ([\d,]+) tokens/s", text)[1].replace(",", "")) for text in outputs)
    assert shared > 5 * apart


def test_a_dry_run_refuses_the_rows_that_the_run_would(recipe, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"prompt": "1+1", "completion": \n')
    result = invoke("sft", recipe, "--dry-run")
    assert result.exit_code == 2 and "train.jsonl" in result.stderr


def test_a_dry_run_of_grpo_counts_sampling(recipe):
    words = ("grpo.reward=exact_match", "rollout.max_new_tokens=8", "--gpu=H100", "--dry-run")
    assert re.search(r"sampler +\w+(.|\n)*A step samples for(.|\n)*steps, about", invoke("grpo", recipe, *words).output)


def test_a_real_run_takes_no_other_card(recipe):
    result = invoke("sft", recipe, "--gpu", "H100")
    assert result.exit_code == 2 and "--dry-run" in result.stderr


def test_a_folder_with_files_in_it_is_not_taken_unasked(recipe, tmp_path):
    for flags, message in [([], "--overwrite"), (["--resume"], "no run to resume")]:
        result = invoke("sft", recipe, "--output", tmp_path, *flags)
        assert result.exit_code == 2 and message in result.stderr


def test_escape_codes_and_markup_in_a_message_stay_text(recipe):
    assert "\\x1b[2J[red]" in invoke("sft", recipe, "\x1b[2J[red]=1").stderr


def test_the_closing_command_survives_a_shell_and_suits_the_adapter(recipe):
    config, adapter = load_config(recipe), Path("/my runs/$(first)/adapter")
    finished = Finished(adapter, Result(step=1, last_step=1), None, rank=24, only_merged=None, for_vllm=True)
    serve = shlex.split(closing_message(config, finished).splitlines()[-1])
    assert serve[-4:] == ["--max-lora-rank", "32", "--lora-modules", f"$(first)={adapter}"]
    message = closing_message(config, replace(finished, only_merged="vLLM does not load DoRA"))
    assert "--merge" in message
    assert ["lorafit", "chat", str(adapter.parent)] in map(shlex.split, message.splitlines())


def test_a_bad_row_exits_2_and_leaves_the_folder_free(recipe, tmp_path):
    good_rows = (tmp_path / "train.jsonl").read_text()
    (tmp_path / "train.jsonl").write_text(good_rows + '{"prompt": "1+1", "completion": \n')
    output = run_to_end("sft", recipe, status=2)
    assert "train.jsonl" in output and "13" in output.partition("train.jsonl")[2] and "Traceback" not in output
    (tmp_path / "train.jsonl").write_text(good_rows)
    assert invoke("sft", recipe, "--dry-run").exit_code == 0


def test_on_a_terminal_a_run_shows_a_bar_and_overwrite_spares_the_users_files(recipe, tmp_path):
    run = tmp_path / "runs/sums"
    shutil.copytree(Path(__file__).parents[1] / "runs/format-1/stopped", run)
    (run / "notes.txt").write_text("mine")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with Launched("sft", recipe, "--overwrite", stdout=theirs, env=environment) as job:
        os.close(theirs)
        screen = b""
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:  # EIO is a terminal's end of file
            while chunk := terminal.read(4096):
                screen += chunk
        job.finish()
    assert all(part in screen.decode() for part in ("━", "3/3", "tokens/s", f"The adapter is in {run}/adapter"))
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3] and checkpoints_of(run) == ["step-000003"]
    assert (run / "notes.txt").read_text() == "mine"
    assert {file.stat().st_mode for file in (run / "adapter").iterdir()} == {(run / "notes.txt").stat().st_mode}
    assert "granularity: auto" in (run / "config.yaml").read_text()
    assert json.loads((run / "plan.json").read_text())["recompute"]["granularity"] == "none"
