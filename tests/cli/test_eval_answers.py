"""`lorafit eval --reward`, `eval.reward` and chains, on a task that a tiny model learns: a word's first letter."""

import json
import os
import random
import re
import shutil
import subprocess
import time
import tracemalloc
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import lorafit
from lorafit.api.train import TrainingRequest, prepare
from lorafit.config.load import load_config
from lorafit.errors import InputError, RunError
from lorafit.rl import grading
from lorafit.runs.checkpoint import best_checkpoint
from lorafit.runs.comparison import verdicts
from lorafit.runs.events import Stepped
from lorafit.runs.report import report_page
from lorafit.runs.score import Result
from lorafit.sampling.transformers_model import LoadedAdapter
from lorafit.sampling.transformers_sampler import TransformersSampler
from tests import grpo
from tests.cli.test_chat import generated, turns
from tests.commands import invoke, make_project, read_metrics, train_here
from tests.engines import scored_on
from tests.reference import base_model
from tests.runs.test_report import CHROMIUM, HOSTILE, Page

TEAMS = {"a": "A", "b": "B", "c": "C"}
SETTINGS = ["lora.rank=8", "optimizer.lr=1e-2", "train.batch_size=16", "train.steps=30", "train.eval_every=10"]
SHORT = "eval.max_new_tokens=6"
REWARDS = f"""\
def noted(completion, answer):
    return {{"score": float(completion == answer), "length": len(completion), "why": {HOSTILE!r}}}

def parses(completion):
    return float(["A", "B", "C"].index(completion) >= 0)

def broken(completion):
    return undefined

def long(completion):
    return {{"score": 1.0, "why": completion * 4000}}
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def tickets(count, seed, teams=TEAMS):
    rng = random.Random(seed)
    letters = [list(teams)[number % 3] for number in range(count)]
    return [
        {"prompt": f"{rng.randrange(1000):03}{each * 3}", "completion": teams[each], "category": each}
        for each in letters
    ]


@pytest.fixture(scope="module")
def chain(world, tiny, tmp_path_factory):
    """`first` and `twin` differ in their seed. `second` continues `first` on rows that swap two teams."""
    folder = tmp_path_factory.mktemp("chain")
    recipe = make_project(folder, tiny("qwen3"))
    write_rows(folder / "train.jsonl", tickets(96, 0))
    held_out = write_rows(folder / "eval.jsonl", tickets(24, 1))
    wrong = write_rows(folder / "wrong.jsonl", tickets(96, 2, {"a": "B", "b": "A", "c": "C"}))
    (folder / "rewards.py").write_text(REWARDS)
    graded = [*SETTINGS, f"data.eval={held_out}", "eval.reward=exact_match", SHORT]
    first = train_here(world, recipe, folder / "first", *graded)
    twin = train_here(world, recipe, folder / "twin", *graded, "train.seed=1", "lora.type=fused")
    second = train_here(
        world, recipe, folder / "second", *SETTINGS, "lora.alpha=8", f"data.train={wrong}", f"lora.from_adapter={first}"
    )
    return SimpleNamespace(
        folder=folder, recipe=recipe, rows=held_out, first=first, twin=twin, second=second, graded=graded
    )


@pytest.fixture(scope="module")
def scored(world, chain):
    """One call on a chain, a twin with a template of its own, and an adapter that PEFT wrote."""
    torch.manual_seed(0)
    theirs = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(base_model(chain.folder / "model"), theirs).save_pretrained(chain.folder / "peft")
    styled = shutil.copytree(chain.twin / "adapter", chain.folder / "styled")
    (styled / "chat_template.jinja").write_text("Be brief." + (styled / "chat_template.jinja").read_text())
    targets = [chain.first, chain.twin, chain.second, chain.folder / "peft", styled]
    options = {"data": chain.rows, "rewards": [f"{chain.folder}/rewards.py:noted"], "by": "Category"}
    result, record = scored_on(world, *targets, overrides=[SHORT], output=chain.folder / "out", **options)
    return SimpleNamespace(
        result=result, record=record, targets=targets, lines=read_rows(chain.folder / "out/answers.jsonl")
    )


def test_greedy_answers_and_scores_are_those_of_transformers_with_peft(chain, scored):
    rows, folder = tickets(24, 1), chain.folder / "model"
    assert [model.name for model in scored.result.models] == ["base", *map(str, scored.targets)]
    for name in ("base", *scored.targets):
        model, tokenizer = base_model(folder), folder
        if name != "base":
            adapter = name / "adapter" if (name / "adapter").exists() else name
            model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            tokenizer = adapter if (adapter / "tokenizer.json").exists() else folder
        expected = [generated(model, tokenizer, turns(row["prompt"]), limit=6) for row in rows]
        lines = [line for line in scored.lines if line["model"] == str(name)]
        assert [(line["prompt"], line["completion"]) for line in lines] == [
            (row["prompt"], text) for row, text in zip(rows, expected, strict=True)
        ]
        right = [text == row["completion"] for row, text in zip(rows, expected, strict=True)]
        assert [line["reward"] for line in lines] == right
        assert scored.result[str(name)].scores["reward"].mean == pytest.approx(fmean(right))
        assert scored.result[str(name)].scores["reward/noted/length"].mean == pytest.approx(fmean(map(len, expected)))
    assert scored.lines[0]["notes"] == {"noted/why": HOSTILE}
    assert scored.result["base"].truncated_fraction > 0.5 and scored.result[str(chain.first)].truncated_fraction == 0


def test_a_stage_that_learnt_wrong_answers_is_worse_and_another_seed_is_not_different(chain, scored):
    first, twin, second = (scored.result[str(each)] for each in (chain.first, chain.twin, chain.second))
    assert first.differences["base"].verdict == "better"
    assert twin.differences[first.name].verdict == "within noise"
    assert (second.parent, second.previous) == (first.name, twin.name)
    assert (second.nearest.verdict, second.nearest.fixed, second.nearest.broken) == ("worse", 0, 16)
    assert f"{second.name} is worse than {first.name}, which it continued, beyond noise" in " ".join(
        verdicts(scored.result)
    )
    assert second.confusion["A"] == {"A": 0, "B": 8, "C": 0, "(other)": 0}
    assert {value: part[second.name].scores["reward"].mean for value, part in scored.result.by.items()} == {
        "a": 0,
        "b": 0,
        "c": 1,
    }
    broken = [each for each in scored.result.changes if (each.model, each.kind) == (second.name, "broken")]
    assert [(each.before, each.after, each.wanted) for each in broken] == [("A", "B", "A"), ("B", "A", "B")]
    assert scored.record["metric"] == "reward" and len(scored.record["models"]) == 6


@pytest.mark.skipif(grpo.VLLM_DTYPE != "float32", reason="rounding changes greedy answers")
def test_vllm_gives_the_same_answers(world, chain, scored, vllm, tmp_path):
    words = [SHORT, f"rollout.executable={vllm}"]
    scored_on(world, *scored.targets, overrides=words, data=chain.rows, rewards=["exact_match"], output=tmp_path)
    ours = read_rows(tmp_path / "answers.jsonl")
    assert [line["completion"] for line in ours] == [line["completion"] for line in scored.lines]


def test_the_command_adds_the_parent_and_leads_with_words(chain, monkeypatch):
    monkeypatch.chdir(chain.folder)
    result = invoke("eval", "second", "--data", "eval.jsonl", "--reward", "exact_match", SHORT, "--by", "category")
    assert result.exit_code == 0, result.output
    assert re.search(r"second +0.3333 ± 0.0983 +\+0.3333 ± 0.0983 \* +-0.6667 ± 0.0983 \* +0%", result.output)
    assert result.output.rstrip().endswith(
        "is worse than first, which it continued, beyond noise: reward -0.6667 ± 0.0983; rows fixed 0, broken 16."
    )
    assert "Broken by second, since first" in result.output and "category = c (8 rows)" in result.output


def test_from_python_with_a_function_and_rows_in_memory(chain):
    def is_capital(completion):
        return float(completion.isupper())

    rows = [{"prompt": "123aaa"}, {"prompt": "123bbb"}]
    result = lorafit.evaluate(chain.first, data=rows, reward=is_capital, eval={"max_new_tokens": 2})
    assert result[str(chain.first)].scores["reward"].mean == 1 and result.rows["reward"] == 2


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_the_filters_work_and_text_stays_text(chain, scored, tmp_path):
    """A page beside the report clicks its buttons, since the report itself allows no script."""
    shutil.copy(chain.folder / "out/report.html", tmp_path)
    pairs = [(model.name, other) for model in scored.result.models for other in model.differences]
    pair = f"pair-{pairs.index((str(chain.second), str(chain.first)))}"
    (tmp_path / "driver.html").write_text(f"""<iframe src="report.html" onload="
        const page = this.contentDocument, counts = [];
        for (const id of ['all', '{pair}', 'broken', 'fixed', 'start']) {{
            page.getElementById(id).click();
            counts.push([...page.querySelectorAll('article')].filter(each => each.offsetHeight).length);
        }}
        const found = [counts, page.title, page.querySelector('.note').textContent, page.images.length];
        document.body.innerHTML = '<p class=found></p>';
        document.querySelector('p').textContent = JSON.stringify(found);"></iframe>""")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    command = [CHROMIUM, "--headless", "--disable-gpu", *quiet, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command += ["--allow-file-access-from-files", *["--no-sandbox"] * (os.geteuid() == 0)]
    built = subprocess.run([*command, (tmp_path / "driver.html").as_uri()], capture_output=True, text=True, timeout=120)
    [found] = Page(built.stdout).texts["found"]
    assert json.loads(found) == [[24, 24, 16, 0, 24], "lorafit eval", f"noted/why: {HOSTILE}", 0]


def test_a_run_logs_its_reward_and_eval_repeats_it_beside_the_loss(world, chain):
    lines, result = read_metrics(chain.first), Result.model_validate_json((chain.first / "result.json").read_text())
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert [line["step"] for line in lines if "eval_reward" in line and "eval_loss" in line] == [10, 20, 30]
    assert result.verdict.endswith(
        "better, beyond noise. Held-out accuracy: 0 of 24 (0%) before, 24 of 24 (100%) after."
    )
    rewards = {line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line}
    assert best_checkpoint(chain.first / "checkpoints").step == max(rewards, key=rewards.get)
    assert "| eval_reward | 1 | 0 |" in (chain.first / "adapter/README.md").read_text()
    _, record = scored_on(world, chain.first)
    assert (record["metric"], record["adapter"]["mean"]) == ("loss", pytest.approx(lines[-1]["eval_loss"], abs=1e-5))
    assert [(each["metric"], each["adapter"]["mean"]) for each in record["more"]] == [("reward", 1)]


def test_the_reward_and_not_the_loss_ends_a_run_and_chooses_its_step(world, chain, tmp_path):
    never = ["eval.reward={name: regex, args: {pattern: never}}", "train.patience=1", "lora.dropout=0.1"]
    run = train_here(world, chain.recipe, tmp_path, *chain.graded, *never, "train.eval_every=2", "eval.rows=3")
    losses = [line["eval_loss"] for line in read_metrics(run) if "eval_loss" in line]
    assert len(losses) == 2 and losses[1] < losses[0]
    assert json.loads((run / "result.json").read_text())["step"] == 2


def test_a_resume_may_add_the_reward_and_answering_changes_no_step(world, chain, tmp_path):
    events = []
    stop = {"show": events.append, "told_to_stop": lambda: sum(isinstance(each, Stepped) for each in events) == 10}
    train_here(world, chain.recipe, tmp_path, *chain.graded[:-2], **stop)
    lines = read_metrics(train_here(world, chain.recipe, tmp_path, *chain.graded, resume=True))
    assert [line["loss"] for line in lines] == [line["loss"] for line in read_metrics(chain.first)]
    assert best_checkpoint(tmp_path / "checkpoints").manifest.evaluation.metric == "eval_reward"


def shaped(task, row, number):
    asked, right = [{"role": "user", "content": row["prompt"]}], row["completion"]
    if task == "dpo":
        return {"prompt": row["prompt"], "chosen": right, "rejected": "X"}
    if task == "kto":
        return {"prompt": row["prompt"], "completion": right if number % 2 else "X", "label": number % 2}
    # A row that SFT drops, and a prompt reader would keep, must not shift the split.
    reply = [{"role": "assistant", "content": right if number % 5 else right * 100}]
    return {"prompt": asked, "completion": reply} if number % 2 else {"messages": asked + reply}


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
def test_only_rows_that_were_held_out_are_answered_each_against_its_good_reply(chain, task, tmp_path):
    rows = tickets(60, 3)
    file = write_rows(tmp_path / "rows.jsonl", [shaped(task, row, number) for number, row in enumerate(rows)])
    words = [f"data.train={file}", "data.eval_fraction=0.3", "data.truncate=false", "eval.reward=f1"]
    read = prepare(TrainingRequest(task, chain.recipe, words, {"output_dir": str(tmp_path / "run")})).trials[0].rows
    tokenizer, wanted = read.splits.renderer.tokenizer, {row["prompt"]: row["completion"] for row in rows}
    data = [
        getattr(each, "chosen", getattr(each, "datum", each))
        for each in read.splits.eval
        if getattr(each, "desirable", True)
    ]
    assert [each.text for each in read.prompts] == [
        re.search(r"\d{3}[abc]{3}", tokenizer.decode(each.tokens))[0] for each in data
    ]
    assert len(data) > 4 and all(each.columns["answer"] == wanted[each.text] for each in read.prompts)


def test_a_long_reference_raises_the_limit(chain, tmp_path):
    reply = {"role": "assistant", "content": "A", "reasoning_content": "x" * 400}
    file = write_rows(tmp_path / "long.jsonl", [{"messages": [{"role": "user", "content": "1"}, reply]}])
    words = [f"data.eval={file}", "data.max_length=auto", "data.allow_omissions=true", "eval.reward=f1"]
    config = prepare(TrainingRequest("sft", chain.recipe, words, {"output_dir": str(tmp_path / "run")})).config
    assert 800 <= config.eval.max_new_tokens < 820


def test_several_samples_give_the_mean_and_pass_at_k(world, chain, tmp_path):
    words = [SHORT, "eval.samples=4", "eval.temperature=0.6", "eval.rows=8"]
    result, _ = scored_on(world, chain.first, overrides=words, rewards=["exact_match"], output=tmp_path)
    lines = [line for line in read_rows(tmp_path / "answers.jsonl") if line["model"] != "base"]
    groups = [[line["reward"] for line in lines if line["row"] == row] for row in range(8)]
    assert any(0 < sum(group) < 4 for group in groups)
    for name, k in {"reward": 1, "pass@2": 2, "pass@4": 4}.items():
        expected = fmean(max(tries) for group in groups for tries in combinations(group, k))
        assert result[str(chain.first)].scores[name].mean == pytest.approx(expected)


def test_an_environment_scores_after_sft(world, chain):
    words = [*grpo.multi_turn(chain.folder), SHORT, "eval.reward=null", "eval.rows=4"]
    result, _ = scored_on(world, chain.first, overrides=words, output=chain.folder / "episodes")
    assert {line["turns"] for line in read_rows(chain.folder / "episodes/answers.jsonl")} == {3}
    assert result.metric == "reward"


def test_answers_that_crash_a_reward_score_nothing_and_a_reward_that_always_crashes_is_an_error(world, chain):
    result, _ = scored_on(world, chain.first, overrides=[SHORT], rewards=[f"{chain.folder}/rewards.py:parses"])
    assert [model.scores["reward"].mean for model in result.models] == [0, 1]
    assert "score 0 or are left out: 24 of base's." in verdicts(result)[0]
    with pytest.raises(RunError, match="every row: broken raised NameError"):
        scored_on(world, chain.first, overrides=[SHORT], rewards=[f"{chain.folder}/rewards.py:broken"])


def test_several_adapters_answer_in_the_same_batches(world, chain, monkeypatch):
    """The first forward pass waits until every model has sent its prompts."""
    use, together = TransformersSampler._use, []

    def watched(self, jobs):
        deadline = time.monotonic() + 30
        while not together and len({job.version for job in [*self._answers]}) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        together.append(len({job.version for job in jobs}))
        use(self, jobs)

    def rewards(*words):
        options = {"overrides": [SHORT, "eval.rows=4", *words], "rewards": ["exact_match"]}
        result, _ = scored_on(world, chain.first, chain.second, **options)
        return [model.scores["reward"].mean for model in result.models]

    in_turn = rewards("rollout.merge_lora=true")
    monkeypatch.setattr(TransformersSampler, "_use", watched)
    assert rewards() == in_turn and max(together) > 1


def test_a_sampler_that_ignores_the_adapter_is_caught(world, chain, monkeypatch):
    monkeypatch.setattr(
        TransformersSampler,
        "sync",
        lambda self, spec, weights, version: self._adapters.update({version: LoadedAdapter()}),
    )
    with pytest.raises(RunError, match="its answers are not this model's"):
        scored_on(world, chain.first, overrides=[SHORT], rewards=["exact_match"])


def test_memory_does_not_grow_with_the_answers(world, chain, tmp_path, monkeypatch):
    """Each answer carries a note of 4,000 characters, so keeping 480 more would take 2 MB."""
    monkeypatch.setattr(grading, "EPISODES_AT_ONCE", 20)
    peaks, options = [], {"overrides": ["eval.max_new_tokens=1"], "rewards": [f"{chain.folder}/rewards.py:long"]}
    for count in (60, 300):
        rows = write_rows(tmp_path / f"{count}.jsonl", tickets(count, 4))
        tracemalloc.start()
        scored_on(world, chain.first, data=rows, output=tmp_path / "out", **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (tmp_path / "out/answers.jsonl").stat().st_size > 1_500_000 and peaks[1] - peaks[0] < 500_000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("first --reward exact_mach", "eval.reward.*did you mean exact_match"),
        ("first --reward gsm8k --by colour", "--by: no row has colour"),
        ("second --data eval.jsonl --output new", "--output: needs answers"),
        ("first --output .", "answers.jsonl is not from `lorafit eval`"),
        ("first eval.samples=4 eval.temperature=0", "greedy answers are all the same"),
        ("second", "--data"),
        ("first nothing", "nothing does not exist"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(chain, words, message, monkeypatch):
    monkeypatch.chdir(chain.folder)
    (chain.folder / "answers.jsonl").write_text("mine")
    result = invoke("eval", *words.split())
    assert result.exit_code == 2 and re.search(message, result.output), result.output


def test_rows_that_another_target_trained_on_are_refused(world, chain, tmp_path):
    split = train_here(world, chain.recipe, tmp_path, "data.eval_fraction=0.1", "train.steps=1")
    with pytest.raises(InputError, match="first may have trained on the rows"):
        scored_on(world, split, chain.first)


def test_a_sweep_stands_for_its_points_and_two_bases_load_in_turn(world, chain, tiny, tmp_path):
    other = make_project(tmp_path, tiny("llama3"))
    swept = lorafit.sft(
        other,
        output=tmp_path / "sweep",
        train={"steps": 1},
        data={"eval": chain.rows},
        eval={"reward": "f1", "max_new_tokens": 2},
        sweep={"lora.rank": [2, 4]},
    )
    assert json.loads((swept.output / "sweep.json").read_text())["metric"] == "eval_reward"
    result, _ = scored_on(world, chain.first, swept.output)
    bases = [f"base ({folder}/model)" for folder in (chain.folder, tmp_path)]
    assert [(model.name, model.base) for model in result.models][2:] == [
        (bases[1], None),
        *((str(each.output), bases[1]) for each in swept.points),
    ]
    assert result[str(swept.points[0].output)].differences[str(chain.first)].verdict == "worse"


def test_a_chain_needs_no_model_and_its_card_and_report_tell_its_stages_apart(world, chain, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [shaped("dpo", row, 0) for row in tickets(4, 5)])
    (recipe := tmp_path / "third.yaml").write_text(
        f"task: dpo\ndata: {{train: {pairs}}}\nlora: {{from_adapter: {chain.second}}}"
    )
    assert load_config(recipe).model.path == str(chain.folder / "model")
    third = train_here(world, recipe, tmp_path / "third", "train.steps=1", "train.batch_size=2")
    assert "| Continued from | second (SFT), which continued first (SFT) |" in (third / "adapter/README.md").read_text()
    figures = report_page([chain.first, chain.second, third]).split("<figure>")[1:]
    lines = {re.search("<figcaption>([^<]+)", each)[1]: each.count("<polyline") for each in figures}
    assert (lines["loss (sft)"], lines["loss (dpo)"], lines["lr"]) == (2, 1, 3)


def test_an_adapter_on_the_hub_is_found_by_its_id(chain, tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--team--router", "1" * 40
    shutil.copytree(chain.first / "adapter", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = load_config(None, ["lora.from_adapter=team/router", f"data.train={chain.rows}"])
    assert (config.lora.from_adapter, config.model.path) == (
        str(repo / "snapshots" / commit),
        str(chain.folder / "model"),
    )
    with pytest.raises(InputError, match="team/other does not exist as a folder, and the hub"):
        load_config(None, ["lora.from_adapter=team/other", f"data.train={chain.rows}"])


def test_a_dry_run_says_which_rows_are_dropped_and_which_limit_it_chose(chain, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*tickets(4, 0), {"prompt": "1" * 99, "completion": "A"}])
    result = invoke("sft", chain.recipe, "--data", rows, *chain.graded[:-1], "--dry-run", "--output", tmp_path / "run")
    assert "1 of 5 rows: dropped" in result.output and re.search(r"eval.max_new_tokens\W+512", result.output)


@pytest.mark.parametrize(("reward", "expected"), [("parses", [None, "B"]), ("noted", ["A", "B"])])
def test_a_disliked_prompt_is_answered_once_unless_the_reward_needs_its_reference(chain, reward, expected, tmp_path):
    said = [("1", "X", "down"), ("1", "A", "up"), ("2", "B", "up"), ("2", "Y", "down")]
    file = write_rows(
        tmp_path / "log.jsonl", [dict(zip(("prompt", "completion", "Thumbs"), row, strict=True)) for row in said]
    )
    words = [f"data.train={file}", f"data.eval={file}", f"eval.reward={chain.folder}/rewards.py:{reward}"]
    read = prepare(TrainingRequest("kto", chain.recipe, words, {"output_dir": str(tmp_path / "run")})).trials[0].rows
    assert [each.columns.get("answer") for each in read.prompts] == expected


def test_two_tensor_ranks_give_the_same_answers(two_ranks, chain, scored, tmp_path):
    words = [SHORT, "parallel.tensor=2"]
    scored_on(two_ranks, *scored.targets, overrides=words, data=chain.rows, rewards=["f1"], output=tmp_path)
    ours = read_rows(tmp_path / "answers.jsonl")
    assert [line["completion"] for line in ours] == [line["completion"] for line in scored.lines]


@pytest.mark.parametrize("task", ["dpo", "grpo", "distill"])
def test_every_task_is_ranked_by_eval_reward(world, chain, task, tmp_path):
    words = [f"task={task}", *chain.graded, f"lora.from_adapter={chain.first}", "train.steps=1", "optimizer.lr=1e-9"]
    if task == "dpo":
        pairs = write_rows(tmp_path / "pairs.jsonl", [shaped(task, row, 0) for row in tickets(6, 5)])
        words += [f"data.train={pairs}", f"data.eval={pairs}"]
    else:
        own = "grpo.reward={name: regex, args: {pattern: never}}"
        words += ["rollout.max_new_tokens=4", "grpo.group_size=2", own]
        words += [f"distill.teacher={chain.second}/adapter"] * (task == "distill")
    run = train_here(world, chain.recipe, tmp_path / "run", *words)
    result = json.loads((run / "result.json").read_text())
    assert (result["metric"], result["start"], read_metrics(run)[-1]["eval_reward"]) == ("eval_reward", 1, 1)
    scores = scored_on(world, run)[0][str(run)]
    assert (scores.scores["reward"].mean, scores.nearest.verdict) == (1, "within noise")


def test_a_student_of_its_own_base_is_scored_beside_the_run_that_it_continued(world, chain, tmp_path):
    words = ["task=distill", f"distill.teacher={chain.folder}/model", f"lora.from_adapter={chain.first}"]
    words += [f"data.eval={chain.rows}", "train.steps=1", "rollout.max_new_tokens=4", "grpo.group_size=1"]
    run = train_here(world, chain.recipe, tmp_path / "run", *words, "lora.rank=8")
    result, _ = scored_on(world, run, chain.first, overrides=["eval={reward: null}"])
    assert result[str(run)].parent == str(chain.first) and "reward" not in result.rows
    assert result["base"].scores["teacher_kl"].mean == pytest.approx(0, abs=1e-4)
