"""The server's settings, and the plan of its Engine."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from lorafit.config.engine import ModelConfig
from lorafit.config.keywords import validated
from lorafit.config.section import Section
from lorafit.config.yaml_text import parse_yaml
from lorafit.engine.settings import KEYS_OF_SECTION, WHOLE_SECTIONS, engine_settings, survey_model
from lorafit.errors import InputError
from lorafit.models.files import context_length, read_config
from lorafit.plan.memory import training_phase
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan

log = logging.getLogger(__name__)

MAX_LENGTH = 4096
FEWEST_ADAPTERS, MOST_ADAPTERS = 2, 8  # a client needs room for its adapter and a sampler's copy
ADAPTERS_SHARE = 0.15  # of a GPU
WITHOUT_HEAD = "server.train_unembed=false may avoid that, and clients must then pass train_unembed=False."
SECTIONS = ("server", "model", "data", "train", *WHOLE_SECTIONS)
# Each request says these for itself, or has no use for them.
NOT_FOR_A_SERVER = {"rollout": ("max_new_tokens", "temperature", "stop", "overlap"), "train": ("seed",)}


class ServerSettings(Section):
    """docs/server.md describes each key."""

    name: str | None = None
    max_rank: PositiveInt = 64
    train_unembed: bool = True
    max_adapters: PositiveInt | Literal["auto"] = "auto"
    turn_tokens: PositiveInt | Literal["auto"] = "auto"
    max_body_mib: PositiveInt = 32
    max_queued_mib: PositiveInt = 512
    result_seconds: PositiveFloat = 300
    session_seconds: PositiveFloat = 600
    link_seconds: PositiveInt = 3600


class _Own(Section):
    """The sections that the server reads before it plans."""

    model: ModelConfig
    server: ServerSettings = ServerSettings()


def server_plan(
    model: str, words: Sequence[str], output: Path, ranks: int | None, nodes: int = 1, check_memory: bool = True
) -> tuple[ServerSettings, Plan]:
    """`words` are KEY=VALUE. The settings that are returned have a `name`."""
    sections = _sections(words)
    own = validated(_Own, {"model": {"path": model} | sections.pop("model", {}), "server": sections.pop("server", {})})
    server = own.server.model_copy(update={"name": own.server.name or model})
    if server.max_adapters == 1:
        raise InputError(f"server.max_adapters: give at least {FEWEST_ADAPTERS}, for an adapter and its sampler")
    config_json = read_config(own.model.path, own.model.revision)
    max_length = sections.get("data", {}).pop("max_length", min(MAX_LENGTH, context_length(config_json)))
    lora = {"rank": server.max_rank, "target_modules": ["all-linear", *["lm_head"] * server.train_unembed]}
    rollout = sections.get("rollout", {})

    def planned(adapters: int, merges: bool) -> Plan:
        decided = sections | {"rollout": rollout | {"merge_lora": merges}}
        settings = engine_settings(own.model.model_dump(exclude_unset=True), max_length, lora, output, decided)
        settings = settings.changed(usage={"adapters": adapters, "adapters_at_once": adapters})
        try:
            return make_plan(settings, ranks, check_memory=check_memory, nodes=nodes, surveyor=survey_model)
        except InputError as error:  # its advice is for a recipe
            raise InputError(
                *(re.sub(r"lora\.(expert_)?rank", "server.max_rank", each) for each in error.problems)
            ) from None

    fewest = FEWEST_ADAPTERS if server.max_adapters == "auto" else server.max_adapters
    merges = rollout.get("merge_lora", "auto")
    plan = _unmerged_if_possible(partial(planned, fewest), config_json) if merges == "auto" else planned(fewest, merges)
    return server, planned(_most_adapters(plan), plan.merge_lora) if server.max_adapters == "auto" else plan


def _unmerged_if_possible(planned: Callable[[bool], Plan], config_json: dict[str, Any]) -> Plan:
    """Only adapters that are not merged can share the sampler's batches."""
    try:
        return planned(False)
    except InputError as error:
        if not (reason := next((each for each in error.problems if each.startswith("rollout.merge_lora")), None)):
            raise
        hint = [WITHOUT_HEAD] * ("LM head" in reason)
        if config_json.get("quantization_config"):  # vLLM cannot merge into such a base
            raise InputError(*error.problems, *hint) from None
    log.warning(
        "%s", " ".join([f"{reason.rpartition('. Set ')[0]}, so adapters are merged, and take turns to sample.", *hint])
    )
    return planned(True)


def _most_adapters(plan: Plan) -> int:
    """`plan` is for the fewest. More may take half of the memory that it leaves free, within a share of the GPU."""
    if plan.gpu_memory is None:
        return MOST_ADAPTERS
    if plan.sizes is None:
        return FEWEST_ADAPTERS
    phase = training_phase(plan)
    each = phase.rows["adapter_and_optimizer"] / FEWEST_ADAPTERS
    room = min(ADAPTERS_SHARE * plan.gpu_memory, (plan.gpu_memory - phase.total) / 2)
    return min(FEWEST_ADAPTERS + max(int(room / each), 0), MOST_ADAPTERS)


def _sections(words: Sequence[str]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    problems = []
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{word}: write a setting as KEY=VALUE with no spaces, such as server.max_rank=128")
        *parents, name = key.split(".")
        place = sections
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise InputError(f"{key}: {parent} was given a value, so it cannot have keys")
        place[name] = parse_yaml(text, key)
    for name, section in sections.items():
        if name not in SECTIONS:
            whose = (
                "is each client's to choose" if name in ("lora", *KEYS_OF_SECTION) else "is no section of the server"
            )
            problems.append(f"{name}: {whose}. The server takes {', '.join(SECTIONS)}")
        elif name != "backend" and not isinstance(section, dict):
            problems.append(f"{name}: is a section; give its keys as {name}.KEY=VALUE")
        else:
            unused = (key for key in NOT_FOR_A_SERVER.get(name, ()) if key in section)
            problems += [f"{name}.{key}: has no effect on the server, where each client chooses it" for key in unused]
    if problems:
        raise InputError(*problems)
    return sections
