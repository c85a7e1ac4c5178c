"""How the teacher's tokens relate to the student's: they share a vocabulary, but may end a turn differently.

This is checked before the engine starts, so it imports no torch.
"""

import logging
from dataclasses import dataclass

from lorafit.config.engine import SAME_FAMILY, LoraConfig, ModelConfig, about_teacher
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.errors import InputError
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stops:
    """The tokens at which a teacher stops."""

    ends: set[int]  # These end a reply or a tool call.
    others: set[int]  # These are its other EOS tokens.

    @classmethod
    def of(cls, renderer: Renderer) -> "Stops":
        tokenizer, ends = renderer.template.tokenizer, renderer.template.ends
        ids = set(tokenizer.convert_tokens_to_ids([token for token in (ends.reply, ends.call) if token]))
        stops = set(renderer.prompting.stop_ids)
        return cls(ids & stops, stops - ids)

    def instead_of(self, token: int) -> list[int]:
        """Return the teacher's ways to stop in place of the student's `token`, if it would not end a turn so."""
        return [] if token in self.ends else sorted((self.ends | self.others) - {token})


def teacher_stops(config: Config) -> Stops:
    """Read the stops of a teacher that is a model or an adapter. A teacher with no tokenizer has none."""
    distill = config.distill
    assert distill.teacher is not None
    is_adapter = distill.kind == "adapter"
    path = config.model.path if is_adapter else distill.teacher
    revision = config.model.revision if is_adapter else distill.teacher_revision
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
    new_ends = teacher_stops(config).ends - {*prompting.stop_ids, *untrained}
    more = sorted(token for token in new_ends if token < len(student.tokenizer))
    return Renderer(student.model, student.tokenizer, prompting.but(stop_ids=[*prompting.stop_ids, *more]))


def check_vocabulary(plan: Plan) -> None:
    """Refuse a second model whose token ids mean other text than the student's. This reads no weights."""
    if plan.teacher is None or (tokenizer := load_tokenizer(plan.settings.model)) is None:
        return
    teacher = plan.teacher.settings.model
    with about_teacher():
        if (its_tokenizer := load_tokenizer(teacher)) is None:
            raise InputError(f"{teacher.path} has no tokenizer, so its vocabulary cannot be checked. Save one there.")
    ours, theirs = ({number: text for text, number in each.get_vocab().items()} for each in (tokenizer, its_tokenizer))
    # A model's table has more rows than its tokenizer has tokens, and how many more differs within a family.
    our_rows = plan.sizes.vocab if plan.sizes else len(ours)
    their_rows = plan.teacher.sizes.vocab if plan.teacher.sizes else len(theirs)
    theirs = {number: text for number, text in theirs.items() if not their_rows <= number < our_rows}  # no row
    different = sorted(number for number in ours | theirs if ours.get(number) != theirs.get(number))
    if refused := [number for number in different if number in ours or number >= our_rows]:
        to_them, to_us = (repr(each[refused[0]]) if refused[0] in each else "nothing" for each in (theirs, ours))
        raise InputError(
            f"distill.teacher: {teacher.path} has another vocabulary than {plan.settings.model.path}, in "
            f"{len(refused):,} of its tokens: {refused[0]} is {to_them} to the teacher and {to_us} to the student. "
            + SAME_FAMILY
        )
    if different:  # A chat model may name rows that its base leaves spare.
        log.warning(
            "distill.teacher: its tokenizer has %d tokens that the student's lacks, such as %r. The student can learn "
            "to write them, but they decode to nothing.",
            *(len(different), theirs[different[0]]),
        )
