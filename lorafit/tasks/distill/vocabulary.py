"""The teacher scores the student's token ids, so each id must mean the same to both."""

import logging

from lorafit.config.distill import SAME_FAMILY, about_teacher
from lorafit.errors import InputError
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.plan import Plan

log = logging.getLogger(__name__)


def check_vocabulary(plan: Plan) -> None:
    """Of a teacher that is a second model. It reads no weights."""
    if plan.teacher is None or (tokenizer := load_tokenizer(plan.config.model)) is None:
        return
    teacher = plan.teacher.config.model
    with about_teacher():
        if (its_tokenizer := load_tokenizer(teacher)) is None:
            raise InputError(f"{teacher.path} has no tokenizer, so its vocabulary cannot be checked. Save one there.")
    ours, theirs = ({number: text for text, number in each.get_vocab().items()} for each in (tokenizer, its_tokenizer))
    # A model's table has more rows than its tokenizer has tokens, and how many more differs within a family.
    our_rows = plan.sizes.vocab if plan.sizes else len(ours)
    their_rows = plan.teacher.sizes.vocab if plan.teacher.sizes else len(theirs)
    theirs = {number: text for number, text in theirs.items() if not their_rows <= number < our_rows}  # has no row
    different = sorted(number for number in ours | theirs if ours.get(number) != theirs.get(number))
    if refused := [number for number in different if number in ours or number >= our_rows]:
        to_them, to_us = (repr(each[refused[0]]) if refused[0] in each else "nothing" for each in (theirs, ours))
        raise InputError(
            f"distill.teacher: {teacher.path} has another vocabulary than {plan.config.model.path}, in "
            f"{len(refused):,} of its tokens: {refused[0]} is {to_them} to the teacher and {to_us} to the student. "
            + SAME_FAMILY
        )
    if different:  # as when a chat model names rows that its base leaves spare
        log.warning(
            "distill.teacher: its tokenizer has %d tokens that the student's lacks, such as %r. The student can learn "
            "to write them, but they decode to nothing.",
            *(len(different), theirs[different[0]]),
        )
