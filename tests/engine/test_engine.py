"""The Engine's verbs against transformers and PEFT, and what it does with wrong input."""

import gc
import json
import math
import signal
import threading
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import OPTConfig, OPTForCausalLM

from lorafit import Datum, Engine, InputError, RunError
from lorafit.engine.settings import engine_plan
from tests.engines import Lender, open_engine
from tests.models import VOCAB
from tests.reference import LR, TOLERANCE, base_model, random_batch, reference_logprobs

# Adam's first steps are all sign, so with a smaller eps rounding noise in a tiny gradient moves a weight by LR.
OPTIMIZER = {"eps": 1e-5, "weight_decay": 0.1}
SECTIONS = {"train": {"compile": False, "cuda_graphs": False, "micro_batch_tokens": 48}, "optimizer": OPTIMIZER}
SHAPES = [
    {"r": 8, "target_modules": "all-linear"},
    {"r": 3, "target_modules": ["k_proj", "down_proj"], "use_rslora": True},
]
PROMPTS = [[1, 20, 30], [1, *range(40, 60)]]


def plan_of(folder, scratch, nproc=1, **sections):
    return engine_plan({"path": folder, "dtype": "float32"}, nproc, 48, {"rank": 8}, True, scratch, sections | SECTIONS)


def weighted(seed):
    """Weights of both signs and many sizes."""
    examples, random = random_batch(seed), np.random.default_rng(seed)
    data = [Datum(each.tokens, each.is_target * random.normal(0.02, 0.02, len(each))) for each in examples]
    return examples, data


def preference(logprobs):
    """No sum of the sequences' own losses, so it cannot be taken a micro-batch at a time."""
    return -torch.stack([each.mean() for each in logprobs]).log_softmax(0)[1]


@pytest.fixture(scope="module")
def starts(tiny, tmp_path_factory):
    """Adapters that PEFT made, with a non-zero B."""
    folders = [tmp_path_factory.mktemp("start") for _ in SHAPES]
    for folder, shape in zip(folders, SHAPES, strict=True):
        torch.manual_seed(0)
        get_peft_model(base_model(tiny("qwen3")), LoraConfig(init_lora_weights=False, **shape)).save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def engine(world, tiny):
    model = {"path": tiny("qwen3"), "dtype": "float32"}
    with Engine(model, nproc=1, max_length=48, max_rank=8, launcher=Lender(world), **SECTIONS) as engine:
        yield engine


@pytest.fixture
def adapter(engine, starts):
    with engine.adapter(from_adapter=starts[0]) as adapter:
        yield adapter


