"""Training decides how a model is prompted, and whatever uses the adapter afterwards prompts it in that way."""

import datetime
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from lorafit.api.eval_setup import open_evaluation
from lorafit.api.evaluate import EvalRequest
from lorafit.api.rows import RowReader
from lorafit.config.load import load_config
from lorafit.data.chat.conversation import Conversation
from lorafit.data.chat.renderer import Renderer
from lorafit.models.prompting import Prompting
from lorafit.runs.checkpoint import find_checkpoint, write_checkpoint
from lorafit.runs.trained import open_trained
from tests.adapters.test_export import export
from tests.commands import curve, invoke, make_project, train_here
from tests.data.conftest import marked
from tests.engines import open_engine, plan_for, planned
from tests.models import save_tiny_model
from tests.tokenizer import TEMPLATE, byte_tokenizer, save_tiny_tokenizer, tiny_tokenizer

ASK = [{"role": "user", "content": "Q"}]
ENDED = TEMPLATE.replace("eos_token", "'<end>'")
DATED = "{{ strftime_now('%Y-%m-%d') }}{{ ' quick ' if enable_thinking is false }}" + ENDED
BEGAN = datetime.date(2031, 5, 4)
SERVED = "2031-05-04 quick <s><turn>user\nQ</s>\n<turn>assistant\n"
END, THINK, SPARE = 101, 102, 103


def on_the_day(patch, day):
    patch.setattr("lorafit.data.chat.prompting.datetime", SimpleNamespace(date=SimpleNamespace(today=lambda: day)))


