"""One episode's messages and tokens.

The model is always served the text that the chat template gives for the messages so far. Where that extends what it
has already read and written, only the new end is tokenised, so the sampled ids stay. Otherwise a new sequence starts.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property

from lorafit.config.schema import Config
from lorafit.data.chat.messages import Message, map_strings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import LAST, REPLY, Tools
from lorafit.data.prompts import Prompt
from lorafit.models.tokenizer import Tokenizer
from lorafit.rl.answers import opens_reasoning
from lorafit.rl.episode import Turn
from lorafit.rl.replies import Reply, ReplyParser
from lorafit.sampling.protocol import Completion

CUT = " [cut]"
PROMPT_END = 16  # tokens, enough for the tag with which a template opens the reasoning
LONGEST_TOKEN = 128  # characters; text beyond this many for each token that fits is cut without tokenising it
USUAL_TOKEN = 4  # characters


class Codec:
    """What all of a run's dialogues share."""

    def __init__(self, config: Config, renderer: Renderer, tools: Tools) -> None:
        self.config, self.renderer = config, renderer
        self.tokenizer, self.stop_ids = renderer.template.tokenizer, renderer.prompting.stop_ids
        self.longest_text = LONGEST_TOKEN * config.data.max_length  # in characters; no longer observation can fit
        self.parser: ReplyParser | None = None
        if config.grpo.is_interactive:
            self.template, self.parser = renderer.template, ReplyParser(renderer.template, tools)
            self.escaper = renderer.escaper

    def encode(self, text: str, after: str = "") -> list[int]:
        """`after` is the token before. A tokenizer may add a space at a text's start, or strip one after a token."""
        encoding = self.escaper.encode(after + text)
        return [token for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True) if start >= len(after)]


