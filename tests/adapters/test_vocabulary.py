"""New tokens, and other tools' adapters on the embedding and the LM head, from training to each reader."""

import json
import math
import shlex
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorafit.api.chat import ChatModel
from lorafit.api.train import Options, TrainingRequest, prepare
from lorafit.config.grid import Axis
from lorafit.data.datum import Datum
from lorafit.errors import InputError
from lorafit.models.prompting import Prompting
from lorafit.runs.checkpoint import find_checkpoint
from lorafit.runs.trained import open_trained
from tests import grpo
from tests.adapters.test_export import assert_gives, export, save_step
from tests.commands import read_metrics
from tests.engines import open_engine, plan_for, planned_adapter, scored_on, train_on
from tests.models import VOCAB, save_tiny_model
from tests.published import published_model, save_published
from tests.reference import base_model, random_batch, reference_logprobs
from tests.tokenizer import SPECIAL, TEMPLATE, save_tiny_tokenizer, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED, UNTIED = "qwen3", "llama2"
NEW = ["<yes>", "<no>"]
WORDS = 'model.new_tokens=["<yes>", "<no>"]'


def project(folder, family, spare=0, template=TEMPLATE, special=()):
    """A recipe whose rows are answered in the new tokens."""
    base = save_tiny_tokenizer(save_tiny_model(folder / "base", family, vocab_size=VOCAB + spare), template, special)
    rows = [{"prompt": f"{number}?", "completion": NEW[number % 2]} for number in range(12)]
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "<no>?"} for row in rows]
    for name, lines in {"train": rows[:8], "eval": rows[8:], "pairs": pairs}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    recipe = {
        "model": {"path": str(base), "dtype": "float32"},
        "data": {"train": "train.jsonl", "max_length": 64},
        "lora": {"rank": 4},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 2, "batch_size": 4},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def trained_logprobs(world, recipe, run, batch, *settings):
    with open_engine(world, plan_for(recipe, run.with_name("scratch"), *settings)) as engine:
        return torch.cat(engine.load(run).logprobs(batch))


def assert_every_reader_gives(adapter, logprobs, batch):
    """PEFT, a merged model in transformers, and the model that `lorafit chat` loads."""
    assert_gives(AutoPeftModelForCausalLM.from_pretrained(adapter), logprobs, batch=batch)
    export(adapter, "--merge", "--output", merged := adapter.with_name(f"{adapter.name}-merged"))
    assert_gives(base_model(merged), logprobs, batch=batch)
    speaker = ChatModel(open_trained(adapter), switches=True)
    speaker.decoder(adapted=True)
    assert_gives(speaker._model.module, logprobs, batch=batch)
    return merged


@pytest.mark.parametrize(
    ("family", "spare", "targets", "backend"),
    [
        (TIED, 0, "all-linear", "megatron"),
        (UNTIED, 1, "all-linear", "fsdp2"),  # one token fits, and one does not
        (TIED, 0, "all-linear,lm_head", "fsdp2"),
        (TIED, 5, "all-linear", "megatron"),
        (UNTIED, 5, "all-linear,embed_tokens", "megatron"),
    ],
)
def test_new_tokens_are_trained_and_every_reader_has_them(world, tmp_path, family, spare, targets, backend):
    recipe, settings = project(tmp_path, family, spare), [WORDS, f"lora.target_modules={targets}", f"backend={backend}"]
    run, batch = train_on(world, recipe, tmp_path / "run", *settings), random_batch(vocab=VOCAB + 2, lengths=[60] * 4)
    assert {VOCAB, VOCAB + 1} <= {token for datum in batch for token in datum.tokens.tolist()}
    logprobs = trained_logprobs(world, recipe, run, batch, WORDS)
    merged = assert_every_reader_gives(run / "adapter", logprobs, batch)
    for folder in (run / "adapter", merged):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode("<no>", add_special_tokens=False) == [VOCAB + 1]
        assert tokenizer.decode([VOCAB], skip_special_tokens=True) == "<yes>"
    config = json.loads((merged / "config.json").read_text())
    assert config["vocab_size"] == VOCAB + max(spare, 2)
    assert config["tie_word_embeddings"] == (family == TIED and "lm_head" not in targets)
    card = (run / "adapter/README.md").read_text()
    assert ("--enable-lora-embedding-modules" in card and "--tokenizer" in card) == (spare > 1)
    assert ("more tokens than the base has rows" in card) == (spare < 2)

    # The export is continued as the adapter that it was, and a further token may join it.
    more = [f"lora.from_adapter={run}", "model.new_tokens=<maybe>", f"backend={backend}"]
    with open_engine(world, plan_for(recipe, tmp_path / "next", *more)) as engine:
        continued = planned_adapter(engine)
        assert engine.tokenizer.convert_tokens_to_ids([*NEW, "<maybe>"]) == [VOCAB, VOCAB + 1, VOCAB + 2]
        assert [(site.tokens, site.new_tokens) for site in continued.spec.tables] == [
            ((VOCAB, VOCAB + 1, VOCAB + 2), (VOCAB + 2,))
        ] * 2
        assert [s.rank for s in continued.spec.tables] == [s.rank for s in find_checkpoint(run).spec.tables]
        ours, before = (torch.cat(each.logprobs(batch)) for each in (continued, engine.load(run)))
    # The new token takes a little probability from the others.
    assert (ours - logprobs).abs().max() < 0.1 and (before - logprobs).abs().max() < 0.1


