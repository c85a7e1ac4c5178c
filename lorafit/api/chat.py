"""Answers from an adapter and from its base, in this process: to the user's messages, or to held-out examples."""

import math
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lorafit.backends.image_encoder import ImageEncoder
from lorafit.data.chat.conversation import Conversation
from lorafit.data.chat.messages import Message
from lorafit.data.chat.template import NEXT, QUESTION, ChatTemplate
from lorafit.data.datum import Datum
from lorafit.data.row import BadRow
from lorafit.data.tokens import Tokens, with_placeholders
from lorafit.errors import InputError, RunError
from lorafit.models.image import Image
from lorafit.rl.dialogue import completion_texts
from lorafit.runs.trained import Trained
from lorafit.sampling.decoder import Decoder
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.transformers_model import load_standalone

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
LONGEST_TOKEN = 128  # characters; a prompt with more for each token of the context is refused without tokenising it

TEXT_TOKENS = 32  # a document gives this many as the prompt, and as many again as the wanted answer
LEAST_TOKENS, MOST_TOKENS = 48, 512  # between these, an answer may be twice as long as the wanted one
CUT = "\N{HORIZONTAL ELLIPSIS}"


class ChatModel:
    """The loaded model. With `switches`, it can answer without the adapter too."""

    def __init__(self, trained: Trained, switches: bool) -> None:
        base = trained.base  # check this first, as a wrong base would also explain a missing tokenizer
        if trained.renderer.tokenizer is None:
            raise InputError(f"model.path: {trained.model.path} has no tokenizer, so it cannot read or write text.")
        self.trained, self.renderer, self.stop_ids = trained, trained.renderer, trained.prompting.stop_ids
        self._model, self._switches = load_standalone(trained.model, base), switches
        module = self._model.module
        self._decoder = Decoder(module, self.renderer.tokenizer, ImageEncoder(base, module.dtype, module.device))
        self._is_adapted: bool | None = False

    @property
    def context(self) -> int | None:
        """The most tokens that the model is made for."""
        return getattr(self._model.module.config.get_text_config(), "max_position_embeddings", None)

    def decoder(self, adapted: bool) -> Decoder:
        if adapted != self._is_adapted:
            self._is_adapted = None  # Ctrl-C may leave it half done
            if adapted:
                self._model.attach(self.trained.spec, self.trained.tensors(), for_good=not self._switches)
            else:
                self._model.detach()
            self._is_adapted = adapted
        return self._decoder

    def text(self, tokens: list[int], after: Sequence[int] = ()) -> str:
        """Some tokenizers drop the space before a first word, so a continuation needs what it comes `after`."""
        stop = self.trained.prompting.stop
        lead, whole = completion_texts(self.renderer.tokenizer, [[*after], [*after, *tokens]], self.stop_ids, stop)
        return whole[len(lead) :]


@dataclass(frozen=True)
class Settings:
    system: str | None
    raw: bool  # each message is text to continue, with no template and no history
    temperature: float
    max_tokens: int
    seed: int | None


