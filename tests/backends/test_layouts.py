"""Every layout trains as unsharded transformers does, with real processes over gloo."""

import hashlib

import pytest
import torch
import torch.distributed as dist

from lorafit.data.datum import Datum
from tests.backends.test_adapters import merges_as_export_does
from tests.backends.test_tables import BOTH, EVERYTHING, HEAD_ALONE, ROWS, TIED, TILES, UNTIED, check_top_k
from tests.ranks import run_on_ranks
from tests.reference import (
    TOLERANCE,
    base_model,
    check_training,
    make_trainer,
    mean_loss,
    random_adapter,
    random_batch,
    train,
)

FULL = {"granularity": "full", "method": "uniform", "num_layers": 1}
SELECTIVE = {"granularity": "selective", "modules": ["core_attn", "layernorm", "moe_act"]}
COMPILED = {"train": {"compile": True}}  # as a GPU is by default
NO_SP = {"tensor": 2, "sequence": False}
# Three layers do not divide between two stages, and llama3 and qwen3 have tied embeddings.
PARITY = {
    2: {
        "dp": ("qwen3", {}),
        "tp": ("qwen3", NO_SP),
        "tp_biases": ("llama2", NO_SP),
        "tp_sp": ("qwen2", {"tensor": 2}),
        "tp_sp_selective": ("llama2", {"tensor": 2}, {"recompute": SELECTIVE}),
        "tp_fused": ("llama3", {"tensor": 2}, {"lora": {"type": "fused"}}),
        "tp_dora": ("llama2", {"tensor": 2}, {"lora": {"dora": True, "rslora": True}}),
        "pp": ("llama3", {"pipeline": 2}),
        "pp_one_stage_adapted": ("qwen3", {"pipeline": 2}, {"lora": {"target_modules": ["layers.0.*"]}}),
        "pp_last_layer_adapted": ("qwen3", {"pipeline": 2}, {"lora": {"target_modules": ["layers.2.*.down_proj"]}}),
        "pp_offload": ("qwen2", {"pipeline": 2}, {"recompute": FULL | {"offload": True}}),
        "cp": ("qwen3", {"context": 2}),
        "cp_window": ("mistral", {"context": 2}),
        "ep": ("qwen3_moe", {"expert": 2}),
        "ep_mixtral": ("mixtral", {"expert": 2}, {"lora": {"type": "fused"}}),
        "ep_deepseek": ("deepseek_v3", {"expert": 2}),
        "ep_glm": ("glm4_moe_lite", {"expert": 2}),
        "cp_compiled": ("qwen3", {"context": 2}, COMPILED),
        "moe_tp_compiled": ("qwen3_moe", {"tensor": 2}, COMPILED),
        "moe_dp": ("qwen3_moe", {}),
        "moe_tp": ("mixtral", {"tensor": 2}),
        "moe_tp_deepseek": ("deepseek_v3", {"tensor": 2}),
        "tables_dp": (UNTIED, {}, EVERYTHING),
        "tables_tp": (TIED, NO_SP, EVERYTHING),
        "tables_sp": (UNTIED, {"tensor": 2}, BOTH),
        "tables_sp_tiles": (TIED, {"tensor": 2}, EVERYTHING | TILES),
        "tables_pp": (TIED, {"pipeline": 2}, BOTH),
        "tables_pp_shared_rows": (TIED, {"pipeline": 2}, ROWS),
        "tables_pp_head_alone": (UNTIED, {"pipeline": 2}, HEAD_ALONE),
        "tables_cp": (TIED, {"context": 2}, EVERYTHING),
        "tables_ep": ("qwen3_moe", {"expert": 2}, BOTH),
        "tables_fsdp2_dp": (TIED, {}, EVERYTHING | {"backend": "fsdp2"}),
        "tables_fsdp2_dp_head_alone": (UNTIED, {}, HEAD_ALONE | {"backend": "fsdp2"}),
        "tables_fsdp2_tp": (TIED, {"tensor": 2}, EVERYTHING | {"backend": "fsdp2"}),
    },
    4: {
        "tp_pp": ("qwen3", {"tensor": 2, "pipeline": 2}),
        "tp_ep": ("qwen3_moe", {"tensor": 2, "expert": 2}),
        "tp_cp": ("qwen3", {"tensor": 2, "context": 2}),
        "dp_pp": ("qwen2", {"pipeline": 2}),
        "cp4": ("llama3", {"context": 4}),
        "pp_ep": ("deepseek_v3", {"pipeline": 2, "expert": 2}),
        "cp_ep4": ("qwen3_moe", {"context": 2, "expert": 4}),
        "tables_tp_pp": (TIED, {"tensor": 2, "pipeline": 2}, EVERYTHING),
    },
}
TOP_K = {
    "top_tp": {"parallel": {"tensor": 2}, "k": 60} | BOTH,  # more than a rank has
    "top_pp": {"parallel": {"pipeline": 2}},
    "top_cp": {"parallel": {"context": 2}} | BOTH,
    "top_dp": {"parallel": {}},
    "top_fsdp2_tp": {"parallel": {"tensor": 2}, "backend": "fsdp2"},
}
BACKENDS = ("megatron", "fsdp2")
MERGES = {
    "merge_tp_dora": ("qwen3", {"tensor": 2}, {"lora": {"dora": True}}),
    "merge_pp": ("deepseek_v3", {"pipeline": 2}, {"everything": True, "lora": {"target_modules": ["layers.2.*"]}}),
    "merge_ep": ("qwen3_moe", {"expert": 2}, {}),
    "merge_tp_latent": ("deepseek_v3", {"tensor": 2}, {}),
    "merge_sharded": ("qwen3_moe", {}, {"backend": "fsdp2"}),
    "merge_fsdp2_tp": ("qwen3", {"tensor": 2}, {"backend": "fsdp2", "lora": {"type": "fused"}}),
}


