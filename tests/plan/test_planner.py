"""What is refused, warned of and decided before launch, on real shapes."""

import json
import re

import pytest
from packaging.version import Version

from lorafit.kernels import choice
from lorafit.plan import planner
from lorafit.plan.gpus import Gpu, find_gpus
from lorafit.plan.layout import Layout
from tests.plan.shapes import plan_for, problems_of, variant

GRPO = "task=grpo grpo.reward=gsm8k rollout.engine=vllm"


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The machine's GPUs, none unless a test adds some."""
    found = []
    monkeypatch.setattr(planner, "find_gpus", lambda: found)
    return found


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("Qwen3-8B", "parallel.tensor=3 --nproc 3", "parallel.tensor: .*32 attention heads.*nearest that works is 2"),
        ("Qwen2.5-7B", "parallel.tensor=7 --nproc 7", "parallel.tensor: .*4 key/value heads.*nearest that works is 4"),
        ("Qwen2.5-7B", "parallel.context=8 --nproc 8", "parallel.context: .*28 .*nearest that does is 7"),
        ("Qwen2.5-7B", "parallel.tensor=4 parallel.context=2 --nproc 8", "parallel.context: .* 7 attention heads"),
        ("Llama-3.2-1B", "parallel.pipeline=17 --nproc 17", "parallel.pipeline: .*at most 16"),
        ("Qwen3-8B", "parallel.expert=2 --nproc 2", "parallel.expert: .*dense"),
        ("Mixtral-8x7B", "parallel.expert=3 --nproc 3", "parallel.expert: .*8 experts.*nearest that does is 2"),
        ("Mixtral-8x7B", "parallel.tensor=2 parallel.sequence=false --nproc 2", "parallel.sequence: .*true"),
        ("Qwen3-8B", "parallel.tensor=4 --nproc 6", r"multiple of 4 ranks.*on 8 \(--nproc.*parallel.tensor=2"),
        ("Mixtral-8x7B", "parallel.expert=8 parallel.pipeline=2 --nproc 8", "multiple of 16 ranks"),
        ("Qwen3-8B", "backend=fsdp2 parallel.pipeline=2 --nproc 2", "parallel.pipeline: fsdp2 has only"),
        ("Qwen3-8B", "backend=fsdp2 parallel.sequence=true", "parallel.sequence: fsdp2 has only"),
        ("DeepSeek-V2-Lite", "backend=fsdp2 parallel.tensor=3 --nproc 3", "parallel.tensor: .*16 attention heads"),
        ("Qwen3-8B", "recompute.granularity=full recompute.num_layers=37", "recompute.num_layers: .*at most 36"),
        (
            "Qwen3-8B",
            "recompute.granularity=full recompute.num_layers=19 parallel.pipeline=2 --nproc 2",
            "recompute.num_layers: .*at most 18",
        ),
        ("Qwen3-8B", "model.quantize=fp8", "model.quantize: fp8 needs a GPU"),
        ("Qwen3-8B", "lora.target_modules=[q_porj,v_proj]", "lora.target_modules: .*Did you mean q_proj"),
        ("Qwen3-8B", f"{GRPO} rollout.tensor=3 --nproc 3", "rollout.tensor: 3 does not divide"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_fix(model, words, message):
    (problem,) = problems_of(model, words)
    assert re.search(message, problem)


def test_all_problems_come_at_once():
    words = "parallel.tensor=3 parallel.expert=3 lora.target_modules=[q_porj] model.quantize=fp8 --nproc 3"
    keys = {problem.partition(":")[0] for problem in problems_of("Qwen3-8B", words)}
    assert keys == {"parallel.tensor", "parallel.expert", "lora.target_modules", "model.quantize"}


@pytest.mark.parametrize("model", ["Qwen2.5-7B", "Mixtral-8x7B"])
@pytest.mark.parametrize("ranks", [1, 6, 8])
@pytest.mark.parametrize("layout", ["tensor=4 parallel.pipeline=4", "context=7 parallel.tensor=2", "expert=16"])
def test_the_nearest_layout_for_the_ranks_at_hand_works(model, ranks, layout):
    fix = re.search(r"or set (.*)\.$", problems_of(model, f"parallel.{layout}", ranks)[-1])[1]
    assert plan_for(model, f"parallel.{layout} {fix}", ranks).layout.ranks == ranks


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("Qwen3-8B", "parallel.sequence=true", "parallel.sequence has no effect"),
        ("Qwen3-8B", "recompute.granularity=selective recompute.modules=[moe,mlp]", "has no moe"),
        ("Qwen3-8B", "data.packing=false train.micro_batch_tokens=4096", "micro_batch_tokens has no effect"),
        ("Qwen3-8B", "backend=fsdp2 recompute.granularity=full recompute.num_layers=2", "each layer alone"),
        ("Qwen3-8B", "data.packing=false train.share_prefixes=true", "share_prefixes has no effect"),
        ("Qwen3-8B", "recompute.offload=true", "saves no memory on a CPU"),
        ("Qwen3-8B", "train.batch_size=2 --nproc 4", "fewer sequences than the 4"),
        ("Qwen3-8B", "data.max_length=50000", "beyond the 40960 positions"),
        ("Mixtral-8x7B", "model.quantize=nf4", "leaves the routed experts"),
        ("Qwen3-8B", f"{GRPO} rollout.colocate=false rollout.merge_lora=false", "shared storage"),
    ],
)
def test_a_setting_with_no_effect_is_warned_of(model, words, message):
    (warning,) = plan_for(model, words).warnings
    assert message in warning