@pytest.mark.parametrize("family", [TIED, UNTIED])
def test_a_new_token_starts_from_its_old_pieces_and_the_reference_has_it_too(world, tmp_path, family):
    recipe = project(tmp_path, family, spare=1)
    with open_engine(world, plan_for(recipe, tmp_path / "run", WORDS)) as engine:
        planned_adapter(engine).export(tmp_path / "start")
    export(tmp_path / "start", "--merge", "--output", tmp_path / "merged")
    base, merged = base_model(tmp_path / "base"), base_model(tmp_path / "merged")
    for number, text in enumerate(NEW, VOCAB):
        pieces = tiny_tokenizer().encode(text, add_special_tokens=False)
        for table in ("model.embed_tokens.weight", "lm_head.weight"):
            torch.testing.assert_close(merged.state_dict()[table][number], base.state_dict()[table][pieces].mean(0))
    run = train_on(world, recipe, tmp_path / "dpo", WORDS, "task=dpo", f"data.train={tmp_path}/pairs.jsonl")
    assert next(line["loss"] for line in read_metrics(run) if "loss" in line) == pytest.approx(math.log(2), abs=1e-5)


def test_a_run_with_new_tokens_resumes_and_is_compared_with_one_without(world, tmp_path):
    recipe, held_out = project(tmp_path, TIED), f"data.eval={tmp_path}/eval.jsonl"
    settings = [WORDS, held_out, "lora.target_modules=all-linear,lm_head", "train.steps=20", "optimizer.lr=0.004"]
    whole = train_on(world, recipe, tmp_path / "whole", *settings)
    steps = iter([False] * 3)
    parted = train_on(world, recipe, tmp_path / "parted", *settings, told_to_stop=lambda: next(steps, True))
    assert find_checkpoint(parted).step < 20
    with pytest.raises(InputError, match=r"model\.new_tokens"):
        train_on(world, recipe, parted, *settings, "model.new_tokens=[<yes>,<no>,<why>]", resume=True)
    train_on(world, recipe, parted, *settings, resume=True)
    ours, theirs = (load_file(run / "adapter/adapter_model.safetensors") for run in (whole, parted))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    plain = train_on(world, recipe, tmp_path / "plain", held_out)
    options = {"rewards": ["exact_match"], "overrides": ["eval.max_new_tokens=8"], "output": tmp_path / "answers"}
    scored_on(world, whole, plain, **options)
    answers = (tmp_path / "answers/answers.jsonl").read_text().splitlines()
    said = {(line["model"], line["completion"] in NEW) for line in map(json.loads, answers)}
    assert said == {("base", False), (str(whole), True), (str(plain), False)}


def test_tokens_that_the_rows_use_beyond_the_embedding_are_new_tokens(world, tmp_path):
    run = train_on(world, project(tmp_path, TIED, special=[*NEW, "<unused>"]), tmp_path / "run")
    checkpoint = find_checkpoint(run)
    assert checkpoint.config.model.new_tokens == NEW
    assert checkpoint.spec.tables[0].new_tokens == (VOCAB, VOCAB + 1, VOCAB + 2)
    assert AutoPeftModelForCausalLM.from_pretrained(run / "adapter").config.vocab_size == VOCAB + 3


