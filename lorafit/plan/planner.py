"""Check a recipe against the model and the machine, and decide each `auto`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lorafit.adapters.peft_config import CONFIG_FILE
from lorafit.adapters.resolve import adapter_spec
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.distill import about_teacher, as_teachers
from lorafit.config.lora import LoraConfig
from lorafit.config.model import ModelConfig
from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.models.families import BRIDGE_MODULES, is_native, needs_fsdp2, read_shape, unknown_to_megatron
from lorafit.models.families.lookalike import has_recurrent_layers, rough_excess, rough_shape
from lorafit.models.files import context_length, read_config, read_json
from lorafit.plan.advice import nearest_fits
from lorafit.plan.gpus import GIB, Gpu, find_gpus, stated_gpu
from lorafit.plan.host import host_phase
from lorafit.plan.layout import Layout
from lorafit.plan.machine import host_memory
from lorafit.plan.memory import estimate, sampling_phase
from lorafit.plan.parallel import beyond_fsdp2, fewest_ranks, layout_overrides, layout_problems, stated_layout
from lorafit.plan.plan import Loader, Plan
from lorafit.plan.recompute import NONE, recompute_problems, recompute_warnings, tile_problems
from lorafit.plan.requirements import (
    card_problems,
    card_warnings,
    checkpoint_problems,
    has_bf16,
    machine_problems,
    package_problems,
)
from lorafit.plan.rollout import check_rollout, merges_lora, sampler_backend, served_adapter
from lorafit.plan.sampler import state_blocks
from lorafit.plan.search import choose, reasons
from lorafit.plan.survey import SURVEYED_EXCESS, Surveyor
from lorafit.plan.teacher import vocabulary_problems


def make_plan(
    config: Config,
    ranks: int | None = None,
    gpu_memory: float | None = None,
    check_memory: bool = True,
    *,
    gpu: str | None = None,
    nodes: int = 1,
    surveyor: Surveyor | None = None,
) -> Plan:
    """Raises InputError with every problem. `ranks` are those of all the nodes together.

    A card's name in `gpu`, or a `gpu_memory` in GiB, plans for another machine than this one.
    """
    backend, backend_warnings = _backend(config)
    config = config.model_copy(update={"backend": backend})
    stated = stated_gpu(gpu, gpu_memory)
    gpus = [] if stated else find_gpus()
    card = stated or _weakest(gpus)
    ranks = ranks or _default_ranks(config, len(gpus), nodes)
    is_here = ranks // nodes <= len(gpus)  # with more ranks on a node than this one has GPUs, it is for other machines
    plan = Plan(
        config=config,
        shape=None,
        layout=stated_layout(config, ranks),
        dtype=_dtype(config, card),
        recompute=NONE,
        micro_batch_tokens=config.largest_unit,
        compile=card is not None if config.train.compile == "auto" else config.train.compile,
        rollout_tensor=config.rollout.stated_tensor,
        gpu=card,
        nodes=nodes,
        is_elsewhere=stated is not None,
        host_memory=host_memory() if is_here else None,
    )
    plan = choose(_checked(plan, gpus, surveyor))
    problems = list(_memory_problems(plan))
    if problems and check_memory and (plan.shape or _is_beyond_doubt(plan)):
        remedies = nearest_fits(plan) or ["No nearby setting fits: lower data.max_length, or take a smaller model."]
        raise InputError("\n".join([*problems, *remedies, "--no-memory-check starts the run all the same."]))
    if problem := _sequence_limit_problem(plan):
        raise InputError(problem)
    warnings = (*backend_warnings, *_idle_rank_warnings(plan), *plan.warnings, *problems)
    return replace(plan, reasons=tuple(reasons(plan)), warnings=warnings)


def _backend(config: Config) -> tuple[str, list[str]]:
    """With a warning for each field that keeps a model of one of Megatron's families from it."""
    if config.backend != "auto":
        return config.backend, []
    try:
        config_json = read_config(config.model.path, config.model.revision)
        fields = needs_fsdp2(config_json)
    except InputError:  # reported with the other problems
        return "megatron", []
    if config.megatron.overrides or config.model.loader != "auto":
        return "megatron", []
    if fields and not (beyond_fsdp2(config) or config.model.quantize_experts):
        return "fsdp2", [
            f"backend: this run is on fsdp2, as config.json has {name} {value!r}, which Megatron cannot honour."
            for name, value in fields.items()
        ]
    is_known = is_native(config_json) or (str(config_json.get("model_type")) in BRIDGE_MODULES and has_bridge())
    return "megatron" if is_known else "fsdp2", []


