"""The README's tour works as written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BRIEFLY = ["train.steps=1", "train.batch_size=2"]


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="the tour downloads a model")
def test_the_tour_runs(tmp_path):
    _, tour = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), flags=re.S)
    for line in tour.splitlines():
        words = shlex.split(line, comments=True)
        words += BRIEFLY if words[1] in ("sft", "grpo") else []
        done = subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"
    assert (tmp_path / "merged" / "config.json").is_file()
    assert "<svg" in (tmp_path / "report.html").read_text()