def test_untrained_names_the_end_of_turn_that_a_default_run_replaces(world, tmp_path):
    template, ends = TEMPLATE.replace("eos_token", "'<end>'"), ["<end>", "<unused>"]
    recipe = project(tmp_path, UNTIED, spare=2, template=template, special=ends)
    weights = load_file(file := tmp_path / "base/model.safetensors")
    weights["lm_head.weight"][VOCAB:] = 0
    save_file(weights, file, {"format": "pt"})
    default = train_on(world, recipe, tmp_path / "default")
    assert Prompting.read(default / "adapter").replaced == {"<end>": SPECIAL[2]}
    assert not find_checkpoint(default).spec.tables

    run = train_on(world, recipe, tmp_path / "run", "lora.train_tokens=untrained")
    assert find_checkpoint(run).config.lora.train_tokens == ["<end>"]
    assert [site.tokens for site in find_checkpoint(run).spec.tables] == [(VOCAB,)] * 2
    later = train_on(world, recipe, tmp_path / "later", f"lora.from_adapter={run}")
    for prompting in (Prompting.read(each / "adapter") for each in (run, later)):
        assert VOCAB in prompting.stop_ids and not (prompting.replaced or prompting.untrained)


@pytest.mark.parametrize("merges", [True, False])
def test_the_transformers_sampler_serves_each_adapter_and_then_the_base(world, tmp_path, merges):
    """On a tied model: shared rows, then a head apart, then shared rows again."""
    recipe, prompt = project(tmp_path, TIED), [1, VOCAB, 20, VOCAB + 1]
    plan = plan_for(recipe, tmp_path / "run", WORDS)
    with open_engine(world, replace(plan, merge_lora=merges)) as engine:
        rows, apart = engine.adapter(rank=2), engine.adapter(rank=2, target_modules="lm_head,embed_tokens")
        for adapter in (rows, apart):
            adapter.forward_backward(random_batch(vocab=VOCAB + 2, lengths=[60] * 4))
            adapter.step(0.1)
        for policy in (rows, apart, rows, engine.base):
            [group] = policy.sample([prompt], n=4, max_tokens=6, stop=[])
            data = [Datum(prompt + each.tokens, [0] * len(prompt) + [1] * len(each.tokens)) for each in group]
            sampled = [value for each in group for value in each.logprobs]
            assert torch.cat(policy.logprobs(data)).tolist() == pytest.approx(sampled, abs=1e-4)


@pytest.mark.parametrize(("family", "backend"), [("qwen3_5", "megatron"), ("gemma3", "fsdp2")])
def test_a_decoder_inside_a_vision_model_takes_new_tokens_and_a_head(world, tmp_path, family, backend):
    base = save_tiny_tokenizer(save_published(tmp_path / "base", family))
    lora = {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}
    logprobs = save_step(world, base, tmp_path / "run", model={"new_tokens": NEW}, lora=lora, backend=backend)
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_gives(AutoPeftModel.from_pretrained(tmp_path / "adapter"), logprobs)
    export(tmp_path / "adapter", "--merge", "--output", tmp_path / "merged")
    assert_gives(published_model(tmp_path / "merged"), logprobs)


def test_grpo_on_two_ranks_samples_from_the_head_that_it_trains(two_ranks, tiny, tmp_path):
    settings = [WORDS, "lora.target_modules=all-linear,lm_head", "parallel.pipeline=2", "grpo.kl_coef=0.1"]
    lines = read_metrics(train_on(two_ranks, grpo.make_project(tmp_path, tiny(TIED)), tmp_path / "run", *settings))
    assert lines[0]["kl"] == pytest.approx(0, abs=1e-8) and lines[-1]["kl"] > grpo.FAR
    assert max(line["rollout_kl"] for line in lines) < grpo.KL_LIMIT


def test_a_sweep_starts_its_sampler_for_the_point_that_adapts_the_head(tiny, tmp_path):
    axes = [Axis.parse("lora={rank: 8},{rank: 2, target_modules: lm_head}")]
    flags, options = {"output_dir": str(tmp_path / "grid")}, Options(dry_run=True)
    plan = prepare(TrainingRequest("grpo", grpo.make_project(tmp_path, tiny(TIED)), (), flags, options, axes)).plan
    assert plan.settings.lora.rank == 8 and plan.unties


