"""Whatever gives the teacher's log-probs: a handle on the engine, or a server."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
from torch import Tensor

from lorafit.config.lora import LoraConfig
from lorafit.config.schema import Config
from lorafit.data.datum import Datum
from lorafit.engine.engine import Engine
from lorafit.errors import RunError
from lorafit.rl.episode import Group, Sample, Trace
from lorafit.rl.teacher_tokens import teacher_stops
from lorafit.sampling.vllm.client import Server
from lorafit.tasks.distill.server import ServerTeacher
from lorafit.tasks.grpo.loop import Teach


class Teacher(Protocol):
    def logprobs(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[Tensor]:
        """As `Policy.logprobs`."""


@contextmanager
def teaching(config: Config, engine: Engine) -> Iterator[Teach]:
    """Enter it before the engine's first command, so that a server that will not do is refused before weights load."""
    distill = config.distill
    assert distill.teacher is not None
    teacher: Teacher
    with ExitStack() as stack:
        if distill.kind == "server":
            server = stack.enter_context(closing(Server(distill.teacher, config.rollout.timeout)))
            teacher = ServerTeacher(server, config, engine.tokenizer)
        elif distill.kind == "adapter":
            frozen = config.model_copy(update={"lora": LoraConfig(from_adapter=distill.teacher)})
            teacher = stack.enter_context(engine.adapter_for(frozen, trainable=False))
        else:
            teacher = engine.teacher or engine.base
        stops = teacher.stops(engine.tokenizer) if isinstance(teacher, ServerTeacher) else teacher_stops(config)
        instead = {token: stops.instead_of(token) for token in engine.stop_ids}
        yield partial(_taught, teacher, config.rollout.temperature, instead)


def _taught(teacher: Teacher, temperature: float, instead: dict[int, list[int]], groups: list[Group]) -> list[Group]:
    traces = [trace for group in groups for sample in group.samples for trace in Trace.of(sample.turns)]
    values = iter(_scores(teacher, temperature, instead, traces))

    def taught(sample: Sample) -> Sample:
        logprobs = list(islice(values, sum(sample.lengths)))
        if not math.isfinite(sum(logprobs)):
            raise RunError("distill.teacher: its log-probs are not finite. Check its weights.")
        return replace(sample, teacher=logprobs)

    return [replace(group, samples=list(map(taught, group.samples))) for group in groups]


def _scores(teacher: Teacher, temperature: float, instead: dict[int, list[int]], traces: list[Trace]) -> list[float]:
    """The teacher's log-prob of each sampled token. That of a stop token is of stopping there in any of its ways.

    `instead` has those ways for each of the student's stop tokens. Each is one more Datum, which shares its prefix.
    """
    sampled = [(trace, at) for trace in traces for at in np.flatnonzero(trace.is_sampled).tolist()]
    data, places = [Datum(trace.tokens, trace.is_sampled) for trace in traces], []
    for place, (trace, at) in enumerate(sampled):
        for token in instead.get(trace.tokens[at], ()):
            data.append(Datum([*trace.tokens[:at], token], [False] * at + [True]))
            places.append(place)
    values = [value for each in teacher.logprobs(data, temperature=temperature) for value in each.tolist()]
    for place, other in zip(places, values[len(sampled) :], strict=True):
        values[place] = float(np.logaddexp(values[place], other))
    return values[: len(sampled)]
