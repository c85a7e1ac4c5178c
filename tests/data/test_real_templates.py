"""Every chat template that TRL ships, with every kind of row. No case may be wrong without a warning.

What is right comes from transformers' own renderings and the real models' stop tokens. TRL's `_training` copies mark
the assistant's tokens, which gives a second opinion.
"""

import json
import re
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import compress, groupby
from pathlib import Path

import jinja2
import pytest

from lorafit.config.model import ModelConfig
from lorafit.data.columns import Columns
from lorafit.data.row import BadRow
from lorafit.data.sft import SftEncoder
from lorafit.data.template import UnfitTemplate, stop_token_ids
from lorafit.data.tokens import Vocabulary
from tests.tokenizer import byte_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
ORIGINALS = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))

BAR = "\N{FULLWIDTH VERTICAL LINE}"
# By the start of a template's name: the tokenizer's EOS, then the other tokens that end a turn or a call.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [f"<{BAR}end▁of▁sentence{BAR}>"],
    "gemma4|diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<eos>", "<end_of_utterance>"],
    "inkling": ["<eos>", "<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama3": ["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<eos>", "<|eot|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "lfm2|nemotron|olmo|phi4|qwen|smollm": ["<|endoftext|>", "<|im_end|>"],
}
SPECIAL = re.compile(
    rf"""<[|{BAR}][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_\w+>|<sop>|</?s>|\[/?[A-Z_]{{4,}}\]|\[gMASK\]"""
)
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")  # tokens, but not special
EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")


def said(role, text, **more):
    return {"role": role, "content": text} | more


def call(number, name, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(made, text):
    return said("tool", text, name=made["function"]["name"], tool_call_id=made["id"])


def tool(name, description, **types):
    properties = {key: {"type": kind, "description": f"Which {key}"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("get_weather", "Looks at the sky", city="string", days="integer"), tool("get_time", "Reads a clock")]
OSLO, LIMA = call(1, "get_weather", city="Oslo", days=14), call(2, "get_weather", city="Lima", days=21)
CLOCK = call(3, "get_time")
SYSTEM, ASK, AGAIN = said("system", "Speak like a sailor"), said("user", "Is it wet?"), said("user", "And later?")
REPLY, LATER = said("assistant", "Soaking, matey."), said("assistant", "Dry by noon.")
THOUGHT, MORE_THOUGHT = {"reasoning_content": "Clouds hang low"}, {"reasoning_content": "Wind is rising"}
CALLING = said("assistant", "", tool_calls=[OSLO])
ROWS = {
    "single turn": [ASK, REPLY],
    "several turns": [ASK, REPLY, AGAIN, LATER],
    "system": [SYSTEM, ASK, REPLY],
    "system and several turns": [SYSTEM, ASK, REPLY, AGAIN, LATER],
    "reasoning": [ASK, REPLY | THOUGHT],
    "reasoning in the text": [ASK, said("assistant", "<think>\nClouds hang low\n</think>\n\nSoaking, matey.")],
    "reasoning in several turns": [ASK, REPLY | THOUGHT, AGAIN, LATER | MORE_THOUGHT],
    "a call": [ASK, CALLING],
    "a call without arguments": [ASK, said("assistant", "", tool_calls=[CLOCK]), result(CLOCK, "Teatime"), REPLY],
    "a call and its result": [ASK, CALLING, result(OSLO, "Drizzle"), REPLY],
    "reasoning and a call": [ASK, CALLING | THOUGHT, result(OSLO, "Drizzle"), REPLY | MORE_THOUGHT, AGAIN, LATER],
    "words beside a call": [ASK, CALLING | {"content": "One moment."}, result(OSLO, "Drizzle"), REPLY],
    "words beside a last call": [ASK, CALLING | {"content": "One moment."}],
    "a long tool loop": [ASK, *[CALLING, result(OSLO, "Drizzle")] * 6, REPLY],
    "parallel calls": [
        *[ASK, said("assistant", "", tool_calls=[OSLO, LIMA])],
        *[result(OSLO, "Drizzle"), result(LIMA, "Sunny"), REPLY],
    ],
}
# A piece of those rows, and the words by which a warning names it.
OWN_PIECES = {
    "Soaking, matey.": "text of a reply", "Dry by noon.": "text of a reply", "One moment.": "text beside a tool call",
    "Clouds hang low": "reasoning", "Wind is rising": "reasoning", "Oslo": None, "Lima": None, "14": None, "21": None,
}  # fmt: skip
OTHER_PIECES = {
    "Speak like a sailor": "system message", "Is it wet?": None, "And later?": None, "Drizzle": None, "Sunny": None,
    "Teatime": None, "Looks at the sky": "tools", "Reads a clock": "tools",
}  # fmt: skip


@dataclass
class Example:
    text: str
    turns: list[tuple[str, str]]  # each run of targets: the text before it, and its own


class Model:
    """A real template, with a tokenizer in which its markers are tokens."""

    def __init__(self, name, folder, generation_config=True):
        self.name, source = name, (FOLDER / f"{name}.jinja").read_text()
        self.stops = next(stops for start, stops in STOPS.items() if re.match(start, name))
        special = [*self.stops, *SPECIAL.findall(source)]
        special += [f"<|{role}|>" for role in ("system", "user", "assistant", "tool") if "'<|' +" in source]
        self.tokenizer = byte_tokenizer(source, self.stops[0], special, ADDED.findall(source))
        self.stop_ids = self.tokenizer.convert_tokens_to_ids(self.stops)
        (folder / "config.json").write_text("{}")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self.stop_ids * generation_config}))
        self.config = ModelConfig(path=str(folder))
        self.vocabulary = Vocabulary(self.config, self.tokenizer)

    def encode(self, messages, split_turns=False):
        row = {"messages": messages, "tools": tools_of(messages)}
        encoded = SftEncoder(self.vocabulary, 100_000, split_turns)(Columns(row, {}))
        return [self._example(record) for record in encoded.records], "\n".join(encoded.events)

    def _example(self, record):
        text, turns, pairs = "", [], zip(record.is_target.tolist(), record.tokens.tolist(), strict=True)
        for is_target, run in groupby(pairs, lambda pair: pair[0]):
            piece = self.tokenizer.backend_tokenizer.decode([token for _, token in run], skip_special_tokens=False)
            turns += [(text, piece)] * is_target
            text += piece
        return Example(text, turns)

    def apply(self, messages, tools, **options):
        """transformers' rendering, of the messages in the form that the template takes."""
        if re.match("idefics|llava|smolvlm$", self.name):
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        if re.match("deepseekv3", self.name):
            messages = json.loads(json.dumps(messages))
            for made in (made for turn in messages for made in turn.get("tool_calls", [])):
                made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
        messages = [
            turn | {"thinking": turn[key]} if (key := "reasoning_content") in turn else turn for turn in messages
        ]
        options = {"tokenize": False, "chat_template": self.vocabulary.template.source(tools)} | options
        return self.tokenizer.apply_chat_template(messages, tools=tools, **options)

    def through_first_stop(self, text):
        return re.match(f"(?s).*?(?:{'|'.join(map(re.escape, self.stops))}|$)", text)[0]


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def check_refusal(model, messages, error):
    """transformers refuses the row too, or its rendering lacks a call or a result."""
    try:
        text = model.apply(messages, tools_of(messages))
    except jinja2.TemplateError:
        return
    assert isinstance(error, UnfitTemplate), error
    held = [piece for piece in ("Oslo", "Lima", "Drizzle", "Teatime") if piece in str(messages)]
    assert any(piece not in text for piece in held) or ("Teatime" in held and "get_time" not in text.split("wet?")[1])