def save_theirs(folder, base, added=(), rows=None, saves="auto", **settings):
    """An adapter as PEFT's users make one. Returns the model."""
    model, tokenizer = base_model(base), AutoTokenizer.from_pretrained(base)
    torch.manual_seed(0)
    tokenizer.add_special_tokens({"extra_special_tokens": list(added)})
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]} | settings))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=saves)
    tokenizer.save_pretrained(folder)
    return model


GROWN = {"added": NEW, "rows": VOCAB + 2}
BY_MODULE = {"rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 6}, "alpha_pattern": {"v_proj": 11, "lm_head": 2}}
THEIRS = {
    "lora on both": {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
    "lora, tying ensured": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_rslora": True},
    "lora, grown": {"target_modules": ["lm_head", "embed_tokens"], **GROWN},
    "ranks and alphas": {"target_modules": ["q_proj", "k_proj", "v_proj", "up_proj", "gate_proj", "lm_head"]}
    | BY_MODULE,
    "rows": {"trainable_token_indices": [7, 3]},
    "rows apart": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 90]}, "use_dora": True},
    "new rows": {"trainable_token_indices": {"embed_tokens": [101, 102], "lm_head": [101, 102]}, **GROWN},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved and grown": {"modules_to_save": ["embed_tokens", "lm_head"], **GROWN},
    "saved embedding, grown": {"modules_to_save": ["embed_tokens"], **GROWN},
}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    return {family: project(tmp_path_factory.mktemp(family), family) for family in (TIED, UNTIED)}


@pytest.mark.parametrize("family", [TIED, UNTIED])
@pytest.mark.parametrize("kind", THEIRS)
def test_others_adapters_continue_chat_and_merge(world, recipes, tmp_path, kind, family):
    recipe, backend = recipes[family], f"backend={'fsdp2' if family == TIED else 'megatron'}"
    model = save_theirs(tmp_path / "theirs", recipe.with_name("base"), task_type="CAUSAL_LM", **THEIRS[kind])
    batch = random_batch(vocab=THEIRS[kind].get("rows", VOCAB), lengths=[60] * 4)
    with torch.no_grad():
        expected = reference_logprobs(model, batch)
    assert_every_reader_gives(tmp_path / "theirs", expected, batch)

    settings = [f"lora={{from_adapter: {tmp_path}/theirs, rank: 3}}", backend]
    with open_engine(world, plan_for(recipe, tmp_path / "run", *settings)) as engine:
        adapter = planned_adapter(engine)
        torch.testing.assert_close(torch.cat(adapter.logprobs(batch)), expected, rtol=0, atol=1e-4)
        assert bool(adapter.spec.saved_shapes()) == ("saved" in kind or "rows" in THEIRS[kind])
        adapter.forward_backward(batch)
        adapter.step(0.01)
        adapter.save(tmp_path / "saved")
        adapter.offload(tmp_path / "waiting")
        trained = torch.cat(adapter.copy().logprobs(batch))
        engine.load(tmp_path / "saved").export(tmp_path / "ours")
    assert (trained - expected).abs().max() > 0.01
    assert_gives(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours"), trained, batch=batch)
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "ours").get_vocab()
        == AutoTokenizer.from_pretrained(tmp_path / "theirs").get_vocab()
    )


