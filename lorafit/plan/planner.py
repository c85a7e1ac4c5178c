"""Checking an engine's settings against the model and the machine, and making its plan."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lorafit.adapters.peft_config import CONFIG_FILE
from lorafit.adapters.resolve import adapter_spec
from lorafit.adapters.spec import AdapterSpec, Projection, Table
from lorafit.config.engine import EngineSettings, LoraConfig, ModelConfig, about_teacher, as_teachers
from lorafit.errors import InputError
from lorafit.models.families import (
    BRIDGE_MODULES,
    is_native,
    needs_fsdp2,
    read_shape,
    read_vision,
    unknown_to_megatron,
)
from lorafit.models.families.lookalike import has_recurrent_layers, rough_excess, rough_shape
from lorafit.models.files import context_length, read_config, read_json
from lorafit.models.vocabulary import needed_rows
from lorafit.plan.gpus import GIB, Gpu, find_gpus, stated_gpu
from lorafit.plan.layout import Layout, beyond_fsdp2, fewest_ranks, layout_overrides, layout_problems, stated_layout
from lorafit.plan.memory import estimate, host_memory, host_phase, sampling_phase
from lorafit.plan.plan import Loader, Plan
from lorafit.plan.recompute import NONE, recompute_problems, recompute_warnings, tile_problems
from lorafit.plan.report import nearest_fits
from lorafit.plan.requirements import card_warnings, checkpoint_problems, has_bf16, machine_problems, model_problems
from lorafit.plan.rollout import merges_lora, rollout_problems, rollout_warnings, sampler_backend, served_adapter
from lorafit.plan.sampler import state_blocks
from lorafit.plan.search import choose, reasons
from lorafit.plan.teacher import vocabulary_problems
from lorafit.plan.tower import image_problems

SURVEYED_EXCESS = 1.1  # the factor by which the estimate may overstate a model whose weights were counted


@dataclass(frozen=True)
class Survey:
    """What is learnt of a model outside our families by building it with no weights. That needs torch."""

    projections: list[Projection]  # every projection that can take an adapter
    tables: tuple[Table, ...]
    lookalike: dict[str, Any]  # the config.json of a Llama with as many weights


type Surveyor = Callable[[ModelConfig], Survey]


def make_plan(
    settings: EngineSettings,
    ranks: int | None = None,
    gpu_memory: float | None = None,
    check_memory: bool = True,
    *,
    gpu: str | None = None,
    nodes: int = 1,
    surveyor: Surveyor | None = None,
) -> Plan:
    """Decide every `auto`, or raise InputError with every problem. `ranks` counts those of all the nodes together.

    A card's name in `gpu`, or a `gpu_memory` in GiB, plans for another machine than this one.
    """
    backend, backend_warnings = _backend(settings)
    settings = settings.model_copy(update={"backend": backend})
    stated = stated_gpu(gpu, gpu_memory)
    gpus = [] if stated else find_gpus()
    card = stated or _weakest(gpus)
    ranks = ranks or _default_ranks(settings, len(gpus), nodes)
    is_here = ranks // nodes <= len(gpus)  # with more ranks on a node than this one has GPUs, it is for other machines
    plan = Plan(
        settings=settings,
        shape=None,
        layout=stated_layout(settings, ranks),
        dtype=_dtype(settings, card),
        recompute=NONE,
        micro_batch_tokens=settings.largest_unit,
        compile=card is not None if settings.train.compile == "auto" else settings.train.compile,
        rollout_tensor=settings.rollout.stated_tensor,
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


def _backend(settings: EngineSettings) -> tuple[str, list[str]]:
    """Decide `backend`. Also give a warning for each field of config.json that rules Megatron out."""
    if settings.backend != "auto":
        return settings.backend, []
    try:
        config_json = read_config(settings.model.path, settings.model.revision)
        fields = needs_fsdp2(config_json)
    except InputError:  # it is reported later, with the other problems
        return "megatron", []
    if settings.megatron.overrides or settings.model.loader != "auto":
        return "megatron", []
    if fields and not (beyond_fsdp2(settings) or settings.model.quantize_experts):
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
    """Add the model, the adapter, the teacher and the warnings to the plan, or raise every problem with them."""
    settings = plan.settings
    problems: list[str] = []
    warnings: list[str] = []
    config_json: dict[str, Any] = {}
    try:
        config_json = read_config(settings.model.path, settings.model.revision)
        plan = _with_model(plan, config_json, _loader(settings, config_json))
        if plan.shape:
            spec = adapter_spec(settings.lora, plan.shape.projections(), plan.shape.tables(), settings.model)
            plan = replace(plan, spec=spec)
        elif surveyor and _can_survey(plan, config_json):
            survey = surveyor(settings.model)
            plan = replace(plan, lookalike=rough_shape(survey.lookalike), lookalike_excess=SURVEYED_EXCESS)
            surveyed = adapter_spec(settings.lora, survey.projections, survey.tables, settings.model)
            plan = replace(plan, surveyed_spec=surveyed)
    except InputError as error:
        problems += error.problems
    plan = replace(plan, sampler=sampler_backend(plan), has_recurrent_layers=has_recurrent_layers(config_json))
    problems += machine_problems(plan, gpus)
    problems += layout_problems(settings, plan.layout, plan.sizes)
    problems += recompute_problems(settings.recompute, plan.stage_layers)
    problems += tile_problems(plan)
    problems += model_problems(plan, config_json)
    problems += image_problems(plan, config_json)
    if config_json:
        try:
            with about_teacher():
                plan = _with_teacher(plan)
        except InputError as error:
            problems += error.problems
    if settings.samples:
        plan = replace(plan, merge_lora=merges_lora(plan, config_json))
        problems += rollout_problems(plan, config_json, len(gpus) if plan.host_memory else None)
        warnings += rollout_warnings(plan)
    if problems:
        raise InputError(*problems)
    if plan.sampler == "vllm" and not plan.merge_lora and plan.sizes:
        plan = replace(plan, lora_slot_values=served_adapter(settings, plan.spec).slot_values(plan.sizes))
    return replace(plan, warnings=(*_warnings(plan, config_json), *warnings, *plan.warnings))


def _with_teacher(plan: Plan) -> Plan:
    """Add the teacher to the plan, with the warnings about it."""
    settings, stated = plan.settings, plan.settings.teacher
    if stated is None or stated.kind == "server" or settings.teacher_is_base:
        return plan
    if stated.kind == "adapter":
        lora, shape = LoraConfig(from_adapter=stated.path), plan.shape
        spec = adapter_spec(lora, shape.projections(), shape.tables(), settings.model) if shape else None
        return replace(
            plan, teacher_spec=spec, warnings=tuple(_other_base("distill.teacher", stated.path, settings.model.path))
        )
    config_json, backend = read_config(stated.path, stated.revision), stated.backend
    if backend == "auto":
        is_megatrons = is_native(config_json) and not needs_fsdp2(config_json)
        backend = "megatron" if settings.backend == "megatron" and is_megatrons else "fsdp2"
    own = EngineSettings(
        backend=backend,
        model=ModelConfig(**stated.model_dump(exclude={"backend"}), trust_remote_code=settings.model.trust_remote_code),
        data=settings.data,
        train=settings.train.model_copy(update={"cuda_graphs": False}),
    )
    loader: Loader = "native" if backend == "megatron" else "transformers"
    empty = replace(plan, settings=own, shape=None, lookalike=None, spec=None, sampler="transformers")
    teacher = _with_model(empty, config_json, loader)
    if teacher.shape:  # an adapter with no sites keeps its weights from leaving room for one
        teacher = replace(teacher, spec=AdapterSpec({}, rank=1, alpha=1))
    problems = [*model_problems(teacher, config_json), *vocabulary_problems(plan, teacher)]
    if stated.backend == "megatron":
        problems += layout_problems(own, plan.layout, teacher.sizes)
    if problems:
        raise InputError(*problems)
    warnings = list(_position_warnings(own, config_json))
    if teacher.sizes is None and plan.gpu:
        warnings.append("is not in the memory estimate, as config.json does not give its sizes under the usual names.")
    return replace(plan, teacher=teacher, warnings=tuple(map(as_teachers, warnings)))


def _other_base(key: str, adapter: str, base: str) -> Iterator[str]:
    """An adapter fits any model of its base's sizes, so compare the names. Folders move, so their paths are not."""
    named = str(read_json(Path(adapter, CONFIG_FILE)).get("base_model_name_or_path") or base)
    if Path(named).name != Path(base).name:
        yield f"{key}: this adapter was trained on {named}, and here it runs on {base}."


