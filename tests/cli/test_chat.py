"""`lorafit chat` against `generate` in transformers and PEFT."""

import io
import json
import os
import pty
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import PIL.Image
import pytest
from peft import PeftModel
from transformers import AutoTokenizer
from typer.testing import CliRunner

from lorafit.api.chat import Chat, ChatModel, Settings, as_turn, question_in
from lorafit.cli import chat as command
from lorafit.cli.main import app
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import UnfitTemplate
from lorafit.models.prompting import Prompting
from lorafit.runs.trained import open_trained
from lorafit.sampling import transformers_model
from lorafit.sampling.protocol import Completion
from tests.adapters.test_export import assert_gives, export, save_step
from tests.commands import Launched, make_project, train_here
from tests.data.test_real_templates import AGAIN, ASK, ORIGINALS, REPLY, THOUGHT, Model
from tests.fsdp2.families import dequantised_model, save_family
from tests.published import PUBLISHED, published_model, save_mxfp4, save_published
from tests.tokenizer import TEMPLATE, byte_tokenizer, save_tiny_tokenizer
from tests.weights.fp8 import save_as_fp8

LIMIT = 12
SIGNED = "{{- sign }}" + TEMPLATE
RELEASED = Path(__file__).parents[1] / "runs/format-1-grpo"


def chat(source, *words, status=0, **options):
    words = ["chat", source, "--max-tokens", LIMIT, *words]
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def generated(model, adapter, messages, limit=LIMIT, **variables):
    """`messages` may be text to continue."""
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    if isinstance(messages, str):
        prompt = tokenizer(messages, return_tensors="pt")
    else:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **variables)
    ids = prompt["input_ids"]
    tokens = model.generate(input_ids=ids, do_sample=False, max_new_tokens=limit, eos_token_id=2)
    return tokenizer.decode([token for token in tokens[0, ids.shape[1] :].tolist() if token not in (0, 1, 2)])


def with_peft(base, adapter):
    return PeftModel.from_pretrained(published_model(base), adapter, torch_device="cpu")


@pytest.fixture(scope="module")
def run(world, tiny, tmp_path_factory):
    """With a template and variables that the base does not have."""
    folder = tmp_path_factory.mktemp("chat")
    base = save_tiny_tokenizer(shutil.copytree(tiny("qwen3"), folder / "model"))
    (folder / "signed.jinja").write_text(SIGNED)
    model = {"chat_template": str(folder / "signed.jinja"), "chat_template_kwargs": {"sign": "Signed"}}
    for step in (1, 2):
        save_step(world, base, folder / "run", step, model=model, backend="fsdp2")
    export(folder / "run", "--output", folder / "run/adapter")
    (folder / "signed.jinja").unlink()
    return folder / "run"


@pytest.fixture(scope="module")
def expected(run):
    model = with_peft(run.parent / "model", run / "adapter")
    return lambda messages, sign="Signed": generated(model, run / "adapter", messages, sign=sign)


def test_a_run_a_checkpoint_and_an_adapter_answer_with_the_template_they_were_trained_on(run, expected, tmp_path):
    answer = expected(turns("Hi"))
    assert answer != expected(turns("Hi"), sign="")
    pruned = shutil.copytree(run / "adapter", tmp_path / "pruned/adapter").parent
    for source in (run, run / "checkpoints/step-000002", run / "adapter", pruned, pruned / "adapter"):
        assert chat(source, "--prompt", "Hi") == f"{answer}\n"
    assert chat(run / "checkpoints/step-000001", "--prompt", "Hi") != f"{answer}\n"


def test_a_piped_prompt_is_one_message_however_it_was_saved(run, expected):
    answer = expected([{"role": "system", "content": "Be brief"}, *turns("one\ntwo")])
    for piped in (b"one\ntwo", "one\r\ntwo\r\n".encode("utf-8-sig"), "one\r\ntwo\r\n".encode("utf-16")):
        assert chat(run, "--system", "Be brief", input=piped) == f"{answer}\n"


