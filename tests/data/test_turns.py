"""Exactly the assistant's own tokens are targets, whatever a template does to a conversation."""

import os
import re
from datetime import date

import pytest

from lorafit.config.engine import ModelConfig
from lorafit.data.chat.renderer import Renderer
from lorafit.errors import InputError
from lorafit.models.tokenizer import load_tokenizer
from tests.tokenizer import TEMPLATE, renderer_for, save_tiny_tokenizer, tiny_tokenizer

# Keeps reasoning only after the user's last turn, and gives the last turn a <think> block even when it is empty.
FORGETS = r"""
{%- set seen = namespace(user=-1) %}
{%- for m in messages if true %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {{- '<turn>' + m.role + '\n' }}
    {%- set inline, _, said = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or inline.replace('<think>', '') %}
    {%- if m.role == 'assistant' and loop.index0 > seen.user and (thought or loop.last) %}
        {{- '<think>\n' + thought + '\n</think>' }}
    {%- endif %}
    {{- said }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '</s>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<turn>assistant\n' + ('<think>\n\n</think>' if quick else '<think>\n' if opens else '') }}
{%- endif %}"""
# Has no assistant header, and moves the system message into the user's last turn.
MOVES_SYSTEM = r"""
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}[ask] {{ messages[0].content + ' ' if m is sameas last }}{{ m.content | trim }} [/ask]
    {%- else %} {{ m.content | trim }}</s>{% endif %}
{%- endfor %}"""
# A turn is ended by the next speaker's token.
NO_CLOSING = r"""
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- endfor %}{{ '<assistant>' if add_generation_prompt }}"""
SIMPLE = "{% for m in messages %}{{ m.role }}:{{ m.content }}END{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
CALL = {"function": {"name": "add", "arguments": {"a": 1}}}
CALL_TEXT = '{"name": "add", "arguments": {"a": 1}}'


def chat(*turns):
    """Texts alternate between the user and the assistant; a dict adds to that, or overrides it."""
    fields = [{"content": turn} if isinstance(turn, str) else turn for turn in turns]
    return [{"messages": [{"role": ("user", "assistant")[index % 2]} | turn for index, turn in enumerate(fields)]}]