def _with_model(plan: Plan, config_json: dict[str, Any], loader: Loader) -> Plan:
    if loader == "native" and not is_native(config_json):
        raise unknown_to_megatron(config_json)
    rows = needed_rows(plan.settings.model)
    plan = replace(plan, vision=read_vision(config_json) if plan.settings.data.images else None)
    try:
        return replace(plan, loader=loader, shape=read_shape(config_json, plan.settings.backend).with_rows(rows))
    except InputError:
        if loader == "native":
            raise
        shape, excess = rough_shape(config_json), rough_excess(config_json)
        return replace(plan, loader=loader, lookalike=shape and shape.with_rows(rows), lookalike_excess=excess)


def _can_survey(plan: Plan, config_json: dict[str, Any]) -> bool:
    """A model's own code is left to the job, since it may need packages that only the job's machine has."""
    runs_own_code = plan.settings.model.trust_remote_code and "auto_map" in config_json
    return plan.loader == "transformers" and not runs_own_code and not any(checkpoint_problems(plan, config_json))


def has_bridge() -> bool:
    return find_spec("megatron.bridge") is not None


def _loader(settings: EngineSettings, config_json: dict[str, Any]) -> Loader:
    if settings.backend == "fsdp2":
        return "transformers"
    family, stated = str(config_json.get("model_type")), settings.model.loader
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


