"""The manual's commands work as they are printed, page after page in the README's order, after the quickstart."""

import os
import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from lorafit.api.evaluate import Evaluation
from lorafit.cli.main import app
from tests.engines import Lender
from tests.models import save_tiny_model
from tests.shipping.test_docs import ROOT, links, tokens

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *dict.fromkeys(ROOT / link for link in links(ROOT / "README.md") if link.endswith(".md"))]
TRAINING = ("sft", "dpo", "kto", "grpo", "distill")
TESTED_APART = ("doctor", "benchmark", "server")
# A placeholder, a file of the reader's own, another model or more ranks.
NOT_FOR_THIS_MACHINE = re.compile(
    r"(?<![\w.-])(RUN|RECIPE|MODEL|BASE_GGUF)\b|--(data|model|nproc|image) "
    r"|tickets|run_grpo\.sh|imported\.yaml|sft-images"
)


def commands(page):
    blocks = [token.content for token in tokens(page) if token.type == "fence" and token.info == "bash"]
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines()]
    return [found[1].strip() for line in lines if (found := re.match(r"(?:echo .*\| )?lorafit ([^#>]*)", line))]


def shortened(words, model):
    """The same command on a tiny model, for one step."""
    answers = ["eval.rows=2", "eval.max_new_tokens=2"]
    if words[0] in TRAINING and "--resume" not in words:
        sampling = ["rollout.max_new_tokens=4", "rollout.engine=transformers"] * (words[0] in ("grpo", "distill"))
        teacher = [f"distill.teacher={model}-teacher"] * (words[0] == "distill")
        return [*words, f"model.path={model}", "train.steps=1", "train.batch_size=2", *answers, *sampling, *teacher]
    return [*words, *{"eval": answers, "chat": ["--max-tokens", "2"]}.get(words[0], ())]


def test_no_two_commands_write_to_one_folder():
    lines = [line for page in PAGES for line in commands(page) if not re.search("--(overwrite|resume)|RECIPE", line)]
    outputs = [found[1] for line in lines if (found := re.search(r"--output (\S+)", line))]
    assert len(outputs) > 20 and sorted(outputs) == sorted(set(outputs))


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="it downloads a tokenizer")
def test_the_commands_run_in_order(here, world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Evaluation.run, "__defaults__", (lambda _log: Lender(world),))
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 2048}
    for name, hidden in {"tiny": 64, "tiny-teacher": 32}.items():
        tokenizer.save_pretrained(save_tiny_model(tmp_path / name, "llama", hidden_size=hidden, **sizes))
    quickstart = re.search(r"lorafit (sft .*) --overwrite", (ROOT / "scripts/quickstart.sh").read_text())[1]
    lines = [quickstart.replace("$run", "runs/sft-quickstart"), *(line for page in PAGES for line in commands(page))]
    lines = [line for line in lines if not (line.startswith(TESTED_APART) or NOT_FOR_THIS_MACHINE.search(line))]
    assert len(lines) > 40
    failed = {}
    for line in lines:
        words = shortened(shlex.split(line), tmp_path / "tiny")
        result = CliRunner().invoke(app, words, input="Hello\n", catch_exceptions=False)
        failed |= {line: result.output[-1000:]} if result.exit_code else {}
    assert failed == {}
    assert Path("merged/config.json").is_file() and "<svg" in Path("report.html").read_text()