def test_an_adapter_whose_spare_rows_were_cut_off_fits(world, tmp_path):
    """`resize_token_embeddings(len(tokenizer))` shrinks a model that has spare rows."""
    recipe = project(tmp_path, TIED, spare=3)
    saved = {"modules_to_save": ["embed_tokens", "lm_head"], "task_type": "CAUSAL_LM"}
    model = save_theirs(tmp_path / "theirs", tmp_path / "base", **saved, **GROWN)
    run = train_on(world, recipe, tmp_path / "run", f"lora={{from_adapter: {tmp_path}/theirs, rank: 3}}")
    export(run, "--merge", "--output", tmp_path / "merged")
    head = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").lm_head.weight
    assert len(head) == VOCAB + 3 and torch.equal(head[:-1], model.lm_head.modules_to_save["default"].weight)
    assert scored_on(world, tmp_path / "theirs", run, data=str(tmp_path / "eval.jsonl"))[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["lora.train_tokens=[yes]"], "put the token in quotes"),
        (["lora.train_tokens=abc"], "'abc' is 3 tokens. To add it, use model.new_tokens"),
        (["lora.train_tokens=untraind"], "Did you mean lora.train_tokens=untrained"),
        (["lora.train_tokens=101"], "lora.train_tokens: the model has rows for the tokens 0 to 100"),
        (["model.new_tokens=['']"], "model.new_tokens"),
        (["lora.target_modules=lm_head", "lora.dora=true"], "lora.dora: lm_head cannot take DoRA"),
        (["lora.target_modules=lm_heads"], "Did you mean lm_head"),
    ],
)
def test_what_cannot_work_is_refused_by_its_key(recipes, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        plan_for(recipes[TIED], tmp_path, *settings)


def test_new_tokens_that_no_row_has_are_named(recipes, tmp_path, caplog):
    def prepared(tokens):
        flags = {"output_dir": str(tmp_path / "run")}
        return prepare(TrainingRequest("sft", recipes[TIED], [f"model.new_tokens={tokens}"], flags))

    with pytest.raises(InputError, match="no training row has '<yes>,<no>'"):
        prepared("<yes>,<no>")
    prepared("[<yes>, <yes>, <noo>, a]")
    assert "no training row has '<noo>', so" in caplog.text


def test_an_engine_refuses_an_adapter_with_more_tokens_and_wrong_targets(world, recipes, tmp_path):
    save_theirs(tmp_path / "theirs", recipes[TIED].with_name("base"), **THEIRS["new rows"])
    with open_engine(world, plan_for(recipes[TIED], tmp_path / "run")) as engine:
        with pytest.raises(InputError, match=r"model\.vocab_size=103"):
            engine.adapter(from_adapter=str(tmp_path / "theirs"))
        adapter, two = engine.adapter(rank=2), Datum([1, 2], targets=[[0, 0], [3, 4]])
        with pytest.raises(InputError, match=r"data\[0\]\.targets: has the token 101"):
            adapter.logprobs([Datum([1, 2], targets=[0, VOCAB])])
        with pytest.raises(InputError, match="as many `targets`"):
            adapter.logprobs([two, Datum([1, 2])])
        with pytest.raises(InputError, match="the loss policy takes one for each position"):
            adapter.forward_backward([two], "policy")
        with pytest.raises(InputError, match="k: 102 is above"):
            adapter.top_logprobs([two], k=VOCAB + 1)
        [(tokens, logprobs)] = adapter.top_logprobs([two], k=3)
        best = Datum([1, 2], targets=[[0] * 3, tokens[0].tolist()])
        torch.testing.assert_close(adapter.logprobs([best])[0], logprobs)
        result = adapter.forward_backward([best], lambda values: -values[0][0, 1], keep_logprobs=True)
        assert result.loss == pytest.approx(-logprobs[0, 1].item()) and result.logprobs[0].shape == (1, 3)


@pytest.mark.parametrize("family", ["llama3", "llama"], ids=["tied", "untied"])
def test_llama_cpp_takes_the_tables_and_new_tokens_unmerged(world, tmp_path, family):
    gguf = pytest.importorskip("gguf")
    from tests.adapters.llama_cpp import llama_logprobs, program, write_base

    program("llama-results")
    plain = {"vocab_size": VOCAB + 3, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    base = save_tiny_tokenizer(save_tiny_model(tmp_path / "base", family, **plain))
    lora = {"target_modules": ["all-linear", "lm_head", "embed_tokens"], "train_tokens": ["a"]}
    save_step(world, base, tmp_path / "run", model={"new_tokens": NEW}, lora=lora)
    assert "--enable-lora-embedding-modules" in export(tmp_path / "run", "--output", tmp_path / "peft")
    command = [tmp_path / "run", "--output", tmp_path / "gguf", "--format", "gguf"]
    assert "--base-gguf" in export(*command, status=2)
    printed = export(*command, "--base-gguf", write_base(base, tmp_path / "base.gguf"))
    _, _, model, _, adapter, *_ = next(shlex.split(line) for line in printed.splitlines() if "llama-server" in line)
    assert "output.weight" in [each.name for each in gguf.GGUFReader(model).tensors]
    tokens, logprobs = llama_logprobs(tmp_path / "gguf/base.gguf", "a<yes>bc<no>da", "--lora", adapter)
    assert tokens.tolist() == AutoTokenizer.from_pretrained(tmp_path / "peft").encode("a<yes>bc<no>da")
    with torch.no_grad():
        expected = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")(input_ids=tokens[None]).logits[0]
    torch.testing.assert_close(logprobs, expected.log_softmax(-1), rtol=0, atol=1e-4)
