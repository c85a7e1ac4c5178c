"""The keywords of `Engine` and `Engine.adapter`, as checked settings."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lorafit.config.engine import (
    AdamSettings,
    EngineSettings,
    ModelConfig,
    RolloutConfig,
    StepSettings,
    TeacherSettings,
    Usage,
)
from lorafit.config.keywords import validated
from lorafit.engine.arguments import check_count
from lorafit.errors import InputError
from lorafit.plan.gpus import nproc_problems
from lorafit.plan.plan import Plan
from lorafit.plan.planner import Survey, make_plan

WHOLE_SECTIONS = ("backend", "parallel", "recompute", "megatron", "rollout")
KEYS_OF_SECTION = {
    "train": list(StepSettings.model_fields),
    "data": ["packing", "images"],
    "optimizer": list(AdamSettings.model_fields),
    "teacher": list(TeacherSettings.model_fields),
}
# The caller's steps are not known. They are taken to be large, so that the plan does not keep micro-batches small.
AMPLE_BATCH, USUAL_GROUP = 1024, 8


def largest_adapter(max_rank: int, adapts_vocabulary: bool) -> dict[str, Any]:
    """The `lora` section that an engine is planned for."""
    tables = ["embed_tokens", "lm_head"] if adapts_vocabulary else []
    return {"rank": check_count("max_rank", max_rank), "target_modules": ["all-linear", *tables]}


def engine_plan(
    model: Any,
    nproc: int | None,
    max_length: int,
    lora: Mapping[str, Any],
    check_memory: bool,
    scratch: Path,
    sections: Mapping[str, Any],
) -> Plan:
    nproc = None if nproc is None else check_count("nproc", nproc)
    if problems := list(nproc_problems(nproc)):
        raise InputError(*problems)
    settings = engine_settings(model, max_length, lora, scratch, sections)
    return make_plan(settings, nproc, check_memory=check_memory, surveyor=survey_model)


def engine_settings(
    model: Any, max_length: int, lora: Mapping[str, Any], output: Path, sections: Mapping[str, Any]
) -> EngineSettings:
    """Settings for the most that the engine may be asked to do. It samples if there is a `rollout` section."""
    max_length = check_count("max_length", max_length, least=2)
    if problems := list(_misplaced(sections)):
        raise InputError(*problems)
    samples = sections.get("rollout") is not None
    group_size = USUAL_GROUP if samples else 1
    max_new_tokens = min(RolloutConfig().max_new_tokens, max_length - 1)
    keywords = {
        **sections,
        "model": _named(model),
        "teacher": _named(sections.get("teacher")),
        "lora": lora,
        "data": _over({"max_length": max_length, "images": True}, sections.get("data")),
        "rollout": _over({"max_new_tokens": max_new_tokens}, sections.get("rollout")),
        "output_dir": output,
        "usage": Usage(
            step_sequences=AMPLE_BATCH * group_size,
            samples=samples,
            group_size=group_size,
            adapters_at_once=4,
            scores_while_sampling=True,
            probe_tokens=max_length,
        ),
    }
    return validated(EngineSettings, keywords)


def adapter_settings(inherited: EngineSettings, lora: Any, optimizer: Any, seed: int | None) -> EngineSettings:
    """The `inherited` settings, with one adapter's own."""
    if problems := list(_misplaced({"optimizer": optimizer})):
        raise InputError(*problems)
    keywords = {
        "model": inherited.model,
        "lora": lora,
        "optimizer": _over(dict(inherited.optimizer), optimizer),
        "train": dict(inherited.train) | ({} if seed is None else {"seed": seed}),
    }
    own = validated(EngineSettings, keywords)
    return inherited.model_copy(update={name: getattr(own, name) for name in keywords})


def with_optimizer(settings: EngineSettings, optimizer: Mapping[str, Any]) -> EngineSettings:
    """The settings, with these keys of `optimizer` replaced."""
    return settings.model_copy(update={"optimizer": adapter_settings(settings, None, optimizer, None).optimizer})


def survey_model(model: ModelConfig) -> Survey:
    """Only a model outside our families needs a survey, so only its plan imports torch."""
    from lorafit.backends import build

    return build.survey_model(model)


def _named(section: Any) -> Any:
    """A model or a teacher may be given by its path alone."""
    return section if isinstance(section, Mapping | None) else {"path": section}


def _over(defaults: dict[str, Any], section: Any) -> Any:
    """Lay a section over its defaults. Anything but a mapping is passed on, for validation to refuse."""
    return {**defaults, **(section or {})} if isinstance(section, Mapping | None) else section


def _misplaced(sections: Mapping[str, Any]) -> Iterator[str]:
    for name, section in sections.items():
        if keys := KEYS_OF_SECTION.get(name):
            for key in section if isinstance(section, Mapping) else ():
                if key not in keys:
                    yield f"{name}.{key}: has no effect on an engine, which takes only {', '.join(keys)}"
        elif name == "lora":
            yield "lora: is no section of an engine; give its keys to engine.adapter()"
        elif name not in WHOLE_SECTIONS:
            yield f"{name}: is no section of an engine; use {', '.join([*WHOLE_SECTIONS, *KEYS_OF_SECTION])}"
