"""SmolLM2 learns to answer with two new tokens, and each reader must then say them. It takes about 3 minutes on a core.

python -m scripts.check_new_tokens [FOLDER]

SmolLM2 has no spare rows, so it grows. With --spare, a copy that has some is trained, and the adapter is also served
unmerged by the programs that LORAFIT_TEST_VLLM and LORAFIT_TEST_LLAMA name.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import lorafit
from lorafit.sampling.vllm.managed_server import CPU_VARIABLES
from tests.adapters import llama_cpp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {
    "<animal>": "dog cat horse cow sheep goat lion tiger bear wolf fox rabbit mouse deer zebra monkey camel pig "
    "rat seal",
    "<fruit>": "apple pear plum peach grape cherry lemon mango melon banana fig lime kiwi papaya apricot guava "
    "orange berry coconut pineapple",
}
HELD_OUT = 5  # words of each kind


def rows(words):
    pairs = ((word, token) for token, text in KINDS.items() for word in text.split()[words])
    return [{"prompt": f"Sort this: {word}", "completion": token} for word, token in pairs]


def chat(row):
    return [{"role": "user", "content": row["prompt"]}]


def report(reader, answers):
    wanted = [row["completion"] for row in rows(slice(HELD_OUT))]
    right, said = sum(map(str.__eq__, answers, wanted)), sum(answer in KINDS for answer in answers)
    print(
        f"{reader}: {said} of {len(wanted)} held-out answers are a new token, and {right} are the right one", flush=True
    )
    return said == len(wanted)


def in_transformers(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for row in rows(slice(HELD_OUT)):
        prompt = tokenizer.apply_chat_template(chat(row), add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=6, do_sample=False)
        yield tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def from_server(command, name, log, variables=None):
    port = llama_cpp.free_port()
    with llama_cpp.serving(
        [*command, "--host", "127.0.0.1", "--port", str(port)], port, "/health", log, variables
    ) as server:
        for row in rows(slice(HELD_OUT)):
            request = {"model": name, "messages": chat(row), "max_tokens": 6, "temperature": 0}
            yield server.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"]


def exported(*arguments):
    """Run `export-adapter`, and return the first command that it prints."""
    command = [sys.executable, "-m", "lorafit", "export-adapter", *map(str, arguments)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return next((shlex.split(line) for line in lines if line.startswith("  ")), None)


def with_spare_rows(folder):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.resize_token_embeddings(model.config.vocab_size + 64)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def smollm_tokenizer(writer, spare=None):
    """As llama.cpp's converter writes it."""
    tokenizer, kinds = AutoTokenizer.from_pretrained(MODEL), gguf.TokenType
    tokens, added = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*tokens, *(f"[PAD{row}]" for row in range(64))])
    writer.add_token_types(
        [kinds.CONTROL if n in added else kinds.NORMAL for n in range(len(tokens))] + [kinds.UNUSED] * 64
    )
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def main(folder, spare):
    base = with_spare_rows(folder / "base") if spare else MODEL
    model, data = {"path": str(base), "new_tokens": list(KINDS)}, rows(slice(HELD_OUT, None))
    run = lorafit.sft(model=model, data=data, output=folder / "run")
    exported(run.output, "--merge", "--output", folder / "merged")
    answers = {
        "PEFT": in_transformers(
            AutoPeftModelForCausalLM.from_pretrained(run.adapter, dtype=torch.float32), run.adapter
        ),
        "merged": in_transformers(AutoModelForCausalLM.from_pretrained(folder / "merged"), folder / "merged"),
    }
    if spare:
        _, *vllm = exported(run.output, "--output", folder / "mine")
        vllm = [os.environ["LORAFIT_TEST_VLLM"], *vllm, "--enforce-eager", "--max-model-len", "256"]
        answers["vLLM"] = from_server(vllm, "mine", folder / "vllm.log", os.environ | CPU_VARIABLES)
        file = llama_cpp.write_base(base, folder / "base.gguf", smollm_tokenizer)
        program, *flags = exported(run.output, "--format", "gguf", "--base-gguf", file, "--output", folder / "gguf")
        answers["llama.cpp"] = from_server([llama_cpp.program(program), *flags], "mine", folder / "llama.log")
    results = [report(reader, list(each)) for reader, each in answers.items()]
    sys.exit(not all(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=None)
    parser.add_argument("--spare", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.folder or Path(scratch), arguments.spare)