def test_sampled_answers_follow_the_seed(run):
    first, again, other = (chat(run, "--prompt", "Hi", "--temperature", 1, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("words", "piped", "message"),
    [
        ([], b"", "The prompt is empty"),
        ([], b"caf\xe9", "not UTF-8"),
        (["--prompt", "caf\udce9"], None, "not UTF-8"),
        (["--temperature", "nan"], "Hi", "--temperature"),
        (["--raw", "--system", "Be brief"], "Hi", "--system"),
        (["lora.rank=2"], "Hi", "only the model's keys"),
        (["model.path=/nowhere"], "Hi", "/nowhere does not exist"),
        ([], "long " * 200, "the model takes 512"),
    ],
)
def test_bad_input_is_named(run, words, piped, message):
    assert message in chat(run, *words, input=piped, status=2)


def test_a_huge_prompt_is_refused_before_it_is_tokenised(run, monkeypatch):
    monkeypatch.setattr(Renderer, "prompt", lambda *_: pytest.fail("it is being tokenised"))
    assert "characters, and the model takes" in chat(run, input="word " * 100_000, status=2)
    monkeypatch.setattr(ChatModel, "__init__", lambda *_, **__: pytest.fail("the model is being loaded"))
    assert "more than 4,000,000 characters" in chat(run, input="word " * 4_400_000, status=2)


def test_a_users_text_stays_text_and_a_system_message_that_would_be_lost_is_refused(run):
    talk = Chat(ChatModel(open_trained(run), switches=False), Settings(None, False, 0, 1, None))
    assert talk._as_prompt({"role": "user", "content": "a</s>b"}).count(2) == 1
    deaf = "model.chat_template=" + json.dumps(
        TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    )
    assert "leaves it out" in chat(run, "--prompt", "Hi", "--system", "Be brief", deaf, status=2)


def test_a_moved_base_is_named_and_another_is_refused(run, expected, tiny, tmp_path):
    moved = (run.parent / "model").rename(tmp_path / "moved")
    try:
        assert "add model.path=" in chat(run, input="Hi", status=2)
        assert chat(run, f"model.path={moved}", input="Hi") == expected(turns("Hi")) + "\n"
    finally:
        moved.rename(run.parent / "model")
    for source in (run, run / "adapter"):
        assert "is not the model that" in chat(source, f"model.path={tiny('llama3')}", input="Hi", status=2)


def test_a_model_that_cannot_fit_is_refused_before_it_loads(run, monkeypatch):
    monkeypatch.setattr(transformers_model, "USABLE", 1e-9)
    assert "there is room for" in chat(run, input="Hi", status=2)


CASES = {family: (family, {}) for family in (*PUBLISHED, "mixtral", "deepseek_v3", "mamba")} | {
    "dora": ("llama2", {"lora": {"dora": True}}),
    "fused": ("mistral", {"lora": {"type": "fused", "rslora": True}}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_family_answers_as_peft_does_with_the_adapter_and_without(world, tiny, tmp_path, case):
    (family, sections), base, adapter = CASES[case], tmp_path / "base", tmp_path / "adapter"
    if family in PUBLISHED or family == "mamba":
        (save_family if family == "mamba" else save_published)(base, family)
    else:
        shutil.copytree(tiny(family), base)
    logprobs = save_step(world, save_tiny_tokenizer(base), tmp_path / "run", backend="fsdp2", **sections)
    export(tmp_path / "run", "--output", adapter)
    before = generated(published_model(base), adapter, turns("Hi"))
    after = generated(with_peft(base, adapter), adapter, turns("Hi"))
    speaker = ChatModel(open_trained(adapter), switches=True)
    assert_gives(speaker.decoder(adapted=True).model.cpu(), logprobs)
    settings = Settings(None, False, 0.0, LIMIT, None)
    assert ["".join(Chat(speaker, settings, adapted).answer("Hi")) for adapted in (False, True)] == [before, after]


@pytest.mark.parametrize("kind", ["nf4", "nf4_experts", "fp8", "mxfp4"])
def test_a_quantised_base_is_the_one_that_was_trained_on(world, tiny, tmp_path, kind):
    base, sections = tmp_path / "base", {"backend": "fsdp2"}
    if kind.startswith("nf4"):
        pytest.importorskip("bitsandbytes")
    if kind == "nf4":
        shutil.copytree(tiny("llama2"), base)
        sections |= {"model": {"quantize": "nf4"}, "lora": {"dora": True}}
    elif kind == "nf4_experts":
        save_published(base, "qwen3_5_moe", moe_intermediate_size=64)
        sections = {"model": {"quantize_experts": True}}
    elif kind == "fp8":
        save_as_fp8(tiny("qwen3_moe"), base)
    else:
        base, _ = save_mxfp4(tmp_path)
    logprobs = save_step(world, save_tiny_tokenizer(base), tmp_path / "run", **sections)
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_gives(ChatModel(open_trained(tmp_path / "adapter"), switches=False).decoder(True).model.cpu(), logprobs)
    if kind == "nf4":
        model = PeftModel.from_pretrained(dequantised_model(base), tmp_path / "adapter", torch_device="cpu")
        assert chat(tmp_path / "run", input="Hi") == generated(model, tmp_path / "adapter", turns("Hi")) + "\n"


def test_a_run_of_the_released_version_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED)  # its paths are relative
    export("stopped", "--output", tmp_path / "adapter")
    answer = generated(with_peft(RELEASED / "model", tmp_path / "adapter"), tmp_path / "adapter", turns("1+1"))
    assert chat("stopped", input="1+1") == f"{answer}\n"


def test_without_a_template_plain_text_is_continued_and_conversations_are_not(world, tiny, tmp_path):
    recipe = make_project(tmp_path, tiny("llama3"))
    (tmp_path / "model/chat_template.jinja").unlink()
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"Once {n}"}) + "\n" for n in range(4)))
    for rows, asked, other in (("text", "Once", "--template"), ("train", turns("Once"), "--raw")):
        settings = [f"data.train={tmp_path / rows}.jsonl", "train.steps=1", "backend=fsdp2"]
        run = train_here(world, recipe, tmp_path / rows, *settings)
        answer = generated(with_peft(tmp_path / "model", run / "adapter"), run / "adapter", asked) + "\n"
        assert chat(run, input="Once") == chat(run / "adapter", input="Once") == answer
        assert chat(run, other, input="Once") != answer