def peft_figures(folder, start, own_loss):
    """Three steps of two calls each: each call's loss, and the step's loss and gradient norm."""
    model = PeftModel.from_pretrained(base_model(folder), start, is_trainable=True, torch_device="cpu")
    parameters, figures = [each for each in model.parameters() if each.requires_grad], []
    optimizer = torch.optim.AdamW(parameters, lr=LR, **OPTIMIZER)
    for step in range(3):
        losses = []
        for examples, data in (weighted(2 * step), weighted(2 * step + 1)):
            logprobs, weights = reference_logprobs(model, examples), [each.weights[each.is_target] for each in data]
            named = -(torch.from_numpy(np.concatenate(weights)) * logprobs).sum()
            loss = preference(logprobs.split(list(map(len, weights)))) if own_loss else named
            loss.backward()
            losses.append(loss.item())
        figures += [*losses, sum(losses), torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return figures, model


@pytest.mark.parametrize(
    ("sections", "losses"),
    [
        ({}, ["cross_entropy", preference]),
        ({"parallel": {"tensor": 2}}, [preference, "cross_entropy"]),
        ({"parallel": {"pipeline": 2}}, ["cross_entropy", preference]),
        ({"backend": "fsdp2"}, [preference, "cross_entropy"]),
    ],
    ids=["data", "tensor", "pipeline", "fsdp2"],
)
def test_two_adapters_take_turns_on_two_ranks_and_each_matches_peft(
    two_ranks, tiny, starts, tmp_path, sections, losses
):
    examples, data = weighted(9)
    with open_engine(two_ranks, plan_of(tiny("qwen3"), tmp_path, 2, **sections)) as engine:
        adapters, found = [engine.adapter(from_adapter=start) for start in starts], [[], []]
        for step in range(3):
            calls = [[], []]
            for seed in (2 * step, 2 * step + 1):
                for adapter, loss, own in zip(adapters, losses, calls, strict=True):
                    own.append(adapter.forward_backward(weighted(seed)[1], loss))
                    base = engine.base.logprobs(data)
            for adapter, own, figures in zip(adapters, calls, found, strict=True):
                result = adapter.step(LR)
                figures += [*(call.loss for call in own), result.loss, result.grad_norm]
        trained = [torch.cat(adapter.logprobs(data)) for adapter in adapters]
        exports = [adapter.export(tmp_path / str(n)) for n, adapter in enumerate(adapters)]
    assert list(map(len, base)) == [each.target_count for each in examples]
    for start, loss, figures, logprobs, export in zip(starts, losses, found, trained, exports, strict=True):
        expected, model = peft_figures(tiny("qwen3"), start, callable(loss))
        assert figures == pytest.approx(expected, rel=TOLERANCE)
        exported = PeftModel.from_pretrained(base_model(tiny("qwen3")), export, torch_device="cpu")
        for theirs, ours in ((model, logprobs), (exported, logprobs), (base_model(tiny("qwen3")), torch.cat(base))):
            torch.testing.assert_close(ours, reference_logprobs(theirs, examples).detach(), rtol=0, atol=TOLERANCE)


def test_real_ranks_go_on_after_a_refusal_and_a_step_that_diverged(two_ranks, tiny, tmp_path):
    data = weighted(0)[1]
    (tmp_path / "file").write_text("mine")
    with open_engine(two_ranks, plan_of(tiny("qwen3"), tmp_path, 2, parallel={"tensor": 2})) as engine:
        with pytest.raises(InputError, match="q_proj"):
            engine.adapter(rank=4, target_modules=["q_porj"])
        sound, wild = engine.adapter(rank=4), engine.adapter(rank=4, alpha=1e38)
        with pytest.raises(RunError, match="could not be written"):
            sound.export(tmp_path / "file" / "adapter")
        kept = sound.forward_backward(data)
        wild.forward_backward(data)
        with pytest.raises(RunError, match="Nothing was updated"):
            wild.step(LR)
        assert sound.step(LR).loss == pytest.approx(kept.loss)
        unread = sound.forward_backward(data)
    assert unread.loss < kept.loss  # still readable once the engine has closed


def test_a_saved_adapter_continues_on_another_layout(two_ranks, engine, adapter, tiny, tmp_path):
    def step(adapter, seed):
        adapter.forward_backward(weighted(seed)[1])
        result = adapter.step(LR, clip=None)
        return [result.loss, result.grad_norm]

    step(adapter, 0)
    adapter.save(tmp_path / "state")
    step(adapter, 1)
    adapter.save(tmp_path / "state")
    expected = step(adapter, 2) + step(adapter, 3)
    with open_engine(two_ranks, plan_of(tiny("qwen3"), tmp_path, 2, parallel={"tensor": 2})) as other:
        loaded = other.load(tmp_path / "state")
        assert loaded.steps == 2
        assert step(loaded, 2) + step(loaded, 3) == pytest.approx(expected, rel=1e-5)


def test_a_saved_state_names_no_task_and_loads_frozen_or_with_other_settings(engine, adapter, tmp_path):
    data = weighted(0)[1]
    stored = json.loads((adapter.save(tmp_path) / "checkpoint.json").read_text())["config"]
    assert "task" not in stored and "train" not in stored["data"]
    with engine.load(tmp_path, frozen=True) as frozen:
        assert torch.equal(torch.cat(frozen.logprobs(data)), torch.cat(adapter.logprobs(data)))
        with pytest.raises(InputError, match="is frozen"):
            frozen.forward_backward(data)
    with engine.load(tmp_path, dropout=0.5, optimizer={"eps": 0.5}) as other:
        assert other.forward_backward(data).loss != adapter.forward_backward(data).loss
        assert (other.settings.optimizer.eps, other.settings.optimizer.weight_decay) == (0.5, 0.1)


@pytest.mark.parametrize("kind", ["model", "adapter", "base"])
def test_a_teacher_scores_as_transformers_does(world, tiny, starts, tmp_path, kind):
    examples, data = weighted(0)
    teacher = {"model": tiny("llama3"), "adapter": starts[0], "base": tiny("qwen3")}[kind]
    model = PeftModel.from_pretrained(base_model(tiny("qwen3")), teacher) if kind == "adapter" else base_model(teacher)
    with open_engine(world, plan_of(tiny("qwen3"), tmp_path, teacher=teacher)) as engine:
        found = torch.cat(engine.teacher.logprobs(data))
    torch.testing.assert_close(found, reference_logprobs(model, examples).detach(), rtol=0, atol=TOLERANCE)


def test_a_step_whose_wait_was_interrupted_is_counted_and_a_refused_one_is_not(engine, adapter, monkeypatch):
    adapter.forward_backward([GOOD])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("concurrent.futures.Future.result", lambda _: signal.default_int_handler(signal.SIGINT, None))
        adapter.step(LR)
    with engine.adapter(rank=4, alpha=1e38) as wild:
        wild.forward_backward(weighted(0)[1])
        with pytest.raises(RunError, match="Nothing was updated"):
            wild.step(LR)
        assert (adapter.steps, wild.steps) == (1, 0)


def test_a_callers_own_parameter_gets_its_gradient(adapter):
    scale = torch.nn.Parameter(torch.tensor(2.0))
    adapter.forward_backward([GOOD], lambda logprobs: scale * logprobs[0].sum())
    assert scale.grad.item() == pytest.approx(adapter.logprobs([GOOD])[0].sum().item(), rel=1e-5)


def test_a_callers_metrics_show_in_its_result_and_add_up_in_the_step(adapter):
    def measured(logprobs):
        return preference(logprobs), {"first": logprobs[0].sum(), "rows": len(logprobs)}

    _, data = weighted(0)  # several micro-batches
    first, plain = adapter.logprobs(data)[0].sum().item(), adapter.forward_backward(data, preference).loss
    adapter.zero_grad()
    result, _ = (adapter.forward_backward(data, measured) for _ in range(2))
    assert result.loss == plain
    assert result.metrics == pytest.approx({"first": first, "rows": len(data)}, rel=1e-9)
    assert adapter.step(LR).metrics == pytest.approx({"first": 2 * first, "rows": 2 * len(data)}, rel=1e-9)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [([1], "must return the loss, or"), ({"loss": 1}, "named 'loss'"), ({"all": torch.ones(2)}, "'all' must be one")],
)
def test_wrong_metrics_are_refused(adapter, metrics, message):
    with pytest.raises(InputError, match=message):
        adapter.forward_backward([GOOD], lambda logprobs: (logprobs[0].sum(), metrics))


