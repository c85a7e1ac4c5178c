"""A tool call is read as the model meant it, or is malformed. The templates are real, but for two of Mistral's."""

import json

import pytest

from lorafit.errors import InputError
from lorafit.rl.replies import ReplyParser
from tests.data.test_real_templates import ADDED, FOLDER, SPECIAL
from tests.tokenizer import byte_tokenizer, template_of

TYPES = {
    "names": {"type": "array", "items": {"type": "string"}},
    "count": {"type": "integer"},
    "price": {"type": "number", "nullable": True},
    "urgent": {"type": "boolean"},
    "seats": {"type": "object"},
    "note": {"type": "string"},
}
PROPERTIES = {name: schema | {"description": name} for name, schema in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": "book", "description": "Books", "parameters": PARAMETERS}}]
ARGUMENTS = {"count": 12, "names": ["Ann", "Bo"], "note": "007", "price": 1.5, "seats": {"Ann": 1}, "urgent": False}
QUESTION = {"role": "user", "content": "Book it"}

# The trl wheel lacks these two. They write calls as Mistral Nemo and Small 3.2 do, and insist on their ids.
MISTRAL = """
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
    {%- for call in m.tool_calls or [] if call.id | length != 9 or not call.id.isalnum() %}
        {{- raise_exception('bad id') }}
    {%- endfor %}
    {%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]
    {%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}[/TOOL_RESULTS]
    {%- elif m.tool_calls %}CALLS_HERE</s>
    {%- else %}{{ m.content }}</s>{% endif %}
{%- endfor %}"""
NEMO = """[TOOL_CALLS][{% for call in m.tool_calls %}{{ dict(call.function, id=call.id) | tojson }}\
{{ ', ' if not loop.last }}{% endfor %}]"""
SMALL = """{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}\
[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"""
WRITTEN_HERE = {"nemo": MISTRAL.replace("CALLS_HERE", NEMO), "small_3_2": MISTRAL.replace("CALLS_HERE", SMALL)}
STOPS = {
    "qwen2_5": "<|im_end|>", "qwen3_coder": "<|im_end|>", "qwen3_5_nothink": "<|im_end|>", "llama3_1": "<|eot_id|>",
    "nemotron_3_nano": "<|im_end|>", "gptoss": "<|call|>", "gemma4": "<|tool_response>", "glm4moe": "<|observation|>",
    "glm4_7": "<|observation|>", "mistral_medium_3_5": "</s>", "mistral_large_4": "</s>", "nemo": "</s>",
    "small_3_2": "</s>",
}  # fmt: skip


def reader(name):
    source = WRITTEN_HERE.get(name) or (FOLDER / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(source, STOPS[name], sorted(set(SPECIAL.findall(source))), sorted(ADDED.findall(source)))
    template = template_of(tokenizer)
    return template, ReplyParser(template, TOOLS)


def written(template, name, *calls):
    """A turn with these calls, as the template writes it."""
    whole = template.render([QUESTION, {"role": "assistant", "content": "", "tool_calls": list(calls)}], TOOLS)
    return whole.partition(QUESTION["content"])[2].rstrip().removesuffix(STOPS[name])


def booking(arguments, id="Ab3dEf7hI"):
    return {"id": id, "type": "function", "function": {"name": "book", "arguments": arguments}}


def read(parser, text):
    """Each call's arguments, or None for a malformed reply."""
    reply = parser.parse("", text)
    return None if reply.malformed else [call["function"]["arguments"] for call in reply.calls]


@pytest.mark.parametrize("name", STOPS)
def test_a_call_is_read_whole_or_not_at_all_wherever_it_is_cut(name):
    template, parser = reader(name)
    text = written(template, name, booking(ARGUMENTS))
    assert json.dumps(read(parser, text)) == json.dumps([ARGUMENTS])
    assert [text[:end] for end in range(len(text)) if read(parser, text[:end]) not in (None, [], [ARGUMENTS])] == []
    assert read(parser, text[: text.index("12") + 1]) is None


@pytest.mark.parametrize("name", WRITTEN_HERE)
def test_mistrals_calls_keep_the_models_ids_where_the_template_takes_them(name):
    template, parser = reader(name)
    calls = [booking({"count": 1}), booking({"count": 2}, id="123456789")]
    text = written(template, name, *calls)
    assert parser.parse("", text).calls == calls
    mended = parser.parse("", text.replace("123456789", "call_2")).calls
    assert "call00002" in written(template, name, *mended)


def xml(*pairs, function="book"):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<function={function}>\n{values}</function>\n"


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4_7"])
def test_bare_text_gets_the_declared_type_or_is_malformed(name):
    template, parser = reader(name)
    meant = {
        ("names", "['Ann', 'Bo']"): ["Ann", "Bo"], ("names", "('Ann',)"): ["Ann"],
        ("seats", "{'Ann': True, 'Bo': None}"): {"Ann": True, "Bo": None}, ("urgent", "True"): True,
        ("urgent", "FALSE"): False, ("urgent", "0"): False, ("count", "3.0"): 3, ("count", "007"): 7,
        ("price", "None"): None, ("price", "2"): 2, ("note", "['Ann']"): "['Ann']", ("note", "  null"): "  null",
        ("note", ""): "", ("names", ' ["O\'Hara"] '): ["O'Hara"],
    }  # fmt: skip
    unclear = [("names", "Ann, Bo"), ("names", "['Ann'"), ("names", "[print(1)]"), ("count", "1,000"), ("count", "2.5")]
    unclear += [("count", "true"), ("urgent", "maybe"), ("price", "NaN"), ("price", "1e999"), ("seats", "{'Ann'")]
    unclear += [("names", "[" * 500 + "]" * 500), ("names", r"['\ud83d']")]
    found = {pair: read(parser, written(template, name, booking(dict([pair])))) for pair in [*meant, *unclear]}
    expected = {(key, text): [{key: value}] for (key, text), value in meant.items()} | dict.fromkeys(unclear)
    assert repr(found) == repr(expected)


def test_qwens_xml_loses_no_part():
    _, parser = reader("qwen3_coder")
    one, two = xml(("count", 1), ("note", "a")), xml(("count", 2))
    both = [{"count": 1, "note": "a"}, {"count": 2}]
    meant = {
        one + two: both,
        one.replace("</function>", "") + two: both,
        two.replace("</function>", ""): [{"count": 2}],
        xml(): [{}],
    }
    unclear = [
        one.replace("</parameter>", "", 1),
        two.replace("</parameter>", ""),
        xml(("count", 1), ("count", 2)),
        xml(("note", "a</parameter>b")),
        two.replace("<parameter=count>", "<parameter count>"),
        two + "and then",
        '{"name": "book"}',
    ]
    found = {body: read(parser, f"<tool_call>\n{body}</tool_call>") for body in [*meant, *unclear]}
    assert found == meant | dict.fromkeys(unclear)
    assert read(parser, f"I will.\n{two}</tool_call>\n{two}") == [{"count": 2}] * 2


def test_a_json_call_loses_no_part():
    _, parser = reader("qwen2_5")
    meant = {
        '{"name": "book", "parameters": {"count": 1}}': [{"count": 1}],
        '{"name": "book", "arguments": "{\\"count\\": 1}"}': [{"count": 1}],
        '{"name": "book", "arguments": {"count": "1", "names": "[\'Ann\']"}}': [{"count": 1, "names": ["Ann"]}],
        '{"name": "book", "arguments": {"note": "\\ud83d\\ude00"}}': [{"note": "\N{GRINNING FACE}"}],
        '[{"name": "book"}, {"name": "book"}]': [{}, {}],
    }
    unclear = [
        '{"name": "book", "count": 1}',
        '{"name": "book", "arguments": {"count": 1, "count": 2}}',
        '{"name": "book", "arguments": {}}\n{"name": "book", "arguments": {}}',
        '{"name": "book", "arguments": {"price": NaN}}',
        '{"name": "book", "arguments": {"seats": {"\\ud83d": 1}}}',
        '{"name": "\\ud83d", "arguments": {}}',
        '{"name": "book", "arguments": {"names": %s}}' % ("[" * 300 + "]" * 300),
        '{"name": "book", "arguments": {"count": %s}}' % ("9" * 5000),
        "[]",
    ]
    found = {body: read(parser, f"<tool_call>\n{body}\n</tool_call>") for body in [*meant, *unclear]}
    assert found == meant | dict.fromkeys(unclear)


def test_a_cut_call_does_not_run_in_a_form_that_only_the_tokenizer_knows():
    from trl.chat_template_utils import lfm2_2_5_template

    source = (FOLDER / "lfm2_2_5.jinja").read_text()
    tokenizer = byte_tokenizer(source, "<|im_end|>", sorted(set(SPECIAL.findall(source))))
    with pytest.raises(InputError, match="can read back"):
        ReplyParser(template_of(tokenizer), TOOLS)
    tokenizer.response_template = lfm2_2_5_template
    parser = ReplyParser(template_of(tokenizer), TOOLS)
    assert read(parser, "<|tool_call_start|>[book(count=12)]<|tool_call_end|>") == [{"count": 12}]
    assert parser.parse("", "<|tool_call_start|>[book(count=1", is_cut=True).malformed