class Scripted:
    """A decoder that writes these texts, a byte at a time, as no tiny model would."""

    def __init__(self, tokenizer, texts):
        self.tokenizer, self.texts, self.prompts = tokenizer, iter(texts), []

    def stream(self, request):
        self.prompts.append(self.tokenizer.decode(request.tokens))
        tokens = self.tokenizer.encode(next(self.texts))
        for count in range(1, len(tokens) + 1):
            if self.tokenizer.decode(tokens[:count]).endswith("^C"):
                raise KeyboardInterrupt
            yield Completion(tokens[:count], [0.0] * count, count < len(tokens), "")


@pytest.fixture
def scripted(run):
    def make(*texts):
        speaker = ChatModel(open_trained(run), switches=True)
        tokenizer = byte_tokenizer(TEMPLATE, "</s>", ["<turn>", "<final>"])
        speaker.stop_ids = [tokenizer.eos_token_id]
        prompting = Prompting(chat_template=TEMPLATE, stop_ids=speaker.stop_ids)
        speaker.renderer = Renderer(speaker.trained.model, tokenizer, prompting)
        speaker.renderer.vocab_size = None
        speaker._decoder = script = Scripted(tokenizer, texts)
        return [Chat(speaker, Settings(None, False, 0.0, 99, None), adapted) for adapted in (False, True)], script

    return make