def test_autos_on_a_cpu():
    plan = plan_for("Qwen3-8B", ranks=None)
    assert (plan.dtype, plan.compile, plan.recompute.granularity) == ("float32", False, "none")
    assert (plan.layout, plan.micro_batch_tokens, plan.loader, plan.warnings) == (Layout(), 2048, "native", ())


def test_autos_follow_the_gpus_found(gpus):
    gpus += [Gpu("large", 80), Gpu("small", 40)] * 2
    plan = plan_for("Qwen3-8B", "parallel.tensor=2", ranks=None)
    assert (plan.dtype, plan.compile, plan.gpu_memory) == ("bfloat16", True, 40)
    assert plan.layout == Layout(ranks=4, tensor=2, sequence=True)
    assert plan_for("Qwen3-0.6B", f"{GRPO} rollout.colocate=false", ranks=None).layout.ranks == 3


def test_the_oldest_gpu_found_decides_what_can_run(gpus):
    gpus += [Gpu("NVIDIA H100 NVL", 90, 90), Gpu("Tesla V100", 32, 70)]
    assert plan_for("Qwen3-0.6B").dtype == "float32"
    assert "Tesla V100 is sm_70" in problems_of("Qwen3-0.6B", "model.dtype=bfloat16")[0]


def test_a_colocated_sampler_must_fit_within_a_node():
    words = f"{GRPO} rollout.tensor=4 --nproc 2 --nnodes 2"
    assert problems_of("Qwen3-0.6B", words, gpu="H100")[0].startswith("rollout.tensor: 4 must divide the 2")


def test_a_trainer_that_leaves_vllm_no_gpu_is_refused(gpus):
    gpus += [Gpu("any", 80)] * 2
    (problem,) = problems_of("Qwen3-0.6B", f"{GRPO} rollout.colocate=false --nproc 2")
    assert problem.startswith("rollout.gpus")


def test_without_gpus_a_layout_gets_the_fewest_ranks_that_it_needs():
    plan = plan_for("Qwen3-30B-A3B", "parallel.tensor=2 parallel.expert=4 parallel.pipeline=2", ranks=None)
    assert (plan.layout.ranks, plan.layout.data) == (8, 2)


@pytest.mark.parametrize(
    ("model", "words", "expected"),
    [
        ("Qwen3-8B", "granularity=full", {"method": "uniform", "num_layers": 1}),
        ("Qwen3-8B", "granularity=full recompute.method=block", {"method": "block", "num_layers": 36}),
        ("Qwen3-8B", "granularity=selective", {"modules": ["layernorm", "mlp"]}),
        ("Mixtral-8x7B", "granularity=selective", {"modules": ["layernorm", "moe"]}),
        ("Qwen3-8B", "granularity=selective recompute.modules=[moe]", {"granularity": "none"}),
        ("Qwen3-8B", "offload=true", {"granularity": "full", "offload": True}),
    ],
)
def test_recompute_is_spelt_out(model, words, expected):
    assert plan_for(model, f"recompute.{words}").recompute.model_dump(include=set(expected)) == expected


