"""The real step on the stand-in. Features are spread over the cases in pairs, and few are compiled, as that is slow."""

import os
from dataclasses import replace

import pytest

from lorafit.models.families import FAMILIES
from tests.standin import host, roofline
from tests.standin.case import Case
from tests.standin.models import model_config

OFFLOAD = "recompute.granularity=full recompute.offload=true"
SELECTIVE = "recompute.granularity=selective recompute.modules="
TILES = "recompute.granularity=full recompute.tile_tokens=1024"
FP8, NF4, DORA, FSDP2 = "model.quantize=fp8", "model.quantize=nf4", "lora.dora=true", "backend=fsdp2"
TABLES = "lora.target_modules=all-linear,lm_head,embed_tokens lora.train_tokens=[3,99]"
NO_EXPERTS = "lora.exclude_modules=[experts]"  # which cannot take DoRA
# Other sizes, long beside short, a chunk of log-probs with one target, a pack with one, and prefix trees.
SIZES = ("300,40,170", "1100,1500,30,2", "1026", "200:1", "90+1100,35,60", "forest1", "forest2")
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FEW = HYBRID | {"num_experts": 8, "num_experts_per_tok": 2}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
FULLEST = ("50+1100,1500,30,2", "200:1", "forest1", "4096")  # the last is what the memory plan is for
WITH_IMAGES = ("640x480@60,35&256x256@20", "1024x1024@3071")
MEMORY_ERROR = 0.1


def eager(model, *settings, **options):
    return Case(model, " ".join(["train.compile=false", *settings]), **options)


def compiled(model, *settings, batches=SIZES, **options):
    return Case(model, " ".join(settings), batches=batches, **options)


def long(card, tokens, tile, settings="", before="2100"):
    sizes = f"data.max_length={tokens} train.micro_batch_tokens=auto recompute.tile_tokens={tile} lora.rank=32"
    batches = (before, f"{tokens}:{2 * tile}")
    return compiled("Llama-3.1-8B", NF4, OFFLOAD, sizes, settings, card=card, batches=batches)