def save_base(folder, template, changes=lambda head: None):
    """It has the tokens <end> and <think>, and a spare row after them."""
    save_tiny_model(folder, "llama2", vocab_size=104)
    tokenizer = tiny_tokenizer(template, ["<end>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    changes(weights["lm_head.weight"])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def untrain(head):
    head[END], head[THINK] = head[SPARE] * 1.01, 0


def shown(folder, base, *rows, words=()):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = load_config(None, words, {"model.path": str(base), "data.train": str(folder / "rows.jsonl")})
    splits = RowReader().read(config).splits
    return [marked(example, splits.renderer.tokenizer) for example in splits.train], splits


def served(renderer):
    return renderer.tokenizer.decode(renderer.prompt(Conversation(ASK)).tokens)


@pytest.fixture(scope="module")
def project(world, tmp_path_factory):
    """A finished run on a base whose <end> was never trained, with a template and a variable of its own."""
    folder = tmp_path_factory.mktemp("prompting")
    recipe = make_project(folder, save_tiny_model(folder / "first", "llama2"))
    shutil.rmtree(folder / "model")
    base = save_base(folder / "model", TEMPLATE, untrain)
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    (base / "tokenizer.model").write_text("as published")
    (folder / "dated.jinja").write_text(DATED)
    words = [f"model.chat_template={folder}/dated.jinja", "model.chat_template_kwargs.enable_thinking=false"]
    words += [f"data.eval={folder}/eval.jsonl", "data.max_length=96"]
    with pytest.MonkeyPatch.context() as patch:
        on_the_day(patch, BEGAN)
        train_here(world, recipe, folder / "run", *words)
        train_here(world, recipe, folder / "stopped", *words, told_to_stop=lambda: True)
    (folder / "dated.jinja").write_text(TEMPLATE)
    return SimpleNamespace(folder=folder, recipe=recipe, base=base, run=folder / "run", words=words)


def test_tokens_that_the_base_never_learnt_give_way_to_eos_or_to_their_spelling(tmp_path):
    row = {"prompt": "<think>", "completion": "<think>A"}
    [text], splits = shown(tmp_path, save_base(tmp_path / "trained", ENDED), row)
    assert text.endswith("«<think>A<end>»\n") and splits.train[0].target_count == 3

    formatted = {"prompt": "<s><turn>user\nQ<end>\n<turn>assistant\n", "completion": "A<end>"}
    texts, splits = shown(
        tmp_path, save_base(tmp_path / "untrained", ENDED, untrain), row, formatted, {"text": "A<end>"}
    )
    start = "<s><turn>user\n{}</s>\n<turn>assistant\n"
    assert texts == [start.format("<think>") + "«<think>A</s>»\n", start.format("Q") + "«A</s>»", "<s>«A</s>»"]
    assert splits.train[0].target_count == 9 and splits.train[0].tokens.tolist().count(THINK) == 1


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_an_export_is_prompted_as_it_was_trained(project, tmp_path, flags):
    export(project.run, "--output", tmp_path, *flags)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.apply_chat_template(ASK, add_generation_prompt=True, tokenize=False) == SERVED
    assert "quick" not in tokenizer.apply_chat_template(ASK, tokenize=False, enable_thinking=True)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [2, END]
    # Older versions of transformers load the published files, and not always those that a newer one writes.
    for name in ("tokenizer.json", "tokenizer.model"):
        assert (tmp_path / name).read_bytes() == (project.base / name).read_bytes()
    theirs, ours = (json.loads((folder / "tokenizer_config.json").read_text()) for folder in (project.base, tmp_path))
    assert ours == theirs | {"chat_template": tokenizer.chat_template}


def test_chat_and_eval_prompt_a_run_as_it_was_trained(project, tmp_path):
    checkpoint, copied = find_checkpoint(project.run), shutil.copytree(project.run / "adapter", tmp_path / "copied")
    renderers = [open_trained(source).renderer for source in (project.run, project.run / "adapter", copied)]
    with open_evaluation(EvalRequest([str(project.run)])) as evaluation:
        renderers.append(evaluation.task_rows[evaluation.source].renderer)
    assert [served(renderer) for renderer in renderers] == [SERVED] * 4
    assert {renderer.prompting == checkpoint.manifest.prompting for renderer in renderers} == {True}
    assert "quick" not in served(open_trained(copied, ["model.chat_template_kwargs.enable_thinking=true"]).renderer)


def test_a_run_resumes_on_another_day_with_the_template_that_it_began_with(world, project, tmp_path):
    run = shutil.copytree(project.folder / "stopped", tmp_path / "run")
    assert curve(train_here(world, project.recipe, run, *project.words, resume=True)) == curve(project.run)
    assert Prompting.read(run / "adapter") == Prompting.read(project.run / "adapter")


def test_a_run_of_the_first_version_keeps_its_date_and_its_end_of_turn(project, tmp_path):
    saved, words = find_checkpoint(project.run), [f"model.chat_template={json.dumps(DATED)}"]
    config = saved.config.changed(model={"chat_template": DATED}).as_recipe()
    old = saved.manifest.model_copy(update={"prompting": None, "config": config})
    write_checkpoint(tmp_path / "checkpoints" / saved.path.name, old, saved.state())
    resumed = RowReader(resume=True).read(planned(project.recipe, tmp_path, *words).config).splits.renderer
    expected = SERVED.replace("2031-05-04", "2025-01-01").replace("</s>", "<end>")
    assert served(resumed) == served(open_trained(tmp_path).renderer) == expected


def test_a_continued_adapter_is_prompted_as_its_folder_says(project, tmp_path):
    adapter = shutil.copytree(project.run / "adapter", tmp_path / "adapter")
    Prompting.read(adapter).but(quantize="nf4", stop=["Q:"]).write(adapter)
    words = [f"lora.from_adapter={adapter}"]
    config = load_config(project.recipe, [*words, "task=grpo", "grpo.reward=exact_match"])
    assert (config.model.quantize, config.rollout.stop, served(Renderer.new(config))) == ("nf4", ["Q:"], SERVED)
    stated = load_config(project.recipe, [*words, "model.quantize=null", f"model.chat_template={json.dumps(TEMPLATE)}"])
    assert stated.model.quantize is None and served(Renderer.new(stated)) == SERVED.partition("quick ")[2]


def test_an_adapter_on_an_engine_keeps_its_own_template(world, project, tmp_path):
    with open_engine(world, plan_for(project.recipe, tmp_path / "unused")) as engine:
        for number, adapter in enumerate(
            [engine.load(project.run), engine.adapter(from_adapter=project.run / "adapter")]
        ):
            exported = AutoTokenizer.from_pretrained(adapter.export(tmp_path / str(number)))
            for tokenizer in (exported, adapter.tokenizer):
                assert tokenizer.apply_chat_template(ASK, add_generation_prompt=True, tokenize=False) == SERVED
            [datum] = adapter.render({"prompt": "Q", "completion": "A"})
            assert datum.tokens[: datum.is_target.argmax()].tolist() == adapter.prompt(ASK)
            assert adapter.tokenizer.decode(adapter.prompt(ASK)) == SERVED
        assert engine.tokenizer.chat_template == TEMPLATE
        assert engine.tokenizer.decode(engine.prompt(ASK)) == SERVED.partition("quick ")[2]
        assert engine.tokenizer.decode(engine.render({"text": "ab"})[0].tokens) == "<s>ab</s>"


@pytest.mark.parametrize(
    ("family", "template", "bos"), [("gemma4_text", None, "<bos>"), ("llama", TEMPLATE, "<bos>"), ("llama", None, "")]
)
def test_a_family_that_needs_bos_gets_it_though_its_tokenizer_adds_none(tmp_path, family, template, bos):
    byte_tokenizer(template, "</s>", []).save_pretrained(tmp_path / "base")
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": family}))
    texts, _ = shown(tmp_path, tmp_path / "base", {"text": "ab"}, {"prompt": "Q", "completion": "A"})
    assert [text.startswith("<bos>") and text.count("<bos>") for text in texts] == [len(bos) > 0] * 2


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    """A hub cache with one model, whose main branch `publish` moves."""
    repository = tmp_path / "cache/models--someone--base"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(commit, source):
        shutil.copytree(source, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    return publish


def test_the_bases_commit_is_pinned(world, project, hub, tiny, tmp_path):
    first, words = "a" * 40, ["model.path=someone/base"]
    hub(first, project.base)
    train_here(world, project.recipe, tmp_path / "run", *words, told_to_stop=lambda: True)
    hub("b" * 40, save_tiny_tokenizer(shutil.copytree(tiny("llama2"), tmp_path / "newer")))
    adapter = train_here(world, project.recipe, tmp_path / "run", *words, resume=True) / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == first
    assert f"--revision {first}" in (adapter / "README.md").read_text()
    continued = load_config(project.recipe, [*words, f"lora.from_adapter={adapter}"])
    assert RowReader().read(continued).settled(continued).model.revision == first

    # The commit belongs to that base alone.
    copied = shutil.copytree(adapter, tmp_path / "copied")
    peft = json.loads((copied / "adapter_config.json").read_text())
    other = {"base_model_name_or_path": "someone/else", "revision": "c" * 40}
    (copied / "adapter_config.json").write_text(json.dumps(peft | other))
    assert open_trained(copied, words).model.revision is None


def test_only_the_user_turns_on_remote_code(project, tmp_path):
    saved = find_checkpoint(project.run)
    config = saved.config.changed(model={"trust_remote_code": True}).as_recipe()
    path = tmp_path / "run/checkpoints" / saved.path.name
    write_checkpoint(path, saved.manifest.model_copy(update={"config": config}), saved.state())
    export(tmp_path / "run", "--output", tmp_path / "run/adapter")
    assert "trust" not in (tmp_path / "run/adapter/README.md").read_text()
    for words in ([], ["model.trust_remote_code=true"]):
        models = [open_trained(source, words).model for source in (path, tmp_path / "run/adapter")]
        with open_evaluation(EvalRequest([str(path)], words)) as evaluation:
            models += [plan.settings.model for plan in evaluation.plans.values()]
        assert [model.trust_remote_code for model in models] == [bool(words)] * 3
    export(path, "--output", tmp_path / "trusting", "--trust-remote-code")
    assert "trust_remote_code=True" in (tmp_path / "trusting/README.md").read_text()


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_one_checkpoint_always_exports_to_the_same_bytes(project, tmp_path, flags):
    folders = [tmp_path / str(number) for number in range(8)]
    for folder in folders:
        export(project.run, "--output", folder, *flags)
    folders += [] if flags else [project.run / "adapter"]
    first, *others = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in folders)
    assert all(other == first for other in others)


@pytest.mark.parametrize("flags", [[], ["--merge"], ["--format", "gguf"]])
def test_no_export_holds_nan(project, tmp_path, flags):
    if "gguf" in flags:
        pytest.importorskip("gguf")
    saved = find_checkpoint(project.run)
    state = [(name, tensor / 0 if "layers.1" in name else tensor) for name, tensor in saved.state()]
    write_checkpoint(tmp_path / saved.path.name, saved.manifest, state)
    assert "diverged" in export(tmp_path / saved.path.name, "--output", tmp_path / "out", *flags, status=1)
    assert not (tmp_path / "out").exists()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickled_adapter_is_read_as_tensors_alone(project, tmp_path):
    adapter = shutil.copytree(project.run / "adapter", tmp_path / "adapter")
    expected = dict(open_trained(adapter).tensors())
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    torch.testing.assert_close(dict(open_trained(adapter).tensors()), expected, rtol=0, atol=0)
    torch.save({"a": Touch(tmp_path / "ran")}, adapter / "adapter_model.bin")
    assert "more than tensors" in invoke("chat", adapter, "--prompt", "Q").output and not (tmp_path / "ran").exists()