class Dialogue:
    def __init__(self, codec: Codec, prompt: Prompt, addition: str = "") -> None:
        """`addition` is what the environment adds to the prompt."""
        self._codec, self._prompt = codec, prompt
        self.asked = _extended(prompt.conversation.messages, addition)
        self.replies: list[Message] = []  # all that follows the prompt
        self.turns: list[Turn] = []
        self.text = ""  # of the model's last turn
        self.response_ids: list[int] = []  # the model's turns and what it read between them, as in TRL and verl
        self.starts_in_reasoning = False
        self.observations_cut = 0
        self.tokens = prompt.tokens  # what the model is served next
        self._known = 0  # how many of them earlier turns hold
        self._addition = addition
        if addition:
            self.tokens = codec.encode(self._served)

    @property
    def room(self) -> int:
        """For the next reply, in tokens."""
        config = self._codec.config
        return min(config.rollout.max_new_tokens, config.data.max_length - len(self.tokens))

    @property
    def response(self) -> str:
        """The text of all that followed the prompt, as verl decodes it."""
        return self._codec.tokenizer.decode(self.response_ids, skip_special_tokens=True)

    def add_reply(self, completion: Completion) -> Reply:
        codec = self._codec
        [self.text] = completion_texts(codec.tokenizer, [completion.tokens], codec.stop_ids, codec.config.rollout.stop)
        self.starts_in_reasoning = opens_reasoning(codec.tokenizer.decode(self.tokens[-PROMPT_END:]))
        self.turns.append(Turn(self.tokens[self._known :], completion, continues=self._known > 0))
        self.tokens = self.tokens + completion.tokens
        self.response_ids += completion.tokens
        reply = Reply({"role": "assistant", "content": self.text})
        if codec.parser:
            calls_so_far = sum(message["role"] == "tool" for message in self.replies)
            reply = codec.parser.parse(self._served, self.text, calls_so_far, completion.truncated)
            self._escaped.append(codec.parser.for_template(reply.message, self.text))
        self.replies.append(reply.message)
        return reply

    def observe(self, observations: list[Message]) -> bool:
        """Add what the model reads next, cut if need be. False if there is no room for another turn.

        The next reply keeps its `rollout.max_new_tokens`, or half of what is left where that is less.
        """
        most, new_tokens = self._codec.config.data.max_length, self._codec.config.rollout.max_new_tokens

        def serve(characters: int) -> tuple[str, list[int], int]:
            return self._serve([self._hidden(_shortened(message, characters)) for message in observations])

        longest = max(len(message["content"]) for message in observations)
        # The text that is tokenised grows only while it fits, so the work follows what is kept.
        characters = min(longest, USUAL_TOKEN * most)
        served, tokens, known = serve(characters)
        while characters < longest and len(tokens) <= most:
            characters = min(longest, 2 * characters)
            served, tokens, known = serve(characters)
        if len(tokens) > most - new_tokens:
            left = most - len(serve(0)[1])
            if left < 1:
                return False
            limit = most - min(new_tokens, (left + 1) // 2)
            if len(tokens) > limit:
                characters = bisect_left(range(1, characters), True, key=lambda count: len(serve(count)[1]) > limit)
                served, tokens, known = serve(characters)
        shown = [_shortened(message, characters) for message in observations]
        self.observations_cut += sum(one != other for one, other in zip(shown, observations, strict=True))
        self.replies += shown
        self.response_ids += tokens[known:] if known else self._alone(shown)
        self._escaped += map(self._hidden, shown)
        self._served, self.tokens, self._known = served, tokens, known
        return True

    def _serve(self, observations: list[Message]) -> tuple[str, list[int], int]:
        """The next prompt's text, its tokens, and how many of those the sequence in hand holds."""
        codec, last = self._codec, self.tokens[-1]
        served = self._render([*self._escaped, *observations])
        end = codec.tokenizer.decode([last]) if last in codec.stop_ids else ""
        so_far = self._served + self.text + end
        if served.startswith(so_far):
            return served, self.tokens + codec.encode(served[len(so_far) :], after=end), len(self.tokens)
        return served, codec.encode(served), 0

    def _alone(self, observations: list[Message]) -> list[int]:
        """The tokens that these would add after the last reply, had the template left the history as it was."""
        codec, last = self._codec, self.tokens[-1]
        reply: Message = REPLY
        if calls := self._escaped[-1].get("tool_calls"):
            marked = [call | {"function": call["function"] | {"arguments": {"text": LAST}}} for call in calls]
            reply = {"role": "assistant", "content": "", "tool_calls": marked}
        whole = self._render([*self._escaped[: len(self.asked)], reply, *map(self._hidden, observations)])
        text = whole.split(LAST, len(calls) if calls else 1)[-1]
        if end := codec.template.ends and codec.template.ends.pattern.search(text):
            text = text[end.end() if last in codec.stop_ids else end.start() :]
        return codec.encode(text)

    @cached_property
    def _escaped(self) -> list[Message]:
        """The messages as they are rendered: what came from outside cannot spell a control token."""
        codec, asked = self._codec, self._prompt.conversation.messages
        if as_text := codec.config.data.special_tokens_as_text:
            asked = map_strings(asked, lambda text: codec.renderer.escape(text, as_text))
        return _extended(asked, codec.escaper.hide(self._addition))

    @cached_property
    def _served(self) -> str:
        """The text of the latest prompt."""
        return self._render(self._escaped)

    def _render(self, messages: list[Message]) -> str:
        row = self._prompt.conversation
        return self._codec.template.render(messages, row.tools, True, row.variables)

    def _hidden(self, message: Message) -> Message:
        return message | {"content": self._codec.escaper.hide(message["content"])}


def _extended(messages: list[Message], addition: str) -> list[Message]:
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + addition}]


def _shortened(message: Message, characters: int) -> Message:
    content = message["content"]
    return message if len(content) <= characters + len(CUT) else message | {"content": content[:characters] + CUT}


def completion_texts(
    tokenizer: Tokenizer, completions: Sequence[list[int]], stop_ids: Collection[int], stop_strings: Sequence[str]
) -> list[str]:
    """Tags such as `</think>` stay even if they are special tokens. The end-of-turn token and padding do not."""
    filler = [token for token in (tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token) if token]
    unasked = [token for token in filler if not any(token in stop for stop in stop_strings)]
    hidden = {*stop_ids, *tokenizer.convert_tokens_to_ids(unasked)}
    return [tokenizer.decode([token for token in tokens if token not in hidden]) for tokens in completions]