# The slowest first. A step waits once, for its loss. Megatron adds waits of its own: four for each pack that crosses
# a pipeline's boundary, and one for each layer whose tokens go to experts on other ranks.
REAL = {
    "Qwen3.5-35B-A3B": compiled("Qwen3.5-35B-A3B", changes=HYBRID, batches=FULLEST),
    "gpt-oss-120b": compiled("gpt-oss-120b", "recompute.granularity=full", card="A100", batches=FULLEST),
    "gemma-4-26B-A4B": compiled("gemma-4-26B-A4B", FSDP2, changes=WINDOWED, batches=FULLEST),
    "Qwen3.5-27B, tensor": eager("Qwen3.5-27B", "parallel.tensor=8", ranks=8, changes=HYBRID, batches=FULLEST),
    "Qwen3.5-27B, images": eager("Qwen3.5-27B", changes=HYBRID, batches=WITH_IMAGES),
    "gpt-oss-20b": eager("gpt-oss-20b", batches=FULLEST),
    "Qwen3-8B, tables": eager("Qwen3-8B", TABLES, batches=FULLEST[::3]),
}
# Two layers take what 32 do, as the others' inputs are on the host. Larger tiles and few targets spare launches.
LONG = {
    "500,000 tokens": long("H100", 500_000, tile=16_384, before="600000:2"),  # whose hidden states pass 2^31 values
    "131,072 tokens": long("RTX4090", 131_072, tile=4096, settings="train.compile=false"),
}
CASES = (
    LONG
    | REAL
    | {
        "tiles, delta net, experts": eager(
            "qwen3_5_moe_text", TILES, "lora.dropout=0.1", changes=FEW, checks_kernels=True
        ),
        "tiles, tensor, expert": eager("qwen3_moe", TILES, "parallel.tensor=2 parallel.expert=2", ranks=2, waits=13),
        "tuned": compiled(
            "Qwen3-8B", batches=("4096", "gsm8k", *SIZES, "4096"), layer_launches=55, checks_kernels=True
        ),
        "compiled tables, top-k": compiled("qwen3", TABLES, batches=SIZES[:5], targets=20),
        "tables, tiles, tensor": eager("qwen3", TABLES, TILES, "parallel.tensor=2", ranks=2, rank=1),
        "tables, fsdp2": eager("qwen3", TABLES, FSDP2, "model.vocab_size=110", ranks=2),
        "compiled fp8, offload": compiled("qwen2", FP8, OFFLOAD, "lora.dropout=0.1"),
        "compiled latent, nf4, dora, sm_80": compiled("deepseek_v3", NF4, DORA, NO_EXPERTS, card="A100"),
        "compiled tensor, context, sm_80": compiled(
            "mistral", "parallel.tensor=2 parallel.context=2", ranks=4, card="A100"
        ),
        "compiled fsdp2, data, sm_80": compiled("qwen3", FSDP2, ranks=2, card="A100"),
        "llama2, first stage": eager("llama2", "parallel.pipeline=2", DORA, ranks=2, waits=5),
        "llama2, last stage, sm_80": eager(
            "llama2", "parallel.pipeline=2", OFFLOAD, ranks=4, rank=3, card="A100", waits=5
        ),
        "llama3, tensor, fp8": eager("llama3", "parallel.tensor=2 parallel.sequence=false", FP8, ranks=2, rank=1),
        "mistral, context, nf4": eager("mistral", "parallel.context=2", NF4, ranks=2, rank=1),
        "qwen2, data, sm_80": eager("qwen2", f"{SELECTIVE}[core_attn,layernorm,mlp]", ranks=2, card="A100"),
        "qwen3, unpacked, float32": eager("qwen3", "model.dtype=float32 data.packing=false", batches=("30", "1100,2")),
        "qwen3, sm_80": eager("qwen3", "lora.target_modules=[layers.1]", card="A100"),
        "qwen3, sm_75": eager("qwen3", card="T4"),
        "qwen3_5, context, sm_80": eager(
            "qwen3_5_text", "parallel.context=2", ranks=2, card="A100", changes=HYBRID, checks_kernels=True
        ),
        "qwen3_5_moe, nf4, sm_80": eager("qwen3_5_moe_text", "model.quantize_experts=true", card="A100", changes=FEW),
        "qwen3_next, expert": eager("qwen3_next", "parallel.expert=2", ranks=2, waits=3, changes=FEW),
        "qwen3_next, sm_80": eager("qwen3_next", card="A100", changes=FEW),
        "gpt-oss-20b, tensor, sm_80": eager(
            "gpt-oss-20b", "parallel.tensor=4", ranks=4, card="A100", waits=3, checks_kernels=True
        ),
        "qwen3_moe": eager("qwen3_moe", OFFLOAD),
        "qwen3_moe, sm_80": eager("qwen3_moe", card="A100", offloads_base=True),
        "qwen3_moe, expert": eager("qwen3_moe", "parallel.expert=2", ranks=2, waits=3),
        "mixtral, tensor": eager("mixtral", "parallel.tensor=2 lora.type=fused", ranks=2, waits=3),
        "mixtral, expert, sm_80": eager(
            "mixtral", "parallel.expert=2", f"{SELECTIVE}[moe_act]", ranks=2, card="A100", waits=3
        ),
        "deepseek_v3": eager("deepseek_v3"),
        "glm4_moe_lite, context": eager("glm4_moe_lite", "parallel.context=2", ranks=2),
        "glm4_moe_lite, sm_80": eager("glm4_moe_lite", NF4, card="A100"),
        "fsdp2, fp8, offload": eager("qwen3", FSDP2, FP8, OFFLOAD, offloads_base=True),
        "fsdp2, nf4, tensor, data, sm_80": eager("llama2", FSDP2, NF4, "parallel.tensor=2", ranks=4, card="A100"),
        "fsdp2, experts": eager("qwen3_moe", FSDP2, ranks=2),
        "fsdp2, bidirectional images": eager("gemma-4-26B-A4B", FSDP2, changes=WINDOWED, batches=WITH_IMAGES),
        "fsdp2, sinks": eager("gpt_oss", FSDP2, changes={"num_local_experts": 4}),
        "fsdp2, delta net": eager("qwen3_5_text", FSDP2, changes=HYBRID, batches=("30", "1100,2")),
    }
)