def test_the_bridge_is_taken_only_when_needed_and_installed(monkeypatch, tmp_path):
    variant(tmp_path, "DeepSeek-V2-Lite", model_type="glm4_moe")
    monkeypatch.setattr(planner, "has_bridge", lambda: False)
    assert re.search("needs it installed.*backend=fsdp2", problems_of(tmp_path, "backend=megatron")[0])
    assert plan_for(tmp_path).settings.backend == "fsdp2"
    assert re.search("needs it installed.*loader=native", problems_of("Qwen3-8B", "model.loader=bridge")[0])
    monkeypatch.setattr(planner, "has_bridge", lambda: True)
    assert [plan_for(model).loader for model in (tmp_path, "Qwen3-8B")] == ["bridge", "native"]
    assert "model.loader=bridge" in problems_of(tmp_path, "model.loader=native")[0]
    for loader in ("auto", "bridge"):
        assert "backend=fsdp2" in problems_of("DeepSeek-V2-Lite", f"model.loader={loader} backend=megatron")[0]


def test_a_model_of_unknown_sizes_is_planned_without_an_estimate(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 12}))
    plan = plan_for(tmp_path, "backend=fsdp2", gpu_memory=1)
    assert plan.recompute.granularity == "none"
    assert "no memory estimate" in plan.warnings[0]


def test_the_gpus_found_are_those_that_torch_finds():
    import torch

    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    expected = [(each.name, each.total_memory / 2**30, 10 * each.major + each.minor) for each in devices]
    assert [(gpu.name, gpu.memory_gib, gpu.capability) for gpu in find_gpus()] == expected


@pytest.mark.parametrize(
    ("model", "backend"), [("Qwen3.5-27B", "megatron"), ("gpt-oss-20b", "megatron"), ("DeepSeek-V2-Lite", "fsdp2")]
)
def test_the_default_backend_is_megatron_where_it_knows_the_family(model, backend):
    assert plan_for(model).settings.backend == backend


def test_a_field_that_only_fsdp2_honours_sends_the_run_there_unless_it_needs_megatron(tmp_path):
    plan = plan_for(variant(tmp_path, "Qwen3-8B", hidden_act="gelu"))
    assert plan.settings.backend == "fsdp2" and plan.shape and "hidden_act 'gelu'" in plan.warnings[0]
    assert re.search("hidden_act.*Set backend=fsdp2", problems_of(tmp_path, "parallel.pipeline=2", 2)[0])
    assert "may ignore or refuse" in problems_of(variant(tmp_path, "Qwen3-8B", partial_rotary_factor=0.5))[0]


@pytest.mark.parametrize(
    ("capability", "packages", "runs"),
    [
        (90, {"triton": "3.6.0"}, False),
        (90, {"triton": "3.6.0", "tilelang": "0.1"}, True),
        (90, {"triton": "3.7.1"}, True),
        (80, {"triton": "3.6.0"}, True),
    ],
)
def test_where_fla_refuses_triton_megatron_warns_and_fsdp2_is_refused(monkeypatch, gpus, capability, packages, runs):
    versions = {name: Version(version) for name, version in (packages | {"fla-core": "0.6.2"}).items()}
    monkeypatch.setattr(choice, "installed_version", versions.get)
    gpus.append(Gpu("any", 140, capability))
    plan = plan_for("Qwen3.5-27B")
    assert (plan.runs_fla, any("upgrade torch" in each for each in plan.warnings)) == (runs, not runs)
    if runs:
        assert plan_for("Qwen3.5-27B", "backend=fsdp2").runs_fla
    else:
        assert "backend=megatron" in problems_of("Qwen3.5-27B", "backend=fsdp2")[0]


def test_tensor_ranks_may_outnumber_key_heads_on_megatron_alone():
    assert plan_for("Qwen3.5-35B-A3B", "parallel.tensor=8", 8).layout.tensor == 8
    assert "2 key/value heads" in problems_of("Qwen3.5-35B-A3B", "parallel.tensor=8 backend=fsdp2", 8)[0]


def test_a_delta_nets_key_heads_bound_the_layout():
    assert "16 linear-attention key heads" in problems_of("Qwen3.5-27B", "parallel.tensor=12", 12)[0]
    assert "parallel.context: 3" in problems_of("Qwen3.5-27B", "parallel.context=3", 3)[0]


def test_quantize_experts_is_refused_or_warned_of_where_it_does_nothing():
    assert "only the Megatron" in problems_of("Qwen3-30B-A3B", "model.quantize_experts=true backend=fsdp2")[0]
    for model in ("Qwen3-8B", "gpt-oss-20b"):
        assert "has no effect" in plan_for(model, "model.quantize_experts=true").warnings[0]
    assert (
        plan_for("Qwen3-30B-A3B", "model.quantize_experts=true lora.expert_rank=2", gpu_memory=40).expert_form == "nf4"
    )