def _weakest(gpus: list[Gpu]) -> Gpu | None:
    if not gpus:
        return None
    oldest = min(gpus, key=lambda gpu: gpu.capability or 0)
    return replace(oldest, memory_gib=min(gpu.memory_gib for gpu in gpus))


def _checked(plan: Plan, gpus: list[Gpu], surveyor: Surveyor | None) -> Plan:
    """The plan with its model, adapter and warnings."""
    config = plan.config
    problems: list[str] = []
    warnings: list[str] = []
    config_json: dict[str, Any] = {}
    try:
        config_json = read_config(config.model.path, config.model.revision)
        plan = _with_model(plan, config_json, _loader(config, config_json))
        if plan.shape:
            plan = replace(plan, spec=adapter_spec(config.lora, plan.shape.projections()))
        elif surveyor and _can_survey(plan, config_json):
            survey = surveyor(config.model)
            plan = replace(plan, lookalike=rough_shape(survey.lookalike), lookalike_excess=SURVEYED_EXCESS)
            adapter_spec(config.lora, survey.projections)  # refuses targets that this model does not have
    except InputError as error:
        problems += error.problems
    plan = replace(plan, sampler=sampler_backend(plan), has_recurrent_layers=has_recurrent_layers(config_json))
    problems += machine_problems(plan, gpus)
    problems += layout_problems(config, plan.layout, plan.sizes)
    problems += recompute_problems(config.recompute, plan.stage_layers)
    problems += tile_problems(plan)
    problems += [*card_problems(plan), *checkpoint_problems(plan, config_json), *package_problems(plan)]
    if config.task == "distill" and config_json:
        try:
            with about_teacher():
                plan = _with_teacher(plan)
        except InputError as error:
            problems += error.problems
    if config.samples:
        plan = replace(plan, merge_lora=merges_lora(plan, config_json))
        findings = check_rollout(plan, config_json, len(gpus) if plan.host_memory else None)
        problems += findings.problems
        warnings += findings.warnings
    if problems:
        raise InputError(*problems)
    if plan.sampler == "vllm" and not plan.merge_lora and plan.sizes:
        plan = replace(plan, lora_slot_values=served_adapter(config, plan.spec).slot_values(plan.sizes))
    return replace(plan, warnings=(*_warnings(plan, config_json), *warnings, *plan.warnings))


def _with_teacher(plan: Plan) -> Plan:
    """The plan with its teacher, and the warnings about that."""
    config, distill = plan.config, plan.config.distill
    if distill.teacher is None or distill.kind == "server":
        return plan
    if distill.kind == "adapter":
        lora = LoraConfig(from_adapter=distill.teacher)
        spec = adapter_spec(lora, plan.shape.projections()) if plan.shape else None
        return replace(plan, teacher_spec=spec, warnings=tuple(_other_base(distill.teacher, config.model.path)))
    identity = {"path": distill.teacher, "revision": distill.teacher_revision, "quantize": distill.teacher_quantize}
    if config.model.model_dump(include=set(identity)) == identity:  # the base serves, with no second copy
        if not config.lora.from_adapter:
            raise InputError(
                "distill.teacher: is the model that the student starts as, so there is nothing to learn. "
                "Name another model, or an adapter's folder."
            )
        return plan
    config_json, backend = read_config(distill.teacher, distill.teacher_revision), distill.teacher_backend
    if backend == "auto":
        is_megatrons = is_native(config_json) and not needs_fsdp2(config_json)
        backend = "megatron" if config.backend == "megatron" and is_megatrons else "fsdp2"
    own = Config(
        backend=backend,
        model=ModelConfig(**identity, trust_remote_code=config.model.trust_remote_code),
        data=config.data,
        train=config.train.model_copy(update={"cuda_graphs": False}),
    )
    loader: Loader = "native" if backend == "megatron" else "transformers"
    empty = replace(plan, config=own, shape=None, lookalike=None, spec=None, sampler="transformers")
    teacher = _with_model(empty, config_json, loader)
    if teacher.shape:  # with no sites, so that its weights leave no room for an adapter
        teacher = replace(teacher, spec=AdapterSpec({}, rank=1, alpha=1))
    problems = [*card_problems(teacher), *checkpoint_problems(teacher, config_json), *package_problems(teacher)]
    problems += vocabulary_problems(plan, teacher)
    if distill.teacher_backend == "megatron":
        problems += layout_problems(own, plan.layout, teacher.sizes)
    if problems:
        raise InputError(*problems)
    warnings = list(_position_warnings(own, config_json))
    if teacher.sizes is None and plan.gpu:
        warnings.append("is not in the memory estimate, as config.json does not give its sizes under the usual names.")
    return replace(plan, teacher=teacher, warnings=tuple(map(as_teachers, warnings)))


