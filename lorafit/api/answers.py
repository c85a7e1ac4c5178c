"""A few held-out examples of SFT, as the base and the adapter answer them."""

import os
import sys
from dataclasses import dataclass

import numpy as np

from lorafit.api.chat import ChatModel
from lorafit.config.schema import Config
from lorafit.data.chat.template import NEXT, QUESTION, ChatTemplate
from lorafit.data.datum import Datum
from lorafit.data.sft import load_sft
from lorafit.runs.trained import Trained
from lorafit.sampling.protocol import Request

TEXT_TOKENS = 32  # a document gives this many as the prompt, and as many again as the wanted answer
LEAST_TOKENS, MOST_TOKENS = 48, 512  # between these, an answer may be twice as long as the wanted one
CUT = "\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class Answers:
    prompt: str  # the last thing that the user said, or the start of a document
    base: str
    adapter: str
    wanted: str


def held_out_answers(config: Config, trained: Trained, count: int) -> list[Answers]:
    """Answer greedily. The examples are spread evenly over the set, since a file may be sorted."""
    speaker, held_out = ChatModel(trained, switches=True), load_sft(config, trained.renderer).eval
    assert held_out is not None
    count = min(count, len(held_out))
    examples = [held_out[number * len(held_out) // count] for number in range(count)]
    base, adapter = ([_answer(speaker, each, adapted) for each in examples] for adapted in (False, True))
    found = []
    for example, before, after in zip(examples, base, adapter, strict=True):
        prompt, wanted = _parts(example)
        asked = speaker.text(prompt) if _is_text(example) else question_in(prompt, speaker.renderer.template)
        found.append(Answers(asked, before, after, _reply(speaker, example, wanted)))
    return found


def _answer(speaker: ChatModel, example: Datum, adapted: bool) -> str:
    """Decode one example alone, so that the answer is the one that `lorafit chat` gives."""
    prompt, wanted = _parts(example)
    limit = min(max(2 * len(wanted), LEAST_TOKENS), MOST_TOKENS)
    limit = max(min(limit, (speaker.context or sys.maxsize) - len(prompt)), 1)
    [[completion]] = speaker.decoder(adapted).decode([Request(prompt, 1, limit, seed=0, temperature=0.0)], "")
    return _reply(speaker, example, completion.tokens)


def _reply(speaker: ChatModel, example: Datum, tokens: list[int]) -> str:
    text = speaker.text(tokens, after=_parts(example)[0] if _is_text(example) else ())
    return text if tokens[-1] in speaker.stop_ids else text + CUT


def _is_text(example: Datum) -> bool:
    return example.target_count == len(example) - 1


def _parts(example: Datum) -> tuple[list[int], list[int]]:
    """Return the tokens before the last turn that is trained on, and the tokens of that turn."""
    if _is_text(example):
        start = min(len(example) // 2, TEXT_TOKENS)
        end = start + TEXT_TOKENS
    else:
        end = int(np.flatnonzero(example.is_target)[-1]) + 1
        start = int(np.flatnonzero(~example.is_target[:end])[-1]) + 1
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()


def question_in(prompt: list[int], template: ChatTemplate) -> str:
    """Return the last user turn, or the whole prompt if the template does not mark such turns."""
    text = template.tokenizer.decode(prompt)
    # The text that these all have just before the question is what opens a user's turn.
    pasts = [[], *([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}] for reply in "AB")]
    samples = [template.sample(*past, QUESTION, as_prompt=True).partition(NEXT) for past in pasts]
    opening = os.path.commonprefix([before[::-1] for before, _, _ in samples])[::-1]  # noqa: RUF071  (not paths)
    text = text.removesuffix(samples[-1][2])
    return text.rpartition(opening)[2] if opening.strip() else text
