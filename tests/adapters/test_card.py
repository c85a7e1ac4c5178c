"""The adapter's README, as the Hub and a reader take it."""

import json
import shlex

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import lorafit
from lorafit.config.schema import Config
from lorafit.models.prompting import Prompting
from lorafit.runs.card import HERE, model_card
from lorafit.runs.checkpoint import find_checkpoint
from lorafit.runs.score import Evaluation, Scores
from tests.adapters.test_export import FORMAT_1, export, save_step
from tests.commands import invoke, make_project
from tests.published import save_published
from tests.tokenizer import TEMPLATE, save_tiny_tokenizer

MARKDOWN = MarkdownIt().enable("table")


def snippets(card):
    return [token.content.strip() for token in MARKDOWN.parse(card) if token.type == "fence"]


def run_python(folder):
    """The variables that the card's Python leaves."""
    [code] = [each for each in snippets((folder / "README.md").read_text()) if each.startswith("from peft")]
    exec(code.replace(HERE, str(folder)), variables := {})
    return variables


def card_of(tmp_path, score=None, **sections):
    saved = find_checkpoint(FORMAT_1 / "stopped")
    config = Config.model_validate({"model": {"path": "Qwen/Qwen3-8B"}, "data": {"train": "trl-lib/tldr"}} | sections)
    manifest = saved.manifest.model_copy(
        update={"evaluation": score and Evaluation.of("eval_reward", Scores({"reward": [score]}))}
    )
    return model_card(tmp_path, config, {"model_type": "qwen3"}, saved.spec, Prompting(), "peft", manifest)


@pytest.mark.parametrize(
    ("teacher", "shown"),
    [("Qwen/Qwen3-32B", "Qwen/Qwen3-32B"), ("/private/big", "big"), ("http://private:8000", "a model on a server")],
)
def test_a_teacher_is_named_without_its_place(tmp_path, teacher, shown):
    card = card_of(tmp_path, task="distill", distill={"teacher": teacher})
    assert "Trained by distillation" in card and f"| Teacher | {shown} |" in card and "private" not in card


def test_a_runs_card_has_its_scores_and_no_path_and_its_snippets_agree(tiny, here, tmp_path, capsys):
    recipe = make_project(tmp_path, tiny("qwen3"))
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace("{{- bos_token }}", "{{- bos_token + note }}"))
    model = {"chat_template": tmp_path / "own.jinja", "chat_template_kwargs": {"note": "'```"}}
    result = lorafit.sft(recipe, output=tmp_path / "run", model=model, data={"eval": tmp_path / "eval.jsonl"})
    card = ModelCard.load(result.adapter / "README.md")
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}  # the Hub refuses a folder as a base
    assert str(tmp_path) not in card.content
    for row in (
        "train.jsonl (12 examples)",
        "`optimizer.lr` | 0.003",
        f"eval_loss | {result.metrics[-1]['eval_loss']:.4g}",
    ):
        assert f"| {row} |" in card.text

    variables = run_python(result.adapter)
    assert variables["tokenizer"].decode(variables["prompt"][0]).startswith("<s>'```<turn>user\nHello")
    printed = capsys.readouterr().out.splitlines()
    chat, _, serve = snippets(card.text)
    answer = invoke(*shlex.split(chat.replace(HERE, str(result.adapter)))[1:], "--max-tokens=64")
    assert answer.exit_code == 0 and printed[-1].strip() and printed[-1].strip() in answer.stdout
    assert json.loads(shlex.split(serve)[-1]) == {"note": "'```"} and f"{HERE}/chat_template.jinja" in serve

    (tmp_path / "own.jinja").unlink()  # the run has a copy
    export(result.output, "--output", tmp_path / "again")
    assert (tmp_path / "again/README.md").read_text() == (result.adapter / "README.md").read_text()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_edge"])
def test_the_snippet_generates_with_a_multimodal_base(world, tmp_path, family):
    save_step(world, save_tiny_tokenizer(save_published(tmp_path / "base", family)), tmp_path / "run")
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    variables = run_python(tmp_path / "adapter")
    assert variables["output"].shape[1] > variables["prompt"].shape[1]


def test_the_front_matter_names_what_is_on_the_hub(tmp_path):
    data = {"train": [{"path": "openai/gsm8k", "config": "main"}, str(tmp_path / "tickets.csv")]}
    card = ModelCard(card_of(tmp_path, data=data))
    assert (card.data.base_model, card.data.datasets) == ("Qwen/Qwen3-8B", ["openai/gsm8k"])
    assert "| openai/gsm8k main, tickets.csv |" in card.text and "Held-out" not in card.text
    assert snippets(card.text)[-1].startswith("vllm serve Qwen/Qwen3-8B ")


def test_nothing_private_is_shown_and_names_stay_text(tmp_path):
    name = "a|b <img src=x> [c](d) *e* _f_ `g`\n# h.csv"
    text = card_of(
        tmp_path,
        score=0.5,
        task="grpo",
        model={"path": f"/private/{name}"},
        data={"train": f"/private/{name}", "eval_fraction": 0.1},
        lora={"from_adapter": "/private/first"},
        grpo={"reward": [{"name": "/private/judge.py:score", "args": {"key": "private"}}]},
        rollout={"server_url": "http://private:8000", "colocate": False},
    )
    page = MARKDOWN.render(ModelCard(text).text)
    assert "private" not in text and "<td>judge.py:score</td>" in page and "| eval_reward | 0.5 |" in text
    assert page.count("a|b &lt;img src=x&gt; [c](d) *e* _f_ `g` # h.csv") == 2