@dataclass
class Chat:
    """One conversation, with the adapter or with the base."""

    speaker: ChatModel
    settings: Settings
    adapted: bool = True
    turns: list[Message] = field(default_factory=list)
    cut_at: int | None = None  # the last answer's tokens, if it ran out of them before its end

    def answer(self, message: str, images: Sequence[Image] = ()) -> Iterator[str]:
        """Yield the answer piece by piece. Only an answer that is read to its end joins the conversation."""
        asked: Message = {"role": "user", "content": message} | ({"images": list(images)} if images else {})
        request, shown, text = self._request(asked), "", ""
        for completion in self.speaker.decoder(self.adapted).stream(request):
            _require_finite(completion)
            text = self.speaker.text(completion.tokens, request.tokens if self.settings.raw else ())
            if len(ready := text.rstrip(UNFINISHED)) > len(shown):
                yield ready[len(shown) :]
                shown = ready
            self.cut_at = len(completion.tokens) if completion.truncated else None
        yield text[len(shown) :]
        if not self.settings.raw:
            self.turns = [*self.turns, asked, as_turn(text, self.speaker.renderer.template)]

    def _request(self, asked: Message) -> Request:
        settings, context = self.settings, self.speaker.context
        if context and (size := len(asked["content"]) + len(settings.system or "")) > LONGEST_TOKEN * context:
            raise InputError(f"The prompt has {size:,} characters, and the model takes {context:,} tokens.")
        try:
            tokens = self._as_document(asked["content"]) if settings.raw else self._as_prompt(asked)
        except BadRow as error:
            raise InputError(str(error).replace("refuses the row", "refuses the conversation")) from None
        if context and len(tokens) >= context:
            advice = " /clear starts again." if self.turns else ""
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the model takes {context:,}.{advice}")
        limit = min(settings.max_tokens, context - len(tokens)) if context else settings.max_tokens
        seed = secrets.randbits(63) if settings.seed is None else settings.seed + len(self.turns)
        prompting = self.speaker.trained.prompting
        return Request(tokens, 1, limit, seed, settings.temperature, prompting.stop, stop_ids=prompting.stop_ids)

    def _as_prompt(self, asked: Message) -> list[int]:
        system = self.settings.system
        first = [] if system is None else [{"role": "system", "content": system}]
        prompt = self.speaker.renderer.prompt(Conversation([*first, *self.turns, asked]))
        if "a system message" in prompt.omitted:
            raise InputError("--system: the chat template leaves it out. Put its words in the prompt instead.")
        return prompt.as_tokens()

    def _as_document(self, text: str) -> list[int]:
        """Tokenise the text as a `text` row begins, without the EOS that some tokenizers add."""
        tokens = self.speaker.renderer.text(text)[0].tolist()
        return tokens[:-1] if len(tokens) > 1 and tokens[-1] == self.speaker.renderer.eos_id else tokens


def as_turn(answer: str, template: ChatTemplate) -> Message:
    """Where special tokens set the reasoning apart, as gpt-oss's do, a template takes only what follows them."""
    parts = [part for part in template.control_tokens.split(answer) if part.strip()]
    return {"role": "assistant", "content": parts[-1] if parts else ""}


def _require_finite(completion: Completion) -> None:
    if not math.isfinite(completion.logprobs[-1]):
        raise RunError("The model's probabilities are not finite: the adapter has diverged, or --temperature is tiny.")


@dataclass(frozen=True)
class Answers:
    """A held-out example of SFT, as the base and the adapter answer it."""

    prompt: str  # the last thing that the user said, or the start of a document
    base: str
    adapter: str
    wanted: str


def held_out_answers(held_out: Sequence[Datum], trained: Trained, count: int) -> list[Answers]:
    """Answer greedily. The examples are spread evenly over the set, since a file may be sorted."""
    speaker, count = ChatModel(trained, switches=True), min(count, len(held_out))
    examples = [held_out[number * len(held_out) // count] for number in range(count)]
    base, adapter = ([_answer(speaker, each, adapted) for each in examples] for adapted in (False, True))
    found = []
    for example, before, after in zip(examples, base, adapter, strict=True):
        prompt, wanted = _parts(example)
        if vision := speaker.renderer.vision:
            prompt = with_placeholders(Tokens(prompt), vision, speaker.renderer.tokenizer)
        asked = speaker.text(prompt) if _is_text(example) else question_in(prompt, speaker.renderer.template)
        found.append(Answers(asked, before, after, _reply(speaker, example, wanted)))
    return found


def _answer(speaker: ChatModel, example: Datum, adapted: bool) -> str:
    """Decode one example alone, so that the answer is the one that `lorafit chat` gives."""
    prompt, wanted = _parts(example)
    limit = min(max(2 * len(wanted), LEAST_TOKENS), MOST_TOKENS)
    limit = max(min(limit, (speaker.context or sys.maxsize) - len(prompt)), 1)
    request = Request(prompt, 1, limit, seed=0, temperature=0.0, stop_ids=speaker.stop_ids)
    [[completion]] = speaker.decoder(adapted).decode([request], "")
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
    return Tokens(example.tokens, example.images)[:start], example.tokens[start:end].tolist()


def question_in(prompt: list[int], template: ChatTemplate) -> str:
    """Return the last user turn, or the whole prompt if the template does not mark such turns."""
    text = template.tokenizer.decode(prompt)
    # The text that these all have just before the question is what opens a user's turn.
    pasts = [[], *([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}] for reply in "AB")]
    samples = [template.sample(*past, QUESTION, as_prompt=True).partition(NEXT) for past in pasts]
    opening = os.path.commonprefix([before[::-1] for before, _, _ in samples])[::-1]  # noqa: RUF071  (not paths)
    text = text.removesuffix(samples[-1][2])
    return text.rpartition(opening)[2] if opening.strip() else text
