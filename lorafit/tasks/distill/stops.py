"""Where the teacher ends a turn, which may be at another token than the student's."""

from dataclasses import dataclass

from lorafit.config.distill import about_teacher
from lorafit.config.lora import LoraConfig
from lorafit.config.model import ModelConfig
from lorafit.config.schema import Config
from lorafit.data.renderer import Renderer


@dataclass(frozen=True)
class Stops:
    ends: set[int]  # the tokens with which it ends a reply or a tool call
    others: set[int]  # at which it stops too

    @classmethod
    def of(cls, renderer: Renderer) -> "Stops":
        ends = renderer.template.ends
        ids = set(
            renderer.template.tokenizer.convert_tokens_to_ids([token for token in (ends.reply, ends.call) if token])
        )
        stops = set(renderer.prompting.stop_ids)
        return cls(ids & stops, stops - ids)

    def instead_of(self, token: int) -> list[int]:
        """The teacher's other ways to stop, where the student's token is not its own."""
        return [] if token in self.ends else sorted((self.ends | self.others) - {token})


def teacher_stops(config: Config) -> Stops:
    """Of a teacher that is a model or an adapter. Without a tokenizer, none are known."""
    distill = config.distill
    assert distill.teacher is not None
    is_adapter = distill.kind == "adapter"
    path, revision = (
        (config.model.path, config.model.revision) if is_adapter else (distill.teacher, distill.teacher_revision)
    )
    model = ModelConfig(path=path, revision=revision, trust_remote_code=config.model.trust_remote_code)
    lora = LoraConfig(from_adapter=distill.teacher if is_adapter else None)
    with about_teacher():
        renderer = Renderer.new(Config(model=model, data=config.data, lora=lora))
        return Stops.of(renderer) if renderer.tokenizer else Stops(set(), set())


def with_teacher_stops(student: Renderer, config: Config) -> Renderer:
    """The student learns to write the teacher's end of turn too, so sampling must stop there."""
    if config.distill.kind == "server" or student.tokenizer is None:
        return student
    prompting, untrained = student.prompting, student.tokenizer.convert_tokens_to_ids(student.prompting.untrained)
    more = sorted(
        token
        for token in teacher_stops(config).ends - {*prompting.stop_ids, *untrained}
        if token < len(student.tokenizer)
    )
    return Renderer(student.model, student.tokenizer, prompting.but(stop_ids=[*prompting.stop_ids, *more]))