def test_a_save_that_would_omit_a_gradient_is_refused(adapter, tmp_path):
    adapter.forward_backward([GOOD])
    with pytest.raises(InputError, match="a gradient is pending"):
        adapter.save(tmp_path / "saved")
    adapter.zero_grad()
    assert adapter.save(tmp_path / "saved").is_dir()


def test_an_adapter_that_has_diverged_is_not_exported(adapter, tmp_path):
    adapter.forward_backward([GOOD])
    adapter.step(1e30)
    with pytest.raises(RunError, match="has diverged"):
        adapter.export(tmp_path / "adapter")


def test_ctrl_c_during_a_long_send_leaves_the_ranks_sound(two_ranks):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        for milliseconds in range(5, 100, 10):
            with suppress(KeyboardInterrupt):
                threading.Timer(
                    milliseconds / 1000, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]
                ).start()
                while True:
                    two_ranks.submit("ignore", bytes(8 << 20)).result()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert two_ranks.submit("ignore", b"").result() is None


def test_an_engine_that_is_dropped_ends_its_ranks_and_leaves_no_files(world, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with closing((launcher := Lender(world)).ranks) as ranks:
        engine = Engine(tiny("qwen3"), nproc=1, max_length=16, max_rank=2, train={"compile": False}, launcher=launcher)
        assert list(tmp_path.glob("lorafit-engine-*")) and not ranks.ended.done()
        del engine
        gc.collect()
        assert not list(tmp_path.glob("lorafit-engine-*")) and ranks.ended.done()


def test_only_a_folder_that_holds_nothing_else_is_replaced(adapter, tmp_path):
    folder = adapter.export(tmp_path / "adapter")
    adapter.export(folder)
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for write, path in ((adapter.export, folder), (adapter.save, folder), (adapter.export, tmp_path)):
        with pytest.raises(InputError, match="Name a new folder"):
            write(path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_state_of_another_base_is_refused(world, adapter, tiny, tmp_path):
    adapter.save(tmp_path / "state")
    with open_engine(world, plan_of(tiny("llama3"), tmp_path)) as other, pytest.raises(InputError, match="is not the"):
        other.load(tmp_path / "state")


def test_a_seed_decides_an_adapter_and_a_copy_stays_as_it_was(engine):
    data = weighted(0)[1]

    def trained(adapter):
        adapter.forward_backward(data)
        adapter.step(LR)
        return torch.cat(adapter.logprobs(data)).tolist()

    first, same, other = (engine.adapter(rank=2, seed=seed) for seed in (1, 1, 2))
    found, copy = trained(first), first.copy()
    assert found == trained(same) != trained(other)
    assert trained(first) != found == torch.cat(copy.logprobs(data)).tolist()


def test_each_shape_of_adapter_compiles_once(world, tiny, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    def graphs_after_a_turn_each(adapters):
        for seed, adapter in enumerate(adapters):
            adapter.forward_backward(weighted(seed)[1])
            engine.base.logprobs(weighted(seed + 1)[1])
            adapter.step(LR)
        return counters["stats"]["unique_graphs"]

    compile = torch.compile  # its guards decide what is compiled again, so no code need be generated
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="eager"))
    torch.compiler.reset()
    counters.clear()
    with open_engine(world, replace(plan_of(tiny("qwen3"), tmp_path), compile=True)) as engine:
        shapes = [{"rank": 8}, {"rank": 2, "target_modules": ["v_proj", "down_proj"]}]
        first = [engine.adapter(**shape) for shape in shapes]
        graphs = graphs_after_a_turn_each(first)
        others = [engine.adapter(**shape, alpha=5, seed=1) for shape in shapes]
        assert 0 < graphs == graphs_after_a_turn_each([*others, *first, *reversed(others)])


def test_samples_are_those_of_the_handle_that_was_asked(engine, adapter, starts):
    other = engine.adapter(from_adapter=starts[1])
    for policy in (adapter, engine.base, other, adapter):
        groups = policy.sample(PROMPTS, n=3, max_tokens=5, temperature=0.7)
        assert list(map(len, groups)) == [3, 3]
        pairs = [(prompt, each) for prompt, group in zip(PROMPTS, groups, strict=True) for each in group]
        data = [Datum(prompt + each.tokens, [0] * len(prompt) + [1] * len(each.tokens)) for prompt, each in pairs]
        sampled = torch.tensor([value for _, each in pairs for value in each.logprobs])
        torch.testing.assert_close(torch.cat(policy.logprobs(data, temperature=0.7)), sampled, rtol=0, atol=TOLERANCE)


def test_each_call_draws_anew_unless_it_has_a_seed(adapter):
    def tokens(**options):
        return [each.tokens for each in adapter.sample(PROMPTS[:1], n=2, max_tokens=6, **options)[0]]

    assert tokens() != tokens()
    assert tokens(seed=3) == tokens(seed=3)


def test_a_group_without_packing_is_refused_and_the_engine_goes_on(world, tiny, tmp_path):
    with open_engine(world, plan_of(tiny("qwen3"), tmp_path, data={"packing": False})) as engine:
        with pytest.raises(InputError, match=r"data\.packing"):
            engine.base.logprobs([Datum([1, 2], group=0), Datum([1, 3], group=0)])
        assert engine.is_open


def test_a_config_may_leave_the_vocabulary_to_its_default(world, tmp_path):
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    OPTForCausalLM(OPTConfig(**sizes)).save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "opt", **sizes}))
    plan = plan_of(tmp_path / "model", tmp_path, backend="fsdp2")
    with open_engine(world, plan) as engine, pytest.raises(InputError, match="the model's are 0 to 50271"):
        engine.base.logprobs([Datum([1, 50272])])