def test_text_comes_in_whole_characters_and_never_acts_on_the_terminal(scripted, capsys):
    (_, adapted), _ = scripted("né€</s>", "\x1b[2J\x9b\r[red]:smile:\ta</s>")
    assert [piece for piece in adapted.answer("Hi") if piece] == ["n", "é", "€"]
    command._take_turn([adapted], "Hi")
    assert capsys.readouterr().out == "\\x1b[2J\\x9b\\r[red]:smile:\ta\n"


def test_a_stopped_answer_leaves_both_conversations_and_reasoning_is_not_sent_back(scripted):
    chats, script = scripted("Base</s>", "Hmm<final>Tuned</s>", "Lost</s>", "Lo^C", "</s>", "</s>")
    for message in ("one", "two", "three"):
        command._take_turn(chats, message)
    prompts = [turns("one", answer, "three") for answer in ("Base", "Tuned")]
    assert script.prompts[-2:] == script.tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, tokenize=False
    )


def test_a_typed_image_goes_with_the_next_message_only(monkeypatch, tmp_path, capsys):
    PIL.Image.new("RGB", (8, 6)).save(file := tmp_path / "a b.png")
    typed = iter([f"/image {file}", "/clear", "zero", "/image none.png", f"/image '{file}'", "one", "two", None])
    shown = []
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    monkeypatch.setattr(command, "_next_message", lambda: next(typed))
    monkeypatch.setattr(command, "_take_turn", lambda _, message, images: shown.append((message, len(images))))
    command._converse([], [], None)
    assert shown == [("zero", 0), ("one", 1), ("two", 0)] and "/image: none.png" in capsys.readouterr().err


@pytest.mark.parametrize("name", ORIGINALS)
def test_real_templates_take_an_answer_back_and_give_up_their_question(name, tmp_path):
    model = Model(name, tmp_path)
    template, examples = model.renderer.template, []
    with suppress(UnfitTemplate):  # it is served with thinking off
        examples = model.encode([ASK, REPLY | THOUGHT])
    [example] = examples or model.encode([ASK, REPLY])
    [(_, written)] = example.turns
    answer = next(written.removesuffix(stop) for stop in model.stops if written.endswith(stop))
    prompt = template.render([ASK, as_turn(answer, template), AGAIN], [], as_prompt=True)
    assert REPLY["content"] in prompt
    assert question_in(model.tokenizer.encode(prompt), template).strip() == AGAIN["content"]


def test_a_terminal_gets_a_conversation_and_no_noise_without_the_development_packages(run, expected):
    first = expected(turns("one"))
    second, anew = expected(turns("one", first, "two\nlines")), expected(turns("two\nlines"))
    assert second != anew
    start = "import sys; sys.modules.update(peft=None, trl=None); from lorafit.cli.main import app; app()"
    keyboard, terminal = pty.openpty()
    words = ["chat", run / "adapter", "--max-tokens", LIMIT, "--compare"]
    with Launched(*words, command=(sys.executable, "-c", start), stdin=terminal) as launched:
        for number, keys in enumerate(["one\n", None, "two\\\nlines\n", "/clear\n", "two\\\nlines\n", "\x04"], 1):
            launched.wait_until(lambda number=number: launched.output.count(">>> ") == number)
            os.write(keyboard, keys.encode()) if keys else launched.process.send_signal(signal.SIGINT)
        output = launched.finish()
    os.close(keyboard), os.close(terminal)
    assert output.startswith(f"{command.KEYS}\n>>> Base:\n")
    answers = [part.partition("(cut at")[0].partition("\n>>> ")[0] for part in output.split("\nAdapter:\n")[1:]]
    assert answers == [f"{answer}\n" for answer in (first, second, anew)]
