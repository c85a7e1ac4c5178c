"""Real llama.cpp and Ollama, from the folder in LORAFIT_TEST_LLAMA, and a tiny model as the GGUF that they load.

Their packages have no converter, so the base is written here, sharing no code with the export. The tests first hold
that base to transformers, which leaves it no other layout than the one that llama.cpp computes with.
"""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import pytest
import torch

from tests.published import published_model
from tests.tokenizer import CHARACTERS, SPECIAL

ARCHITECTURE_OF = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "LLAMA"),
    **{"qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE", "gpt_oss": "GPT_OSS"},
    **{"qwen3_5_text": "QWEN35", "qwen3_5_moe_text": "QWEN35MOE", "gemma3_text": "GEMMA3", "gemma4_text": "GEMMA4"},
}
SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "head_count",
    "rms_norm_eps": "layer_norm_rms_eps",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
}
RENAMED = {"dt_bias": "dt_proj.bias", "router.scale": "router.proj.scale", "router.per_expert_": "experts.down_proj."}


def program(name):
    if not (folder := os.environ.get("LORAFIT_TEST_LLAMA")):
        pytest.skip("set LORAFIT_TEST_LLAMA to a folder with llama.cpp's programs and ollama, as .ci/run does")
    return Path(folder, name)


def llama_logprobs(base, prompt, *flags):
    """The prompt's tokens, and every token's log-prob after each."""
    results = base.with_name("results.gguf")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]
    command = [program("llama-results"), "-m", base, "-p", prompt, "-o", results, *exact, *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    assert done.returncode == 0, done.stderr[-3000:]
    tokens, logits = (torch.tensor(each.data.copy()) for each in gguf.GGUFReader(results).tensors)
    return tokens.long(), logits.reshape(len(tokens), -1).log_softmax(-1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, health, log, env=None):
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as file, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=env)
        try:
            while True:
                assert server.poll() is None, log.read_text()[-3000:]
                with suppress(httpx.TransportError):
                    if client.get(health).is_success:
                        break
                time.sleep(0.05)
            yield client
        finally:
            server.terminate()
            server.wait()


def write_base(folder, file, add_tokenizer=None):
    model = published_model(folder)
    config = model.config.get_text_config()
    settings = json.loads(config.to_json_string(use_diff=False))
    kind = gguf.MODEL_ARCH[ARCHITECTURE_OF[config.model_type]]
    architecture, names = gguf.MODEL_ARCH_NAMES[kind], gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    weights = {name.replace(".language_model", ""): each for name, each in model.state_dict().items()}
    writer = gguf.GGUFWriter(file, architecture)
    _add_settings(writer, architecture, settings, weights)
    (add_tokenizer or _add_tokenizer)(writer, spare=config.vocab_size - len(SPECIAL) - len(CHARACTERS))
    for name, weight in weights.items():
        if any(tower in name for tower in ("vision", "visual", "multi_modal")):
            continue
        if name == "lm_head.weight" and config.tie_word_embeddings:  # the converter leaves it out
            continue
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        for part, tensor in _converted(architecture, settings, name, weight):
            known = names.get_name(part, (".weight", ".bias", ".scale"))
            known += ".weight" * (known == names.get_name(part) and not known.endswith("ssm_a"))
            writer.add_tensor(known, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _add_tokenizer(writer, spare):
    """That of `tests.tokenizer`, with the names that the converter gives to spare rows."""
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*SPECIAL, *CHARACTERS.replace(" ", "▁"), *(f"[PAD{row}]" for row in range(spare))])
    writer.add_token_scores([0.0] * (len(SPECIAL) + len(CHARACTERS) + spare))
    writer.add_token_types([kinds.CONTROL] * len(SPECIAL) + [kinds.NORMAL] * len(CHARACTERS) + [kinds.UNUSED] * spare)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(True)


def _add_settings(writer, architecture, settings, weights):
    for theirs, ours in SETTINGS.items():
        if settings.get(theirs):
            getattr(writer, f"add_{ours}")(settings[theirs])
    rope, layers = settings["rope_parameters"], range(settings["num_hidden_layers"])
    head = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    width, kv_heads = settings.get("intermediate_size", 0), settings["num_key_value_heads"]
    if architecture.startswith("gemma"):
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
        slides = [kind == "sliding_attention" for kind in settings["layer_types"]]
        writer.add_sliding_window_pattern(slides if architecture == "gemma4" else 2)
    if architecture == "gemma4":
        for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
            add(head)
        head = len(weights["model.layers.1.self_attn.q_norm.weight"])
        width = [len(weights[f"model.layers.{layer}.mlp.up_proj.weight"]) for layer in layers]
        writer.add_shared_kv_layers(settings["num_kv_shared_layers"])
        writer.add_embedding_length_per_layer_input(settings["hidden_size_per_layer_input"])
        turns = torch.arange(head // 2) < head // 2 * rope["partial_rotary_factor"]
        writer.add_tensor("rope_freqs.weight", torch.where(turns, 1.0, 1e30).numpy())
    if architecture.startswith("qwen35"):
        writer.add_ssm_inner_size(settings["linear_value_head_dim"] * settings["linear_num_value_heads"])
        writer.add_full_attention_interval(2)
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    if architecture == "gpt-oss":
        writer.add_expert_feed_forward_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(
        head if architecture == "gemma4" else int(head * rope.get("partial_rotary_factor", 1))
    )


def _converted(architecture, settings, name, weight):
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        head = settings["hidden_size"] // settings["num_attention_heads"]
        weight = weight[[row - row % head + row % head // 2 + row % 2 * head // 2 for row in range(len(weight))]]
    if name.endswith("norm.weight") and architecture in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name:
        weight = weight + 1
    if ".linear_attn." in name and not name.endswith("norm.weight"):
        weight = _delta_net(settings, name, weight)
    if name.endswith("shared_expert_gate.weight"):
        weight = weight[0]
    if ".experts." in name and architecture == "gpt-oss":
        name, weight = (name.replace("_bias", ".bias"), weight) if "_bias" in name else (name, weight.mT)
    if "gate_up_proj" not in name or architecture == "gemma4":
        return [(name, weight)]
    halves = (weight[:, 0::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, dim=1)
    return zip((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), halves, strict=True)


def _delta_net(settings, name, weight):
    """llama.cpp's value head n reads key head n modulo their count. Values are the last rows, or out_proj's columns."""
    keys, values = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    weight = -weight.exp() if "A_log" in name else weight.squeeze(1) if "conv1d" in name else weight
    side = int("out_proj" in name)
    size = 1 if weight.shape[side] == values else settings["linear_value_head_dim"]
    start = weight.shape[side] - values * size
    heads = [head % keys * (values // keys) + head // keys for head in range(values)]
    order = [*range(start), *(start + head * size + row for head in heads for row in range(size))]
    return weight.index_select(side, torch.tensor(order))
