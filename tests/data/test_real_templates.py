"""Every chat template that TRL ships, with every kind of row. Each piece is trained as served, or refused.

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

from lorafit.config.schema import Config
from lorafit.data.chat.template import UnfitTemplate
from lorafit.data.columns import Columns
from lorafit.data.row import BadRow
from lorafit.data.sft import SftEncoder
from tests.tokenizer import byte_tokenizer, renderer_for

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
    "a long tool loop": [ASK, *[CALLING, result(OSLO, "Drizzle")] * 3, REPLY],
    "parallel calls": [
        *[ASK, said("assistant", "", tool_calls=[OSLO, LIMA])],
        *[result(OSLO, "Drizzle"), result(LIMA, "Sunny"), REPLY],
    ],
}
OWN_PIECES = (
    "Soaking, matey.",
    "Dry by noon.",
    "One moment.",
    "Clouds hang low",
    "Wind is rising",
    "Oslo",
    "Lima",
    "14",
    "21",
)
OTHER_PIECES = (
    "Speak like a sailor",
    "Is it wet?",
    "And later?",
    "Drizzle",
    "Sunny",
    "Teatime",
    "Looks at the sky",
    "Reads a clock",
)
# After a call's result, these write the words that came with the call, and then serve a prompt with no turn open.
NEVER_OPEN_A_TURN = {"diffusion_gemma", "gemma4_v5", "gemma4_v10"}


@dataclass
class Example:
    text: str
    turns: list[tuple[str, str]]  # each run of targets: the text before it, and its own


class Model:
    """A real template, with a tokenizer in which its markers are tokens."""

    def __init__(self, name, folder, generation_config=True, **variables):
        self.name, source = name, (FOLDER / f"{name}.jinja").read_text()
        self.stops = next(stops for start, stops in STOPS.items() if re.match(start, name))
        special = [*self.stops, *SPECIAL.findall(source)]
        special += [f"<|{role}|>" for role in ("system", "user", "assistant", "tool") if "'<|' +" in source]
        self.tokenizer = byte_tokenizer(source, self.stops[0], special, ADDED.findall(source))
        self.stop_ids = self.tokenizer.convert_tokens_to_ids(self.stops)
        (folder / "config.json").write_text("{}")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self.stop_ids * generation_config}))
        model = {"path": str(folder), "chat_template_kwargs": variables}
        self.config = Config(model=model, data={"train": "rows", "max_length": 100_000})
        self.renderer = renderer_for(self.config, self.tokenizer)

    def encode(self, messages, **data):
        row = {"messages": messages, "tools": tools_of(messages)}
        encoded = SftEncoder(self.renderer, self.config.data.model_copy(update=data))(Columns(row, {}))
        assert encoded.events == []
        return [self._example(record) for record in encoded.records]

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
        options = {"tokenize": False, "chat_template": self.renderer.prompting.chat_template} | options
        return self.tokenizer.apply_chat_template(messages, tools=tools, **options)

    def through_first_stop(self, text):
        return re.match(f"(?s).*?(?:{'|'.join(map(re.escape, self.stops))}|$)", text)[0]


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def check_refusal(model, kind, messages, error):
    """transformers refuses the row too, or its rendering of some turn lacks a piece."""
    tools = tools_of(messages)
    try:
        texts = [model.apply(messages[: index + 1], tools) for index in replies_in(messages)]
    except jinja2.TemplateError:
        return
    assert isinstance(error, UnfitTemplate) and "set model.chat_template" in str(error), error
    if kind == "words beside a call" and model.name in NEVER_OPEN_A_TURN:
        return
    held = [piece for piece in (*OWN_PIECES, *OTHER_PIECES) if piece in str([messages, tools])]
    lost = [
        piece
        for piece in held
        if piece not in "".join(texts) and piece not in (*THOUGHT.values(), *MORE_THOUGHT.values())
    ]
    assert lost or ("Teatime" in held and "get_time" not in texts[-1].split("wet?")[1]), error


def replies_in(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def check_turns(model, messages, examples):
    """Each turn follows the prompt that it is served, and holds its own pieces and no others, up to its first stop."""
    tools, turns = tools_of(messages), [turn for example in examples for turn in example.turns]
    for index, (before, own) in zip(replies_in(messages), turns, strict=True):
        served = model.apply(messages[:index], tools, add_generation_prompt=True)
        assert before == served
        assert own == model.through_first_stop(own) and own.endswith(tuple(model.stops))
        assert [piece for piece in (*OWN_PIECES, *OTHER_PIECES) if piece in own] == [
            piece for piece in OWN_PIECES if piece in str(messages[index])
        ]
        assert all(piece in before for piece in OTHER_PIECES if piece in str([messages[:index], tools]))
        last_turn = before[-12:] + own
        assert last_turn.count("<think>") <= last_turn.count("</think>") <= 1
        after = model.apply(messages[: index + 1], tools)
        is_whole = all(piece in after[len(served) :] for piece in OWN_PIECES if piece in own)
        if after.startswith(served) and is_whole and after[len(served) :].count("</think>") < 2:
            written = model.through_first_stop(after[len(served) :])
            for stop in model.stops:  # the template may leave it to the next speaker
                written, own = written.removesuffix(stop), own.removesuffix(stop)
            assert own in (written, EMPTY_THOUGHT.sub("", written))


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
def test_every_piece_is_trained_as_served_or_the_row_is_refused(name, tmp_path):
    own, accepted = Model(name, tmp_path), {}
    for kind, messages in ROWS.items():
        print(kind)
        model = own
        try:
            try:
                examples = accepted[kind] = model.encode(messages)
            except UnfitTemplate as error:
                if not (switch := re.search(r"thinking off; set model.chat_template_kwargs.(\w+)=true", str(error))):
                    raise
                model = Model(name, tmp_path, **{switch[1]: True})
                examples = model.encode(messages)
        except BadRow as error:
            check_refusal(model, kind, messages, error)
            continue
        check_turns(model, messages, examples)
        if model is own and len(examples) == 1:
            check_second_opinion(model, messages, examples[0])
    assert accepted.keys() >= {"single turn", "several turns"}

    # A base model's generation config may know nothing of the template, which then has to tell where turns end.
    base = Model(name, tmp_path, generation_config=False)
    stops = base.renderer.prompting.stop_ids
    assert set(stops) <= set(own.stop_ids)
    for kind in accepted.keys() & {"reasoning in several turns", "a call and its result"}:
        assert base.encode(ROWS[kind]) == accepted[kind]
        assert accepted[kind][0].turns[-1][1].endswith(tuple(base.tokenizer.convert_ids_to_tokens(stops)))


@pytest.mark.parametrize(
    ("name", "reply", "trained"),
    [
        ("qwen2_5", REPLY | THOUGHT, "<think>\nClouds hang low\n</think>\n\nSoaking, matey.<|im_end|>"),
        ("glm4_7", REPLY, "</think>Soaking, matey.<|user|>"),
        ("deepseek_r1_distill", REPLY, f"\n</think>\n\nSoaking, matey.{STOPS['deepseek'][0]}"),
        ("gemma4", REPLY | THOUGHT, "<|channel>thought\nClouds hang low\n<channel|>Soaking, matey.<turn|>"),
    ],
)
def test_a_thought_is_written_as_the_family_writes_it(name, reply, trained, tmp_path):
    [example] = Model(name, tmp_path).encode([ASK, reply])
    assert example.turns[0][1] == trained


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "llama3_1", "glm4_7", "gptoss", "gemma4_v5", "mistral_medium_3_5"]
)
def test_a_long_conversation_is_trained_as_served(name, tmp_path):
    model, loop = Model(name, tmp_path), [CALLING, result(OSLO, "Drizzle")]
    messages = [SYSTEM, *[ASK, *loop * 3, REPLY] * 4, AGAIN, LATER]
    check_turns(model, messages, model.encode(messages))
