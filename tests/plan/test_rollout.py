"""What validate-config says about a GRPO recipe."""

import subprocess
import sys
from pathlib import Path

import pytest

from lorafit.api.planning import plan_recipe
from lorafit.config.load import load_config
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.plan import planner, rollout
from tests.commands import invoke

SHAPES = Path(__file__).parent.parent / "shapes"
MODEL = SHAPES / "Qwen3-0.6B"
OUTSIDE = "rollout.colocate=false rollout.server_url=http://127.0.0.1:1"


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "1+1", "answer": 2}\n')
    (tmp_path / "mine.py").write_text("raise SystemExit('never run')\ndef score(completion, **_): ...\n")
    (tmp_path / "broken.py").write_text("def score(:\n")
    (tmp_path / "recipe.yaml").write_text(
        f"task: grpo\nmodel: {{path: {MODEL}}}\ndata: {{train: rows.jsonl}}\n"
        "grpo: {reward: [gsm8k, mine.py:score]}\nrollout: {engine: vllm}\n"
    )
    return tmp_path / "recipe.yaml"


def plan(recipe, words, ranks=1):
    return plan_recipe(load_config(recipe, words.split()), ranks, gpu_memory=80)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rollout.server_url=http://127.0.0.1:1", "rollout.colocate: the servers at rollout.server_url"),
        ("rollout.colocate=false rollout.server_url=127.0.0.1:1", "rollout.server_url: write each server as http://"),
        ("rollout.colocate=false rollout.gpus=3 rollout.tensor=2", "rollout.gpus: 3 must be a multiple"),
        ("rollout.tensor=2", "rollout.tensor: 2 must divide the 1 GPUs"),
        ("rollout.colocate=false rollout.tensor=3", "16 heads .* Use one of 1, 2, 4, 8, 16"),
        ("rollout.merge_lora=false lora.rank=513", "lora.rank: 513 is above vLLM's limit of 512"),
        ("rollout.merge_lora=false lora.dora=true", "lora.dora: .*rollout.merge_lora=true"),
        ("grpo.group_size=1", "grpo.group_size: .*2 or more"),
        ("lora.dropout=0.1", "lora.dropout: .*Set it to 0"),
        ("rollout.colocate=false rollout.overlap=true grpo.steps_per_rollout=2", "Choose one"),
        ("rollout.gpus=2", "rollout.gpus: a colocated"),
        ("rollout.max_new_tokens=2048", "no room for a prompt"),
        ("rollout.vllm_args.enable-lora=true", "rollout.vllm_args.enable_lora: lorafit sets this"),
        ("rollout.engine=transformers rollout.colocate=false rollout.gpus=2", "rollout.gpus: is for vLLM"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("data.max_length=40961", "data.max_length: vLLM samples only within the 40960 positions"),
        (f"{OUTSIDE} model.quantize=nf4 rollout.merge_lora=false", "model.quantize: .*would sample the unquantised"),
        ("grpo.reward=null", "grpo.reward: is required"),
        ("grpo.reward=GSM8K", "did you mean gsm8k"),
        ("grpo.reward=mine.py", "file.py:function"),
        ("grpo.reward=gone.py:score", "gone.py does not exist"),
        ("grpo.reward=mine.py:scor", "has no function scor. It defines score"),
        ("grpo.reward=broken.py:score", "broken.py, line 1"),
    ],
)
def test_refusals(recipe, monkeypatch, words, message):
    monkeypatch.chdir(recipe.parent)
    with pytest.raises(InputError, match=message):
        plan(recipe, words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{OUTSIDE} rollout.merge_lora=true", "overwrites the base weights"),
        (f"{OUTSIDE} rollout.merge_lora=false rollout.sync_dir=/shared", "/shared must be shared storage"),
        ("rollout.colocate=false rollout.merge_lora=false", "sync_dir must be shared storage"),
        (f"{OUTSIDE} rollout.tensor=2", "rollout.tensor has no effect"),
        ("rollout.sync_dir=/shared", "rollout.sync_dir has no effect"),
        ("grpo.clip_high=0.3", "no effect with grpo.steps_per_rollout=1"),
    ],
)
def test_warnings(recipe, words, message):
    assert message in " ".join(plan(recipe, words).warnings)


@pytest.mark.parametrize("words", ["", "lora.rank=600 lora.dora=true", "rollout.merge_lora=false lora.rank=20"])
def test_sound_recipes_get_no_warning(recipe, words):
    assert plan(recipe, words).warnings == ()


def test_vllms_tensor_size_is_its_own(recipe):
    assert plan(recipe, "parallel.tensor=2 rollout.tensor=4", ranks=8).layout.data == 4


@pytest.mark.parametrize(("ranks", "theirs", "fits"), [(6, 2, True), (7, 2, False), (1, 8, False)])
def test_a_split_must_leave_both_sides_their_gpus(recipe, ranks, theirs, fits):
    split = plan(recipe, f"rollout.colocate=false rollout.gpus={theirs}", ranks)
    assert any(rollout.rollout_problems(split, read_config(str(MODEL)), gpus=8)) != fits


@pytest.mark.parametrize(
    "word", ["rollout.server_url=http://me:SECRET@127.0.0.1:1", "rollout.vllm_args.api-key=SECRET"]
)
def test_a_key_in_the_recipe_is_refused_and_not_shown(recipe, word):
    result = invoke("validate-config", recipe, "rollout.colocate=false", word)
    assert result.exit_code == 2
    assert "VLLM_API_KEY" in result.output
    assert "SECRET" not in result.output


@pytest.mark.parametrize(
    ("installed", "words", "engine"),
    [
        (None, [], "transformers"),
        ("vllm", [], "vllm"),
        (None, ["rollout.colocate=false"], "transformers"),
        (None, ["rollout.colocate=false", "rollout.gpus=2"], "vllm"),
        (None, ["rollout.tensor=1"], "transformers"),  # as every stored run of 0.1.0 has it
        ("vllm", [f"model.path={SHAPES / 'Mixtral-8x7B'}"], "transformers"),  # whose experts it cannot update on a CPU
    ],
)
def test_auto_takes_vllm_where_it_is_installed_or_needed(recipe, monkeypatch, installed, words, engine):
    monkeypatch.setattr(rollout, "vllm_executable", lambda _: installed)
    monkeypatch.setattr(planner, "find_gpus", list)
    assert plan_recipe(load_config(recipe, ["rollout.engine=auto", *words]), 1).sampler == engine


@pytest.mark.parametrize(
    ("words", "merges"),
    [("", True), (OUTSIDE, False), (f"{OUTSIDE} lora.dora=true", True), (f"{OUTSIDE} model.quantize=nf4", True)],
)
def test_auto_merges_into_an_outside_server_only_what_cannot_go_as_an_adapter(recipe, words, merges):
    assert plan(recipe, words).merge_lora == merges


@pytest.mark.parametrize("words", ["rollout.merge_lora=true", "model.quantize=nf4"])
def test_vllm_cannot_be_given_other_weights_for_a_quantised_checkpoint(recipe, words):
    settings = f"model.path={SHAPES / 'gpt-oss-20b'} {words}"
    with pytest.raises(InputError, match=f"{words.partition('=')[0]}: vLLM"):
        plan(recipe, settings)
    assert plan(recipe, f"{settings} rollout.engine=transformers").merge_lora


def test_it_needs_no_vllm_no_torch_and_no_server(recipe):
    command = [sys.executable, "-X", "importtime", "-m", "lorafit", "validate-config", recipe, *OUTSIDE.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert not {line.rpartition(" ")[2] for line in done.stderr.splitlines()} & {"torch", "vllm", "httpx"}