PLAIN = eager("qwen3", batches=("30", "50"), ranks=2, card="A100", layer_launches=10**6)
CRASHES = {"mixed_devices": "crash: Traceback", "killed": "crash: the process died"}
PLANTED = {
    "wide_heads": "broken limit: _flash_attention_forward: heads must be a multiple of 8 up to 256, not 512",
    "far_offsets": "broken limit: _flash_attention_forward: its offsets may be of 32 bits",
    "fp8_product": "broken limit: _scaled_mm: FP8 needs sm_89",
    "broken_promise": "broken limit: lorafit.planted.default returns",
    "seven_waits": "extra wait: 7 allowed",
    "cpu_collective": "CPU tensor: NCCL cannot take it in allreduce_",
    "static_graph": "new graph: batch 50 compiled 1",
    "odd_block": "Triton: _clear does not compile for sm_80",
    "bad_generated_code": "Triton: triton_poi_fused",
    "two_launches_a_layer": "over budget: ",
}
EVERY = CASES | {name: replace(PLAIN, plants=(name,)) for name in CRASHES} | {"plain": PLAIN}
EVERY["planted"] = replace(PLAIN, plants=tuple(PLANTED), waits=7, layer_launches=1)


@pytest.fixture(scope="module")
def outcome(request):
    """Gives a case's outcome by its name. The cases of all the selected tests start at once, two at a time."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    if not torch.version.cuda:
        pytest.skip("the stand-in needs a torch that is built for CUDA")
    selected = [item for item in request.session.items if item.module is request.module and "name" in item.fixturenames]
    pool = host.hosts(min(2, len(os.sched_getaffinity(0))))
    started = {}

    def start(name):
        if name not in started:
            started[name] = pool.submit(host.run, EVERY[name])
        return started[name]

    for item in selected:
        start(item.callspec.params["name"])
    yield lambda name: start(name).result()
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", CASES)
def test_the_step_would_run_on_a_gpu(outcome, name):
    found = outcome(name)
    assert not found.faults(), "\n".join(found.faults())
    assert all(step.launches and step.waits for step in found.steps)
    assert all(step.collectives for step in found.steps) or found.case.ranks == 1
    assert bool(found.steps[0].graphs) == ("train.compile=false" not in found.case.settings)


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_every_native_family_has_a_case(card):
    cases = [case for case in CASES.values() if case.card == card and FSDP2 not in case.settings]
    covered = {model_config(case.model).get_text_config().model_type for case in cases}
    assert covered == {name for name, family in FAMILIES.items() if family.on_megatron}


def test_the_tuned_step_is_compiled_and_near_the_floor_by_the_model(outcome):
    tuned = outcome("tuned")
    assert any(launch.name.startswith("triton_") for launch in tuned.steps[1].launches)
    assert tuned.triton_kernels
    assert 0.885 <= roofline.share_of_floor(tuned, layers=36) < 1


@pytest.mark.parametrize("name", REAL)
def test_the_memory_estimate_of_a_real_shape_is_close(outcome, name):
    for part, (estimate, measured) in outcome(name).memory().items():
        assert estimate == pytest.approx(measured, rel=MEMORY_ERROR), part


@pytest.mark.parametrize("name", LONG)
def test_the_memory_estimate_of_a_long_sequence_is_close_and_never_under(outcome, name):
    found = outcome(name)
    held, added = found.memory().values()
    assert held[0] == pytest.approx(held[1], rel=1e-3)
    assert 1 <= added[0] / added[1] <= 1 + MEMORY_ERROR
    assert found.steps[-1].offloaded == 2 * found.steps[-1].tokens * 4096 * 2  # layers, width and bytes


@pytest.mark.parametrize("name", ["qwen3_moe, sm_80"])
def test_an_offloaded_base_is_copied_to_the_host_only_once(outcome, name):
    first, second = outcome(name).steps
    assert first.offloaded and not second.offloaded


@pytest.mark.parametrize("name", CRASHES)
def test_a_planted_crash_is_found(outcome, name):
    (fault,) = outcome(name).faults()
    assert fault.startswith(CRASHES[name])


def test_every_planted_fault_is_found_and_no_other(outcome):
    kinds = [
        next((name for name, start in PLANTED.items() if fault.startswith(start)), fault)
        for fault in outcome("planted").faults()
    ]
    assert set(kinds) == PLANTED.keys()


def test_every_launch_and_wait_is_counted(outcome):
    plain, planted = outcome("plain"), outcome("planted")
    assert not plain.faults()
    assert planted.layer_launches() - plain.layer_launches() == {"relu_": 1, "_clear": 1}
    assert len(planted.steps[-1].waits) == len(plain.steps[-1].waits) + 7