def nf4_logprobs(world, folder, parallel, backend):
    """The MLP is 96 wide, so blocks of 64 straddle both the rows and the cut between two ranks."""
    trainer = make_trainer(world, folder, parallel=parallel, backend=backend, model={"quantize": "nf4"})
    return trainer.logprobs(random_batch()).tolist()


def digest(tensors):
    return hashlib.sha256(b"".join(name.encode() + t.numpy().tobytes() for name, t in tensors)).hexdigest()


def first_adapter(world, folder, parallel):
    return digest(make_trainer(world, folder, parallel=parallel).adapter_state())


def copies_agree(world, folder, parallel):
    """Whether ranks that hold the same factor hold the same bits after training, and how many buckets were compared."""
    trainer = make_trainer(world, folder, parallel=parallel)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    train(trainer, [random_batch(seed) for seed in range(3)])
    agree = []
    for holders, place in trainer.adapter.flat.buckets.items():
        for group in holders:
            first = trainer.adapter.flat.values[place].clone()
            dist.broadcast(first, group=group, group_src=0)
            agree.append(torch.equal(first, trainer.adapter.flat.values[place]))
    return agree


def with_dropout(world, folder, parallel, recompute):
    trainer = make_trainer(world, folder, parallel=parallel, recompute=recompute, lora={"dropout": 0.3})
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return train(trainer, [random_batch(seed) for seed in range(2)])


def one_step(world, folder, parallel, lengths):
    trainer = make_trainer(world, folder, parallel=parallel, recompute=FULL)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return train(trainer, [[Datum(e.tokens, e.tokens >= 0) for e in random_batch(lengths=lengths)]])


