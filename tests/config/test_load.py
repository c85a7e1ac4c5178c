import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafit.config.engine import EngineSettings
from lorafit.config.explain import known_keys
from lorafit.config.load import load_config
from lorafit.config.schema import Config
from lorafit.config.yaml_text import dump_yaml, parse_yaml
from lorafit.errors import InputError
from scripts.write_config_reference import generated_files

RECIPE = "model:\n  path: org/model\ndata:\n  train: rows.jsonl\noptimizer:\n  lr: 1e-4  # é\n"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/rows.jsonl").touch()
    (tmp_path / "recipes/first.yaml").write_text(RECIPE, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "recipes/first.yaml"


def problems(*arguments):
    with pytest.raises(InputError) as refusal:
        load_config(*arguments)
    return refusal.value.problems


def test_flags_beat_overrides_which_beat_the_recipe_which_beats_the_defaults(recipe):
    config = load_config(recipe, ["optimizer={eps: 1e-6}", "model.path=b", "lora.rank=010"], {"model.path": "007"})
    assert (config.optimizer.lr, config.optimizer.eps, config.optimizer.clip) == (1e-4, 1e-6, 1.0)
    assert (config.model.path, config.lora.rank) == ("007", 10)


def test_a_path_is_relative_to_where_it_was_written(recipe, tmp_path):
    (tmp_path / "rows.jsonl").touch()
    config = load_config(recipe.relative_to(tmp_path), ["data.eval=rows.jsonl"])
    assert config.data.train == str(tmp_path / "recipes/rows.jsonl")
    assert config.data.eval == str(tmp_path / "rows.jsonl")
    assert (config.model.path, config.output_dir) == ("org/model", str(tmp_path / "runs/first"))


@pytest.mark.parametrize(
    "content",
    [RECIPE.encode("utf-8-sig"), RECIPE.encode("utf-16"), RECIPE.replace("\n", "\r\n").encode(),
     f"---\n\n{RECIPE}\nlora:\n".encode(), RECIPE.replace("1e-4", '"0.0001"').encode()],
    ids=["BOM", "UTF-16", "CRLF", "empty section", "quoted number"],
)  # fmt: skip
def test_a_recipe_saved_another_way_means_the_same(recipe, content):
    clean = load_config(recipe)
    recipe.write_bytes(content)
    assert load_config(recipe) == clean


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
UNREADABLE = {
    "repeated key": (RECIPE + "  lr: 2e-4\n", "line 7: lr is already set on line 6"),
    "tab": ("model:\n\tpath: x\n", "indent with spaces"),
    "no-break space": ("task:\xa0sft\n" + RECIPE, "no-break spaces"),
    "code fence": (f"```yaml\n{RECIPE}```\n", "remove the ``` lines"),
    "python tag": ("model: !!python/name:os.getcwd ''\n", "line 1: the tag"),
    "alias bomb": (ALIAS_BOMB, "more than 10,000 values"),
    "aliases of a long text": (
        f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 5000}]\n",
        "line 2: more than 4,000,000 characters",
    ),
    "aliases of a long key": (f"a: &a {{{'x' * 1000}: 1}}\nb: [{'*a, ' * 4500}]\n", "more than 4,000,000 characters"),
    "alias of itself": ("model: &m {path: *m}\n", "inside its own anchor"),
    "deep nesting": ("model: " + "[" * 100_000, "levels deep"),
    "huge": ("#" * 2_000_000, "at most 1 MiB"),
    "data file": ('[{"text": "a"}]', "--data"),
    "not UTF-8": (RECIPE.encode("latin-1"), "save it as UTF-8"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_recipe_is_refused_with_the_cause(recipe, name):
    content, cause = UNREADABLE[name]
    recipe.write_bytes(content.encode() if isinstance(content, str) else content)
    (problem,) = problems(recipe)
    assert problem.startswith(str(recipe)) and cause in problem


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rnak=4", "lora.rnak: unknown key; did you mean lora.rank?"),
        ("train.lr=1", "train.lr: unknown key; did you mean optimizer.lr?"),
        ("Train.steps=1", "Train: unknown key; did you mean train?"),
        ("train.steps=yes", "train.steps: should be a number, not true"),
        ("train.steps=2.5", "train.steps: should be a whole number, not 2.5"),
        ("optimizer.lr=0,001", "optimizer.lr: should be a number, not '0,001'"),
        ("optimizer.lr=nan", "optimizer.lr: should be a finite number"),
        ("optimizer.clip=None", "write null"),
        ("optimizer.schedule=Cosine", "did you mean cosine?"),
        ("recompute.method=block", "recompute.method: has no effect"),
        ("grpo.group_size=4", "grpo: has no effect on SFT"),
        ("lora=8", "lora: should be a section"),
        ("model.chat_template=chatml.jinja", "chatml.jinja does not exist"),
        ("model.enable_gradient_checkpointing=true", "recompute.granularity"),
        ("actor_rollout_ref.model.lora.rank=8", "lora.rank"),
    ],
)
def test_a_faulty_setting_gets_one_message_with_its_key_and_the_fix(recipe, override, message):
    (problem,) = problems(recipe, [override], {"task": "sft"})
    assert message in problem


def test_a_flag_does_not_silently_drop_a_setting_under_its_key(recipe):
    assert "data.train.path" in problems(recipe, ["data.train.split=test"], {"data.train": "org/rows"})[0]


def test_the_task_is_implied_but_not_overruled(recipe):
    assert load_config(recipe, ["grpo.group_size=4"]).task == "grpo"
    recipe.write_text(RECIPE + "task: grpo\n", encoding="utf-8")
    assert problems(recipe, [], {"task": "sft"})[0].startswith("task: is 'grpo'")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8) | st.sampled_from(["1e-4", "010", "2024-01-02", "1:30", "no", "0x1F", "auto", "~"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abpath", max_size=4), inner, max_size=3),
    max_leaves=5,
)  # fmt: skip


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(VALUES)
def test_what_is_saved_reads_back_the_same_here_and_in_plain_yaml(value):
    assert parse_yaml(dump_yaml(value), "saved") == yaml.safe_load(dump_yaml(value)) == value


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.sampled_from(list(known_keys())), VALUES)
def test_any_value_for_any_key_is_taken_or_refused_by_name(key, value):
    try:
        load_config(None, ["model.path=org/model", "data.train=org/rows", f"{key}={dump_yaml(value)}"])
    except InputError as refusal:
        assert key.partition(".")[0] in str(refusal)


def test_a_recipe_and_an_engine_have_the_same_defaults():
    config = Config(model={"path": "a/b"}, data={"train": "c/d"}, output_dir=".")
    assert config.engine_settings().model_dump() == EngineSettings(model=config.model).model_dump()


def test_the_reference_and_the_editors_schema_are_current():
    for path, text in generated_files().items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/write_config_reference.py"


def test_a_misspelled_task_is_not_taken_for_sft():
    with pytest.raises(InputError, match="did you mean grpo") as caught:
        load_config(None, ["task=GRPO", "grpo.reward=gsm8k", "model.path=a/b", "data.train=c/d"])
    assert len(caught.value.problems) == 1