def check_pieces(messages, examples, notes):
    row = str([messages, tools_of(messages)])
    trained = "".join(own for example in examples for _, own in example.turns)
    whole = "".join(example.text for example in examples)
    for pieces, place in ((OWN_PIECES, trained), (OTHER_PIECES, whole)):
        for piece, name in pieces.items():
            if piece in row and piece not in place:
                assert name and name in notes, f"{piece!r} is lost"
    assert not [piece for piece in OTHER_PIECES if piece in trained]


def check_turns(model, messages, examples, notes):
    """Each turn follows the prompt that it is served, and holds what the template writes there up to the first stop."""
    tools, turns = tools_of(messages), [turn for example in examples for turn in example.turns]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(turns) == len(replies)
    for index, (before, own) in zip(replies, turns, strict=True):
        is_earlier = index != replies[-1] and len(examples) == 1
        served = model.apply(messages[:index], tools, add_generation_prompt=True)
        after = model.apply(messages[: index + 1], tools)
        assert own == model.through_first_stop(own)
        assert own.endswith(tuple(model.stops)) or (is_earlier and "does not stop" in notes)
        if before != served:
            assert ("earlier turns" if is_earlier else "is served a prompt that ends in") in notes
        elif after.startswith(served) and not (is_earlier and notes):
            written = model.through_first_stop(after[len(served) :])
            for stop in model.stops:  # the last turn's may be left out, or be another
                written, own = written.removesuffix(stop), own.removesuffix(stop)
            assert own == written or (is_earlier and own == EMPTY_THOUGHT.sub("", written))


def check_second_opinion(model, messages, example):
    """Where TRL's copy writes the same text, it marks the same words. It differs on headers and on ends of turn."""
    copy = FOLDER / f"{model.name}_training.jinja"
    if not copy.exists():
        return
    options = {"chat_template": copy.read_text(), "tokenize": True, "return_assistant_tokens_mask": True}
    theirs = model.apply(messages, tools_of(messages), **options)
    if model.tokenizer.decode(theirs["input_ids"]) in example.text:
        marked = model.tokenizer.decode(list(compress(theirs["input_ids"], theirs["assistant_masks"])))
        assert words("".join(own for _, own in example.turns)) == words(marked)


def words(text):
    untagged = ADDED.sub(" ", SPECIAL.sub(" ", text))
    return [word for word in re.findall(r"\w+", untagged) if word.lower() not in ("assistant", "model")]


@pytest.mark.parametrize("name", ORIGINALS)
def test_no_row_is_silently_wrong(name, tmp_path):
    model, accepted = Model(name, tmp_path), {}
    for kind, messages in ROWS.items():
        print(kind)
        try:
            examples, notes = accepted[kind] = model.encode(messages)
        except BadRow as error:
            check_refusal(model, messages, error)
            continue
        check_pieces(messages, examples, notes)
        check_turns(model, messages, examples, notes)
        if not notes:
            check_second_opinion(model, messages, examples[0])
        if "split_turns" in notes:
            examples, notes = model.encode(messages, split_turns=True)
            assert "split_turns" not in notes
            check_pieces(messages, examples, notes)
            check_turns(model, messages, examples, notes)
    assert accepted.keys() >= {"single turn", "several turns", "reasoning"}

    # A base model's generation config may know nothing of the template, which then has to tell where turns end.
    base = Model(name, tmp_path, generation_config=False)
    stops = stop_token_ids(base.tokenizer, base.config)
    assert set(stops) <= set(model.stop_ids)
    for kind in accepted.keys() & {"reasoning in several turns", "a call and its result"}:
        assert base.encode(ROWS[kind]) == accepted[kind]
        assert accepted[kind][0][0].turns[-1][1].endswith(tuple(base.tokenizer.convert_ids_to_tokens(stops)))