def saved_bytes(world, folder, parallel):
    trainer, storages = make_trainer(world, folder, parallel=parallel, data={"max_length": 512}), {}
    weights = {tensor.untyped_storage().data_ptr() for tensor in trainer.model.buffers()}

    def note(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.forward_backward(random_batch(lengths=[512] * trainer.plan.layout.data), mean_loss)
    return sum(storages.values())


def values_read(world, folder, parallel):
    """The share of the checkpoint that this rank reads."""
    from tests.single import build_trainer

    read, state = [], base_model(folder).state_dict()

    class Watched:
        def __init__(self, tensor):
            self.tensor, self.shape = tensor, tensor.shape

        def __getitem__(self, index):
            read.append(self.tensor[index].numel())
            return self.tensor[index]

    plan = make_trainer(world, folder, parallel=parallel).plan
    build_trainer(plan, world, ((name, Watched(tensor)) for name, tensor in state.items()))
    return sum(read) / sum(tensor.numel() for tensor in state.values())


def parity_checks(ranks, tiny, scratch):
    return {
        name: (check_training, {"folder": tiny(family), "scratch": scratch / name, "parallel": parallel} | sections)
        for name, (family, parallel, *more) in PARITY[ranks].items()
        for sections in [{"recompute": FULL} | dict(*more)]
    }


@pytest.fixture(scope="module")
def two(tiny, tmp_path_factory):
    def on(family, parallel, **more):
        return {"folder": tiny(family), "parallel": parallel} | more

    scratch = tmp_path_factory.mktemp("two")
    checks = parity_checks(2, tiny, scratch) | {
        "first_tp": (first_adapter, on("qwen3", {"tensor": 2})),
        "first_ep": (first_adapter, on("qwen3_moe", {"expert": 2})),
        "copies_tp": (copies_agree, on("qwen3", NO_SP)),
        "copies_sp": (copies_agree, on("qwen3", {"tensor": 2})),
        "copies_experts": (copies_agree, on("mixtral", {"tensor": 2})),
        "dropout_kept": (with_dropout, on("qwen3", {"tensor": 2}, recompute={"granularity": "none"})),
        "dropout_recomputed": (with_dropout, on("qwen3", {"tensor": 2}, recompute=FULL)),
        "uneven": (one_step, on("qwen3_moe", {"expert": 2}, lengths=[4, 301])),
        "idle": (one_step, on("qwen3_moe", {"expert": 2}, lengths=[2])),
        "saved_dp": (saved_bytes, on("qwen3", {})),
        "saved_cp": (saved_bytes, on("qwen3", {"context": 2})),
        "read_tp": (values_read, on("llama2", {"tensor": 2})),
        **{name: (check_top_k, on(TIED, **more, scratch=scratch / name)) for name, more in TOP_K.items()},
        **{f"nf4_{name}": (nf4_logprobs, on("qwen3", {"tensor": 2}, backend=name)) for name in BACKENDS},
        **{
            name: (merges_as_export_does, on(family, parallel, **more))
            for name, (family, parallel, more) in MERGES.items()
        },
    }
    return run_on_ranks(2, scratch, checks)


@pytest.fixture(scope="module")
def four(tiny, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("four")
    copies = {"folder": tiny("qwen3_moe"), "parallel": {"tensor": 2, "expert": 2}}
    return run_on_ranks(4, scratch, parity_checks(4, tiny, scratch) | {"copies": (copies_agree, copies)})


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in PARITY.items() for name in cases])
def test_layout_trains_and_exports_as_transformers_does(request, ranks, name):
    first, *others = request.getfixturevalue({2: "two", 4: "four"}[ranks])[name]
    assert others == [first] * (ranks - 1)


@pytest.mark.parametrize(("name", "family"), [("first_tp", "qwen3"), ("first_ep", "qwen3_moe")])
def test_a_seed_gives_one_adapter_at_every_layout(two, world, tiny, name, family):
    assert two[name][0] == first_adapter(world, tiny(family), {})


@pytest.mark.parametrize("name", ["copies_tp", "copies_sp", "copies_experts"])
def test_copies_of_a_factor_stay_equal(two, name):
    assert all(agree and all(agree) for agree in two[name])


def test_copies_stay_equal_under_tensor_and_expert_parallelism(four):
    assert all(agree and all(agree) for agree in four["copies"])


def test_recompute_draws_the_same_dropout_under_tensor_parallelism(two):
    assert two["dropout_recomputed"][0] == pytest.approx(two["dropout_kept"][0], rel=1e-6)


@pytest.mark.parametrize(("name", "lengths"), [("uneven", [4, 301]), ("idle", [2])])
def test_uneven_ranks_and_idle_experts_give_the_one_rank_result(two, world, tiny, name, lengths):
    assert two[name][0] == pytest.approx(one_step(world, tiny("qwen3_moe"), {}, lengths), rel=TOLERANCE)


@pytest.mark.parametrize("name", TOP_K)
def test_the_ranks_find_transformers_top_k_and_its_gradient(two, name):
    assert two[name][0] == two[name][1]


@pytest.mark.parametrize("name", MERGES)
def test_the_ranks_merge_their_shards_as_export_does(two, name):
    assert len(two[name]) == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_nf4_rounds_alike_at_every_layout(two, world, tiny, backend):
    expected = nf4_logprobs(world, tiny("qwen3"), {}, backend)
    assert two[f"nf4_{backend}"][0] == pytest.approx(expected, abs=TOLERANCE)


def test_context_parallelism_splits_the_activations(two):
    # Half, and second copies of the values and of attention's output, which are kept both by tokens and by heads.
    assert max(two["saved_cp"]) < 0.6 * min(two["saved_dp"])


def test_a_rank_reads_only_its_slices(two):
    assert max(two["read_tp"]) < 0.52