def _default_ranks(settings: EngineSettings, gpus: int, nodes: int) -> int:
    if gpus:
        return nodes * max(gpus - settings.rollout.own_gpus, 1)
    return math.lcm(nodes, fewest_ranks(stated_layout(settings, 1)))


def _dtype(settings: EngineSettings, gpu: Gpu | None) -> Literal["bfloat16", "float32"]:
    if settings.model.dtype == "auto":
        return "bfloat16" if gpu and has_bf16(gpu) else "float32"
    return settings.model.dtype


def _is_beyond_doubt(plan: Plan) -> bool:
    """Whether a rough estimate is too large even at its lowest, and without the adapter, whose size is a guess."""
    return any(
        phase.total - phase.rows.get("adapter_and_optimizer", 0) > plan.lookalike_excess * phase.capacity
        for phase in (*estimate(plan), host_phase(plan))
        if phase and phase.capacity
    )


def _memory_problems(plan: Plan) -> Iterator[str]:
    tried = f"at data.max_length={plan.settings.data.max_length} with {plan.choices()}"
    if not plan.settings.parallel.is_stated and (words := layout_overrides(Layout(), plan.layout)):
        tried += f", and with {' '.join(words)}, which of the layouts of {plan.layout.ranks} GPUs needs least"
    for phase in estimate(plan):
        if phase.capacity and phase.total > phase.capacity:
            yield (
                f"Memory: {phase.name} needs {phase.total:.1f} GiB and a GPU has {phase.capacity:.4g}, {tried}: "
                f"{phase.parts()}."
            )
        elif phase.sampler_shortfall:
            yield (
                f"Memory: vLLM's share of a GPU (rollout.vllm_args.gpu_memory_utilization) is "
                f"{max(phase.sampler_shortfall, 0.1):.1f} GiB short of its weights and the KV cache of one whole "
                f"sequence. While it samples, a GPU holds {phase.parts()}."
            )
    if (host := host_phase(plan)) and not host.fits():
        yield (
            f"Memory: the host needs {host.total:.1f} GiB and this job may use {host.capacity:.1f}, {tried}: "
            f"{host.parts()}. Give the job more host memory, as with Slurm's --mem or Docker's --memory."
        )


def _sequence_limit_problem(plan: Plan) -> str | None:
    """vLLM would raise this only once it had loaded the model."""
    arguments, phase = plan.settings.rollout.vllm_args, sampling_phase(plan)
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
    together = plan.settings.usage.unit_examples
    if plan.step_sequences // together < plan.layout.data:
        units = "pairs" if together == 2 else "sequences"
        yield f"train.batch_size: a step has fewer {units} than the {plan.layout.data} data-parallel ranks."


def _warnings(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    settings = plan.settings
    if plan.shape is None and plan.gpu_memory is not None:
        yield (
            "The memory estimate takes this model for a Llama of the same sizes, so it is rough."
            if plan.lookalike
            else "There is no memory estimate, as config.json does not give this model's sizes under the usual names."
        )
    yield from card_warnings(plan)
    if settings.lora.from_adapter:
        yield from _other_base("lora.from_adapter", settings.lora.from_adapter, settings.model.path)
    if saved := [site.table.leaf for site in plan.table_sites if site.is_saved]:
        yield f"lora.from_adapter: it has a whole {' and '.join(saved)}. That is kept and exported, but not trained."
    if settings.parallel.sequence is True and plan.layout.tensor == 1:
        yield "parallel.sequence has no effect while parallel.tensor is 1."
    yield from recompute_warnings(settings.recompute, plan.sizes, settings.backend)
    if settings.recompute.offload and plan.gpu_memory is None:
        yield "recompute.offload saves no memory on a CPU."
    if not settings.data.packing and settings.train.micro_batch_tokens != "auto":
        yield "train.micro_batch_tokens has no effect with data.packing=false: each example goes alone."
    if not settings.data.packing and settings.train.share_prefixes and settings.train.states("share_prefixes"):
        yield "train.share_prefixes has no effect with data.packing=false: each example goes alone."
    if settings.model.quantize and plan.sizes and plan.sizes.experts and not plan.expert_form:
        yield "model.quantize leaves the routed experts, which are most of this model. Add model.quantize_experts=true."
    if settings.model.quantize_experts and plan.expert_form != "nf4":
        reason = "are in four bits already" if plan.expert_form else "are none"
        yield f"model.quantize_experts has no effect, as this model's routed experts {reason}."
    yield from _position_warnings(settings, config_json)


def _position_warnings(settings: EngineSettings, config_json: dict[str, Any]) -> Iterator[str]:
    if settings.data.max_length > (positions := context_length(config_json)):
        yield f"data.max_length: {settings.data.max_length} is beyond the {positions} positions that the model knows."
