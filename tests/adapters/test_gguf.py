"""`export-adapter --format gguf`, held to real llama.cpp and Ollama."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from lorafit.adapters.gguf import ARCHITECTURES
from tests.adapters.test_export import FORMAT_1, export, save_step
from tests.models import save_tiny_model
from tests.published import PUBLISHED, published_model, save_published
from tests.tokenizer import TEMPLATE, save_tiny_tokenizer

pytest.importorskip("gguf")
from tests.adapters.llama_cpp import free_port, llama_logprobs, program, serving, write_base

PROMPT = "Sphinx of black quartz, judge my vows!?"  # with BOS, 40 tokens: llama-results takes only multiples of 4
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
# Six value heads on two key heads, so that their reordering is not its own inverse. Wide ones, since llama.cpp
# normalises keys with another epsilon, which shows in short keys.
DELTA = {"linear_num_value_heads": 6, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
# A family, changes that bring the tiny model within what llama.cpp computes, and the adapter.
CASES = [
    ("llama", {}, {}),
    ("mistral", {"sliding_window": None}, {"rslora": True, "type": "fused"}),
    ("mixtral", {}, {"expert_rank": 3, "rslora": True}),
    ("qwen2", PLAIN_ROPE | {"use_sliding_window": False}, {"alpha": 5.5}),
    ("qwen3", {}, {"target_modules": ["layers.1-2"]}),
    ("qwen3_moe", {}, {"expert_rank": 2, "target_modules": ["experts.*.up_proj"]}),
    ("qwen3_5", DELTA, {}),
    ("qwen3_5_moe", DELTA, {"expert_rank": 2}),
    ("gemma3", {"query_pre_attn_scalar": 16}, {}),
    ("gemma4", {"global_head_dim": 32}, {"expert_rank": 2}),
    ("gemma4_edge", {}, {}),
    ("gpt_oss", PLAIN_ROPE, {}),
]


def assert_logprobs(model, tokens, logprobs, tolerance):
    with torch.no_grad():
        expected = model(input_ids=tokens[None], use_cache=False).logits[0].log_softmax(-1)
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=tolerance)


def test_every_family_that_is_claimed_has_a_case():
    assert {family.removesuffix("_edge") for family, _, _ in CASES} == ARCHITECTURES.keys()


@pytest.mark.parametrize(("family", "changes", "lora"), CASES, ids=[case[0] for case in CASES])
def test_llama_cpp_gives_pefts_logprobs(world, tmp_path, family, changes, lora):
    program("llama-results")
    base = (save_published if family in PUBLISHED else save_tiny_model)(tmp_path / "base", family, **changes)
    save_step(world, base, tmp_path / "run", lora=lora)
    export(tmp_path / "run", "--output", tmp_path / "peft")
    export(tmp_path / "run", "--output", tmp_path / "gguf", "--format", "gguf")
    file, model = write_base(base, tmp_path / "base.gguf"), published_model(base)
    tolerance = 5e-3 if "gemma" in family else 1e-4  # llama.cpp looks GELU up in a table of 16-bit values

    tokens, before = llama_logprobs(file, PROMPT)
    assert_logprobs(model, tokens, before, tolerance)
    _, after = llama_logprobs(file, PROMPT, "--lora", tmp_path / "gguf/adapter.gguf")
    assert_logprobs(PeftModel.from_pretrained(model, tmp_path / "peft"), tokens, after, tolerance)
    assert (after - before).abs().max() > 1
    merged = tmp_path / "merged.gguf"
    command = [program("llama-export-lora"), "-m", file, "--lora", tmp_path / "gguf/adapter.gguf", "-o", merged]
    subprocess.run(command, capture_output=True, check=True, timeout=60)
    torch.testing.assert_close(llama_logprobs(merged, PROMPT)[1], after, rtol=0, atol=tolerance)


# What Go or a Modelfile would take for syntax, and a character that the Modelfile's parser drops.
ODD = '"""\nPARAMETER stop "a"\n{{ .Prompt }} \\n \'é\u200b\U0001f600'
QUESTION, REPLY = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}
CHATS = [[QUESTION], [{"role": "system", "content": "Be brief."}, QUESTION, REPLY, QUESTION, REPLY, QUESTION]]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A function that runs `ollama create`, and a client of the server."""
    home, port, executable = tmp_path_factory.mktemp("ollama"), free_port(), program("ollama")
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "PATH": os.environ["PATH"]}

    def create(command):
        done = subprocess.run([executable, *command[1:]], env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr

    with serving([executable, "serve"], port, "/", home / "log", env) as client:
        yield create, client


def export_for_chat(world, folder, template, **sections):
    """The printed commands, once the base's GGUF is where they look for it."""
    base = save_tiny_tokenizer(save_tiny_model(folder / "base", "llama"), template)
    save_step(world, base, folder / "run", **sections)
    printed = export(folder / "run", "--output", folder / "my model", "--format", "gguf")
    write_base(base, folder / "my model/base.gguf")
    export(folder / "run", "--output", folder / "peft")
    serve, merge, create = (shlex.split(line) for line in printed.splitlines() if line.startswith("  "))
    merged = subprocess.run([program(merge[0]), *merge[1:]], capture_output=True, errors="replace", timeout=60)
    assert merged.returncode == 0, merged.stderr[-3000:]
    assert "ADAPTER" not in (folder / "my model/Modelfile").read_text()  # which Ollama refuses from 0.34.1
    return serve, create