def _other_base(adapter: str, base: str) -> Iterator[str]:
    """By name alone, as folders move. An adapter fits any model of its base's sizes."""
    named = str(read_json(Path(adapter, CONFIG_FILE)).get("base_model_name_or_path") or base)
    if Path(named).name != Path(base).name:
        yield f"distill.teacher: this adapter was trained on {named}, and here it runs on {base}."


def _with_model(plan: Plan, config_json: dict[str, Any], loader: Loader) -> Plan:
    if loader == "native" and not is_native(config_json):
        raise unknown_to_megatron(config_json)
    try:
        return replace(plan, loader=loader, shape=read_shape(config_json, plan.config.backend))
    except InputError:
        if loader == "native":
            raise
        return replace(
            plan, loader=loader, lookalike=rough_shape(config_json), lookalike_excess=rough_excess(config_json)
        )


def _can_survey(plan: Plan, config_json: dict[str, Any]) -> bool:
    """A model's own code is left to the job, since it may need packages that only the job's machine has."""
    runs_own_code = plan.config.model.trust_remote_code and "auto_map" in config_json
    return plan.loader == "transformers" and not runs_own_code and not any(checkpoint_problems(plan, config_json))


def has_bridge() -> bool:
    return find_spec("megatron.bridge") is not None


def _loader(config: Config, config_json: dict[str, Any]) -> Loader:
    if config.backend == "fsdp2":
        return "transformers"
    family, stated = str(config_json.get("model_type")), config.model.loader
    if stated == "native" or (stated == "auto" and (is_native(config_json) or family not in BRIDGE_MODULES)):
        return "native"
    if family not in BRIDGE_MODULES:
        fix = "Remove it" if is_native(config_json) else "Remove it, and set backend=fsdp2"
        raise InputError(f"model.loader: the bridge loads {', '.join(BRIDGE_MODULES)}, but not {family}. {fix}.")
    if not has_bridge():
        raise InputError(
            f"model.loader: loading {family} through Megatron-Bridge needs it installed, as docs/models.md describes. "
            f"Without it, set {'model.loader=native' if is_native(config_json) else 'backend=fsdp2'}."
        )
    return "bridge"


def _default_ranks(config: Config, gpus: int, nodes: int) -> int:
    if gpus:
        return nodes * max(gpus - config.rollout.own_gpus, 1)
    return math.lcm(nodes, fewest_ranks(stated_layout(config, 1)))


def _dtype(config: Config, gpu: Gpu | None) -> Literal["bfloat16", "float32"]:
    if config.model.dtype == "auto":
        return "bfloat16" if gpu and has_bf16(gpu) else "float32"
    return config.model.dtype


def _is_beyond_doubt(plan: Plan) -> bool:
    """Whether a rough estimate is too large even at its lowest, and without the adapter, whose size is a guess."""
    return any(
        phase.total - phase.rows.get("adapter_and_optimizer", 0) > plan.lookalike_excess * phase.capacity
        for phase in (*estimate(plan), host_phase(plan))
        if phase and phase.capacity
    )