@pytest.mark.parametrize("data", [[Datum([1])], [Datum([1, 2, 3], [0, 0, 0])]], ids=["one_token", "no_weight"])
def test_data_with_no_target_add_nothing(adapter, data):
    assert [len(each) for each in adapter.logprobs(data)] == [0]
    adapter.forward_backward(data)
    result = adapter.step(LR)
    assert (result.loss, result.grad_norm) == (0, 0)


GOOD = Datum([1, 2, 3])
WRONG = {
    "one for each of the 3 tokens": lambda e, a: Datum([1, 2, 3], [1, 1]),
    "tokens: give a flat list": lambda e, a: Datum("some text"),
    "weights: must be finite": lambda e, a: Datum([1, 2], [0, math.nan]),
    "inputs.old: give one number, or one for each of the 2": lambda e, a: Datum([1, 2, 3], inputs={"old": [0, 0, 0]}),
    "at least one lorafit.Datum": lambda e, a: a.forward_backward([]),
    "give a list of": lambda e, a: a.logprobs(GOOD),
    rf"data\[1\]: has the token {VOCAB}": lambda e, a: a.logprobs([GOOD, Datum([1, VOCAB])]),
    "has the token -100": lambda e, a: a.forward_backward([Datum([1, -100])]),
    "max_length is 48": lambda e, a: a.forward_backward([Datum([1] * 49)]),
    "'mse' is not a loss; use cross_entropy": lambda e, a: a.forward_backward([GOOD], "mse"),
    "policy needs `advantage`": lambda e, a: a.forward_backward([GOOD], "policy"),
    "inputs.old: the loss cross_entropy": lambda e, a: a.forward_backward([Datum([1, 2], inputs={"old": 0})]),
    "beta: is no option": lambda e, a: a.forward_backward([GOOD], beta=1),
    "clip_low: Input should be": lambda e, a: a.forward_backward(
        [Datum([1, 2], inputs={"advantage": 1, "sampled": 0})], "policy", clip_low="wide"
    ),
    "kl_coef: has no effect without `reference`": lambda e, a: a.forward_backward(
        [Datum([1, 2], inputs={"advantage": 1, "sampled": 0})], "policy", kl_coef=0.1
    ),
    "tensor of one number": lambda e, a: a.forward_backward([GOOD], lambda logprobs: logprobs[0]),
    "does not depend on the log-probs": lambda e, a: a.forward_backward([GOOD], lambda _: torch.tensor(1.0)),
    "call forward_backward first": lambda e, a: a.step(1e-3),
    "lr: give a number": lambda e, a: a.step("1e-3"),
    "temperature: give a number from 0": lambda e, a: a.sample(PROMPTS, temperature=-1),
    r"prompts\[0\]: give a flat list": lambda e, a: a.sample(PROMPTS[0]),
    "over the engine's max_length": lambda e, a: a.sample(PROMPTS, max_tokens=40),
    "prompts: give a list": lambda e, a: a.sample("some text"),
    "stop: give strings": lambda e, a: a.sample(PROMPTS, stop=2),
    "stop: the model has no tokenizer": lambda e, a: a.sample(PROMPTS, stop="."),
    "inputs: give a dict": lambda e, a: Datum([1, 2], inputs={"weights": 1}),
    "is frozen": lambda e, a: a.copy().forward_backward([GOOD]),
    "lora.rnak.*rank": lambda e, a: e.adapter(rnak=4),
    "max_rank=9": lambda e, a: e.adapter(rank=9),
    "optimizer.lr: has no effect": lambda e, a: e.adapter(rank=2, optimizer={"lr": 1}),
    "no-such-state does not exist": lambda e, a: e.load("no-such-state"),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_input_is_named_and_leaves_the_adapter_as_it_was(engine, adapter, message):
    expected = -adapter.logprobs([GOOD])[0].sum().item()
    with pytest.raises(InputError, match=message):
        WRONG[message](engine, adapter)
    adapter.forward_backward([GOOD])
    assert adapter.step(LR).loss == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"lora": {"rank": 4}}, r"engine\.adapter"),
        ({"data": {"shuffle": False}}, r"data\.shuffle: has no effect"),
        ({"parallel": {"tensr": 2}}, r"parallel\.tensr.*tensor"),
        ({"parallel": {"tensor": 3}}, r"parallel\.tensor"),
        ({"data": "rows.jsonl"}, "data: should be a section"),
        ({"recompute": {"num_layers": 2}}, r"recompute\.num_layers: has no effect"),
        ({"teacher": "./no/such/folder"}, r"teacher\.path: .* does not exist"),
    ],
)
def test_an_engines_sections_are_checked_before_any_rank_starts(tiny, tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        plan_of(tiny("qwen3"), tmp_path, **sections)


def test_an_export_names_its_base(adapter, tiny, tmp_path):
    settings = json.loads((adapter.export(tmp_path) / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"]) == (str(tiny("qwen3")), 8)