def chat(client, messages, **more):
    options = {"num_predict": 1, "num_thread": 1}
    request = {"model": "mine", "messages": messages, "stream": False, "options": options, **more}
    response = client.post("/api/chat", json=request)
    assert response.is_success, response.text
    return response.json()


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["own", "plain"])
def test_the_printed_commands_serve_the_trained_model_with_its_template(world, tmp_path, ollama, template):
    serve, create = export_for_chat(world, tmp_path, template)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "peft")
    tokens = tokenizer.apply_chat_template(CHATS[1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        model = PeftModel.from_pretrained(published_model(tmp_path / "base"), tmp_path / "peft")
        expected = model(input_ids=tokens).logits[0, -1].log_softmax(-1).topk(5).values.tolist()

    def assert_is_expected(prompt_tokens, first):
        assert prompt_tokens == tokens.shape[1]
        top = [each["logprob"] for each in first["top_logprobs"]]
        assert top == pytest.approx(expected, abs=1e-2)  # both keep keys and values in 16 bits

    ollama[0](create)
    answer = chat(ollama[1], CHATS[1], logprobs=True, top_logprobs=5)
    assert_is_expected(answer["prompt_eval_count"], answer["logprobs"][0])
    port = free_port()
    command = [program(serve[0]), *serve[1:], "--port", str(port), "--threads", "1"]
    with serving(command, port, "/health", tmp_path / "log") as client:
        request = {"messages": CHATS[1], "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
        answer = client.post("/v1/chat/completions", json=request).json()
    assert_is_expected(answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]["content"][0])


def test_text_stays_text_in_the_modelfile(world, tmp_path, ollama):
    template = TEMPLATE.replace("{{- bos_token }}", "{{- bos_token + note }}")
    stops = ['say "no"', "\n\nUser:", 'x"""\nSYSTEM y', "\u200b"]
    sections = {"task": "grpo", "grpo": {"reward": "exact_match"}, "rollout": {"stop": stops, "max_new_tokens": 8}}
    serve, create = export_for_chat(
        world, tmp_path, template, model={"chat_template_kwargs": {"note": ODD}}, **sections
    )
    assert json.loads(serve[-1]) == {"note": ODD}
    printed = export(tmp_path / "run", "--output", tmp_path / "again", "--format", "GGUF")
    assert printed.count("cannot hold the stop string") == 2
    ollama[0](create)
    shown = ollama[1].post("/api/show", json={"model": "mine"}).json()
    assert [json.loads(line.split(maxsplit=1)[1]) for line in shown["parameters"].splitlines()] == [*stops[:2], "</s>"]
    assert "system" not in shown
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "peft")
    for messages in CHATS:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, note=ODD)
        assert (
            "<s>"
            + chat(ollama[1], messages, _debug_render_only=True, truncate=False)["_debug_info"]["rendered_template"]
            == expected
        )


def test_an_adapters_folder_gives_what_its_run_gives(world, tmp_path):
    sections = {"task": "grpo", "grpo": {"reward": "exact_match"}, "rollout": {"stop": ["Q:"], "max_new_tokens": 8}}
    export_for_chat(world, tmp_path, TEMPLATE, **sections)
    export(tmp_path / "peft", "--output", tmp_path / "again", "--format", "gguf")
    for name in ("adapter.gguf", "Modelfile", "chat_template.jinja"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "my model" / name).read_bytes()


def test_a_template_that_ollama_cannot_follow_is_warned_of(tmp_path):
    base = shutil.copytree(FORMAT_1 / "model", tmp_path / "base")
    numbered = TEMPLATE.replace("message.role", "message.role + loop.index | string")
    for name, template in (("even", TEMPLATE), ("numbered", numbered)):
        save_tiny_tokenizer(base, template)
        printed = export(FORMAT_1 / "stopped", "--model", base, "--output", tmp_path / name, "--format", "gguf")
        assert ("differs from the chat template" in printed) == (name == "numbered")


def test_what_cannot_be_written_is_refused(world, tiny, tmp_path, monkeypatch):
    def refusal(run, *flags):
        message = export(tmp_path / run, "--output", tmp_path / "out", "--format", "gguf", *flags, status=2)
        assert not (tmp_path / "out").exists()
        return message

    save_step(world, tiny("deepseek_v3"), tmp_path / "latent")
    assert "the base is deepseek_v3. Export with --merge" in refusal("latent")
    save_step(world, tiny("qwen3"), tmp_path / "dora", lora={"dora": True})
    assert "DoRA. Export with --merge" in refusal("dora")
    save_step(world, tiny("qwen3"), tmp_path / "run")
    assert "not a whole model" in refusal("run", "--merge") and "one layout" in refusal("run", "--for", "vllm")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in refusal("run")