def _memory_problems(plan: Plan) -> Iterator[str]:
    settings = f"at data.max_length={plan.config.data.max_length} with {plan.choices()}"
    if not plan.config.parallel.is_stated and (words := layout_overrides(Layout(), plan.layout)):
        settings += f", and with {' '.join(words)}, which of the layouts of {plan.layout.ranks} GPUs needs least"
    for phase in estimate(plan):
        if phase.capacity and phase.total > phase.capacity:
            yield (
                f"Memory: {phase.name} needs {phase.total:.1f} GiB and a GPU has {phase.capacity:.4g}, {settings}: "
                f"{phase.parts()}."
            )
        elif phase.sampler_shortfall:
            yield (
                f"Memory: vLLM's share of a GPU (rollout.vllm_args.gpu_memory_utilization) is "
                f"{phase.sampler_shortfall:.1f} GiB short of its weights and the KV cache of one whole sequence."
            )
    if (host := host_phase(plan)) and not host.fits():
        yield (
            f"Memory: the host needs {host.total:.1f} GiB and this job may use {host.capacity:.1f}, {settings}: "
            f"{host.parts()}. Give the job more host memory, as with Slurm's --mem or Docker's --memory."
        )


def _sequence_limit_problem(plan: Plan) -> str | None:
    """vLLM would raise this only once it had loaded the model."""
    arguments, phase = plan.config.rollout.vllm_args, sampling_phase(plan)
    stated = arguments.get("max_num_seqs")
    if not (isinstance(stated, int) and phase and plan.shape and plan.gpu) or arguments.get("enforce_eager"):
        return None
    if stated <= (blocks := state_blocks(plan, plan.shape, phase.rows["kv_cache"] * GIB) or stated):
        return None
    return (
        f"rollout.vllm_args.max_num_seqs: {stated} is above the {blocks} blocks of recurrent state that vLLM's cache "
        "will hold. Remove it, and the run passes a limit that fits."
    )


def _idle_rank_warnings(plan: Plan) -> Iterator[str]:
    has_pairs = plan.config.task == "dpo" and plan.config.data.packing
    if (plan.config.train.batch_size if has_pairs else plan.step_sequences) < plan.layout.data:
        units = "pairs" if has_pairs else "sequences"
        yield f"train.batch_size: a step has fewer {units} than the {plan.layout.data} data-parallel ranks."


def _warnings(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    config = plan.config
    if plan.shape is None and plan.gpu_memory is not None:
        yield (
            "The memory estimate takes this model for a Llama of the same sizes, so it is rough."
            if plan.lookalike
            else "There is no memory estimate, as config.json does not give this model's sizes under the usual names."
        )
    yield from card_warnings(plan)
    if config.parallel.sequence is True and plan.layout.tensor == 1:
        yield "parallel.sequence has no effect while parallel.tensor is 1."
    yield from recompute_warnings(config.recompute, plan.sizes, config.backend)
    if config.recompute.offload and plan.gpu_memory is None:
        yield "recompute.offload saves no memory on a CPU."
    if not config.data.packing and config.train.micro_batch_tokens != "auto":
        yield "train.micro_batch_tokens has no effect with data.packing=false: each example goes alone."
    if not config.data.packing and config.train.share_prefixes and "share_prefixes" in config.train.model_fields_set:
        yield "train.share_prefixes has no effect with data.packing=false: each example goes alone."
    if config.model.quantize and plan.sizes and plan.sizes.experts and not plan.expert_form:
        yield "model.quantize leaves the routed experts, which are most of this model. Add model.quantize_experts=true."
    if config.model.quantize_experts and plan.expert_form != "nf4":
        reason = "are in four bits already" if plan.expert_form else "are none"
        yield f"model.quantize_experts has no effect, as this model's routed experts {reason}."
    yield from _position_warnings(config, config_json)


def _position_warnings(config: Config, config_json: dict[str, Any]) -> Iterator[str]:
    if config.data.max_length > (positions := context_length(config_json)):
        yield f"data.max_length: {config.data.max_length} is beyond the {positions} positions that the model knows."