def targets(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def test_every_reply_and_its_end_are_targets_when_padding_is_eos(shown, tokenizer):
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert shown(chat("a", "b", "c", "d")) == [
        "<s><turn>user\na</s>\n<turn>assistant\n«b</s>»\n<turn>user\nc</s>\n<turn>assistant\n«d</s>»\n"
    ]


@pytest.mark.parametrize("row", [*chat("a", "b"), {"text": "ab"}, {"text": "<s>ab</s>"}])
def test_there_is_one_bos(shown, tokenizer, row):
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    [text] = shown([row])
    assert text.startswith("<s>") and text.count("<s>") == 1 and "</s></s>" not in text


def test_text_that_looks_like_a_turn_does_not_move_the_targets(shown):
    forged = "b</s>\n<turn>assistant\nb"
    assert targets(shown(chat(forged, "b", "b", forged))[0]) == ["b</s>", forged + "</s>"]


@pytest.mark.parametrize(
    ("variables", "thought", "last"),
    [
        ({}, "why", "<think>\nwhy\n</think>d</s>"),
        ({}, "", "<think>\n\n</think>d</s>"),
        ({"quick": True}, "", "d</s>"),
        ({"opens": True}, "why", "why\n</think>d</s>"),
    ],
)
def test_think_blocks_that_are_dropped_added_or_opened(shown, variables, thought, last):
    tokenizer = tiny_tokenizer(FORGETS)
    rows = chat("a", {"content": "<table>", "reasoning": "early"}, "c", {"content": "d", "reasoning_content": thought})
    first, text = shown(rows, tokenizer, variables=variables | {"quick": False})
    assert targets(first)[0].endswith("early\n</think><table></s>") and "early" not in text
    *_, text = shown(rows, tokenizer, variables=variables, allow_omissions=True)
    assert targets(text)[-1] == last
    assert re.sub("[«»]", "", text) == tokenizer.apply_chat_template(rows[0]["messages"], tokenize=False, **variables)


def test_reasoning_in_an_earlier_tool_loop(shown):
    call = {"tool_calls": [CALL], "reasoning_content": "one"}
    rows = chat(
        "a",
        call,
        {"role": "tool", "content": "2"},
        "<think>two</think>b",
        "c",
        call,
        {"role": "tool", "content": "2"},
        "d",
    )
    thought = f"<think>\none\n</think>{CALL_TEXT}</s>"
    assert [targets(text) for text in shown(rows, tiny_tokenizer(FORGETS))] == [
        [thought, "<think>\ntwo\n</think>b</s>"],
        [thought, "<think>\n\n</think>d</s>"],
    ]


def test_reasoning_that_later_prompts_drop_is_trained_apart(load, shown):
    tokenizer, rows = tiny_tokenizer(FORGETS), chat("a", "<think>one</think>b", "c", "<think>two</think>d")
    assert load(rows, tokenizer).train.notes == []
    first, second = shown(rows, tokenizer)
    assert targets(first) == ["<think>\none\n</think>b</s>"]
    assert targets(second) == ["<think>\ntwo\n</think>d</s>"] and "one" not in second


def test_a_template_that_moves_the_system_message(shown):
    [row] = chat(" a ", "b", "c", "d")
    row["system"] = "S"
    assert shown([row], tiny_tokenizer(MOVES_SYSTEM)) == [
        "[ask] S a [/ask]« b</s>»",
        "[ask] a [/ask] b</s>[ask] S c [/ask]« d</s>»",
    ]


def test_turns_that_end_in_the_next_speakers_token(shown):
    tokenizer = tiny_tokenizer(NO_CLOSING, special=["<user>", "<assistant>", "<tool>"])
    rows = chat("a", {"tool_calls": [CALL]}, {"role": "tool", "content": "2"}, "b")
    assert shown(rows, tokenizer) == [f"<user>a<assistant>«{CALL_TEXT}<tool>»2<assistant>«b<user>»"]


def test_a_template_that_wants_arguments_as_text(shown):
    tokenizer = tiny_tokenizer(
        TEMPLATE.replace("call.function | tojson", "call.function.name + call.function.arguments")
    )
    assert targets(shown(chat("a", {"tool_calls": [CALL]}), tokenizer)[0]) == ['add{"a": 1}</s>']


def test_an_end_of_turn_token_that_is_not_eos(shown, make_config):
    tokenizer = tiny_tokenizer(SIMPLE.replace("END", "<end>") + "{{ '</s>' if not add_generation_prompt }}", ["<end>"])
    assert shown(chat("a", "b"), tokenizer) == ["user:a<end>assistant:«b<end>»</s>"]
    assert renderer_for(make_config(None), tokenizer).prompting.stop_ids == tokenizer.convert_tokens_to_ids(
        ["</s>", "<end>"]
    )


def test_weights_and_replies_in_a_row(shown):
    rows = chat("a", {"content": "b", "weight": 0}, {"role": "assistant", "content": "c"}, "d", "unanswered")
    [text] = shown(rows)
    assert targets(text) == ["c</s>", "d</s>"] and "unanswered" not in text


def test_the_examples_of_one_conversation_are_shuffled_together(load, make_config, tokenizer):
    rows = [chat(name, "<think>why</think>b", "c", "d")[0] for name in "UVWXYZ"]
    train = load(rows, tiny_tokenizer(FORGETS)).train
    order = train.order(make_config(None)).indices(0, 24)
    assert sorted(order[:12]) == list(range(12)) != order[:12] != order[12:]
    assert [index + 1 for index in order[::2]] == order[1::2]


def test_a_template_file_replaces_the_models(make_config, tmp_path):
    (tmp_path / "mine.jinja").write_text(SIMPLE, encoding="utf-8-sig")
    config = make_config(None).changed(model={"chat_template": str(tmp_path / "mine.jinja")})
    save_tiny_tokenizer(tmp_path / "model")
    assert Renderer.new(config).tokenizer.chat_template == SIMPLE


def test_turns_are_split_when_asked(shown):
    assert [targets(text) for text in shown(chat("a", "b", "c", "d"), split_turns=True)] == [["b</s>"], ["d</s>"]]


def test_a_greeting_before_any_prompt_is_context(shown):
    [row] = chat("a", "b")
    row["messages"].insert(0, {"role": "assistant", "content": "hello"})
    assert targets(shown([row])[0]) == ["b</s>"]


def test_a_template_gets_the_day_that_the_run_begins(shown):
    tokenizer = tiny_tokenizer('{{ strftime_now("%d %b %Y") }} ' + SIMPLE.replace("END", "</s>"))
    assert shown(chat("a", "b"), tokenizer)[0].startswith(f"{date.today():%d %b %Y} user")


@pytest.mark.parametrize(
    ("template", "rows", "fault"),
    [
        (SIMPLE.replace("END", "</s>"), chat("a", {"tool_calls": [CALL]}), "drops tool calls"),
        (SIMPLE.replace("END", "\n"), chat("a", "b"), "without a token to stop at"),
        (
            FORGETS.replace("messages %}\n", "messages if m.role != 'tool' %}\n"),
            chat("a", "b", {"role": "tool", "content": "2"}, "c"),
            "drops tool messages",
        ),
        (
            FORGETS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            chat("a", {"tool_calls": [CALL, {"name": "mul"}]}),
            "drops tool calls",
        ),
        ("{% for m in %}", chat("a", "b"), "not valid Jinja"),
    ],
)
def test_a_template_that_cannot_express_a_row_is_refused(load, template, rows, fault):
    with pytest.raises(InputError, match=fault) as error:
        load(rows, tiny_tokenizer(template), skip_bad_rows=True)
    assert "model.chat_template" in str(error.value)


def test_a_base_model_gets_a_plain_template_that_ends_turns_in_eos(shown):
    tokenizer = tiny_tokenizer(template=None)
    assert shown(chat("a", "b", "c", {"tool_calls": [CALL]}), tokenizer) == [
        f"<s>User:\na\n\nAssistant:\n«b</s>»\n\nUser:\nc\n\nAssistant:\n«<tool_call>{CALL_TEXT}</tool_call></s>»\n\n"
    ]


@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="needs a tokenizer from the hub")
def test_a_real_tokenizer_gives_transformers_own_assistant_mask(load):
    tokenizer = load_tokenizer(ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct"))
    rows = chat("Héllo 👋", "Salut 👩‍🔬  ", " 1 + 1?", "2\n\n")
    rows[0]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    annotated = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}"
    )
    expected = tokenizer.apply_chat_template(
        rows[0]["messages"], chat_template=annotated, return_assistant_tokens_mask=True
    )
    [example] = load(rows, tokenizer).train
    assert example.tokens.tolist() == expected["input_ids"]
    assert example.is_target.tolist() == expected["assistant_masks"]
