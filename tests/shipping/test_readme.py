"""The README's commands work as written. test_install.py has `pip install`, and test_manual.py the tour."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import invoke
from tests.tokenizer import save_tiny_tokenizer

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
QUICKSTART, OWN_DATA, _ = re.findall(r"```bash\n(.*?)```", README, flags=re.S)
FEW_ANSWERS = ["eval.rows=2", "eval.max_new_tokens=4"]
BRIEFLY = ["train.steps=1", "train.batch_size=2", *FEW_ANSWERS]
OUR_NOTICES = ("warning: train.epochs has no effect", "(cut at")  # anything else on stderr is a library's noise


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="the quickstart downloads a model")
def test_the_quickstart_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scripts").mkdir()
    shutil.copy(ROOT / "scripts/quickstart.sh", "scripts")
    Path("scripts/setup.sh").symlink_to(shutil.which("true"))  # this environment is its result
    Path(".venv").symlink_to(sys.prefix)
    done = subprocess.run([*shlex.split(QUICKSTART, comments=True), *BRIEFLY], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line for line in done.stderr.splitlines() if not line.startswith(OUR_NOTICES)] == []
    [shown] = re.findall(r"```text\n(.*?)```", README, flags=re.S)
    for start in (r"\$ lorafit chat .*", "Base:", "Adapter:"):
        assert re.search(f"(?m)^{start}$", shown)[0] in done.stdout
    assert "Held-out accuracy: 0 of 2 (0%) before" in done.stdout


def test_the_command_for_ones_own_data_reads_it(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = (re.search(rf"--{flag} (\S+)", OWN_DATA)[1] for flag in ("model", "data"))
    save_tiny_tokenizer(shutil.copytree(tiny("qwen3"), Path(model)))  # a folder comes before the hub's model
    Path(data).write_text("prompt,completion\nWhere is my parcel?,It left us on Monday.\nThanks,You are welcome.\n")
    result = invoke(*shlex.split(OWN_DATA.splitlines()[-1])[1:], "--dry-run")  # the launch is the quickstart's
    assert result.exit_code == 0, result.output
