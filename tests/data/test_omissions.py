"""Whatever a row holds is in its example or the row is refused, and a reply follows the prompt that it is served."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from lorafit.data.chat.template import ChatTemplate
from lorafit.data.prompts import load_prompts
from lorafit.errors import InputError
from tests.data.test_turns import CALL, FORGETS, NO_CLOSING, SIMPLE, chat, targets
from tests.tokenizer import CHARACTERS, TEMPLATE, renderer_for, tiny_tokenizer

ENDED = SIMPLE.replace("END", "</s>")
# Writes the system message only if the user has the last word, so a whole conversation loses it.
SYSTEM_IF_LAST = r"""
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}[ask]{{ messages[0].content + ' ' if loop.last }}{{ m.content }}[/ask]
    {%- else %}{{ m.content }}</s>{% endif %}
{%- endfor %}"""
# Has no place for reasoning, and ends a prompt with `lead`.
LEADS = r"""
{%- for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}
{{- 'assistant:' + lead if add_generation_prompt }}"""
TOOLS = [{"name": "add", "description": "Sums"}]


@pytest.fixture
def notes(load):
    return lambda *arguments, **settings: "\n".join(load(*arguments, **settings).train.notes)


def test_a_system_message_that_only_the_served_prompt_has_is_kept(shown, notes):
    tokenizer, [row] = tiny_tokenizer(SYSTEM_IF_LAST), chat("a", "b", "c", "d")
    rows = [row | {"system": "S"}]
    assert shown(rows, tokenizer) == ["[ask]S a[/ask]«b</s>»", "[ask]a[/ask]b</s>[ask]S c[/ask]«d</s>»"]
    assert not notes(rows, tokenizer)


@pytest.mark.parametrize(
    ("template", "row", "named"),
    [
        (ENDED.replace("messages %", "messages if m.role != 'system' %"), {"system": "s"}, "out a system message"),
        (ENDED.replace("m.content", "m.content.split('|')[0]"), chat("a", "b|c")[0], "part of the text of a reply"),
        (ENDED, chat("add", "b")[0] | {"tools": TOOLS}, "list of tools"),
        (
            TEMPLATE.replace("message.content", "('' if message.tool_calls else message.content)"),
            chat("a", {"content": "a", "tool_calls": [CALL]})[0],
            "beside a tool call",
        ),
        (LEADS.replace("lead", "'<think></think>'"), chat("a", {"content": "b", "reasoning": "b"})[0], "thinking off"),
    ],
)
def test_what_is_left_out_stops_the_run_unless_it_is_allowed(notes, template, row, named):
    arguments = [chat("a", "b")[0] | row], tiny_tokenizer(template)
    with pytest.raises(InputError, match=f"line 1: .*{named}.*data.allow_omissions=true"):
        notes(*arguments, skip_bad_rows=True)
    assert named in notes(*arguments, allow_omissions=True)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (chat({"content": "a", "name": "Ann"}, "b")[0], "key name"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "no variable enable_thinking"),
        (chat("a", "b", "unanswered")[0], "after the last trained turn"),
        (chat({"content": "a", "train": True}, "b")[0], "not the assistant's"),
        (chat({"role": "system", "content": "s"}, "b")[0] | {"system": "t"}, "system"),
    ],
)
def test_what_has_no_effect_is_named(notes, row, named):
    assert named in notes([chat("a", "b")[0] | row], tiny_tokenizer(ENDED))


def test_a_template_may_respell_a_message(shown):
    tokenizer = tiny_tokenizer(ENDED.replace("m.content", "m.content | capitalize"))
    assert targets(shown(chat("a", "b", "c", "d"), tokenizer)[0]) == ["B</s>", "D</s>"]


def test_a_call_that_loses_a_number_is_refused(load):
    with pytest.raises(InputError, match="drops tool calls"):
        load(chat("a", {"tool_calls": [CALL]}), tiny_tokenizer(TEMPLATE.replace("function | tojson", "function.name")))


def test_a_key_that_the_template_reads_reaches_it(shown, notes):
    tokenizer, rows = tiny_tokenizer(ENDED.replace("}}:", "}}:{{ m.mood }}")), chat({"content": "a", "mood": "!"}, "b")
    assert shown(rows, tokenizer) == ["user:!a</s>assistant:«b</s>»"] and not notes(rows, tokenizer)


def test_what_a_prompt_for_sampling_lacks_is_refused(read):
    tokenizer = tiny_tokenizer(ENDED.replace("messages %", "messages if m.role != 'system' %"))
    with pytest.raises(InputError, match="leaves out a system message"):
        read(load_prompts, [{"system": "s", "prompt": "a"}], tokenizer)


@pytest.mark.parametrize(
    ("lead", "reply", "text"),
    [
        ("<think></think>", "b", "<think></think>«b</s>»"),
        ("<think>\n", "b", "<think>\n«\n</think>\n\nb</s>»"),
        ("", {"content": "b", "reasoning": "b"}, "«<think>\nb\n</think>\n\nb</s>»"),
        ("<think>\n", {"content": "b", "reasoning": "why"}, "<think>\n«why\n</think>\n\nb</s>»"),
        ("<think>\n", "<think>\nwhy\n</think>\n\nb", "<think>\n«why\n</think>\n\nb</s>»"),
    ],
)
def test_a_reply_follows_the_served_prompt(shown, notes, lead, reply, text):
    arguments, settings = (chat("a", reply), tiny_tokenizer(LEADS)), {"variables": {"lead": lead}}
    assert shown(*arguments, **settings) == [f"user:a</s>assistant:{text}"] and not notes(*arguments, **settings)


def test_a_token_across_the_end_of_the_prompt_is_split(shown):
    vocabulary = {token: index for index, token in enumerate([*CHARACTERS, ":b"])}
    backend = Tokenizer(models.BPE(vocabulary, [(":", "b")]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=ENDED)
    assert tokenizer.tokenize("assistant:b")[-1] == ":b"
    assert shown(chat("a", "b", "c", "bd"), tokenizer) == ["user:a</s>assistant:«b</s>»user:c</s>assistant:«bd</s>»"]


def test_a_template_that_needs_tools_or_a_system_message_takes_rows_that_have_them(shown):
    for need in ("tools", "messages[0].role == 'system'"):
        template = f"{{% if not ({need}) %}}{{{{ raise_exception('No') }}}}{{% endif %}}" + SIMPLE.replace("END", "<e>")
        [row] = chat("a", "b", "c", "d")
        [text] = shown([row | {"tools": TOOLS, "system": "s"}], tiny_tokenizer("{{ tools }}" + template, ["<e>"]))
        assert targets(text) == ["b<e>", "d<e>"]


def test_the_generation_config_names_stop_tokens(make_config, tmp_path):
    tokenizer = tiny_tokenizer(SIMPLE.replace("END", "<e>"), ["<e>", "<other>"])
    eos, end, other = tokenizer.convert_tokens_to_ids(["</s>", "<e>", "<other>"])
    config = make_config(None)
    (tmp_path / "model/config.json").write_text(json.dumps({"eos_token_id": 5}))
    assert renderer_for(config, tokenizer).prompting.stop_ids == [5, eos, end]
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [other]}))
    assert renderer_for(config, tokenizer).prompting.stop_ids == [other, eos, end]


def test_a_changed_generation_config_leaves_no_stale_tokens(shown, tmp_path):
    tokenizer = tiny_tokenizer(SIMPLE.replace("END", "<e><f>"), ["<e>", "<f>"])
    assert targets(shown(chat("a", "b"), tokenizer)[0]) == ["b<e>"]
    stops = {"eos_token_id": tokenizer.convert_tokens_to_ids("<f>")}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(stops))
    assert targets(shown(chat("a", "b"), tokenizer)[0]) == ["b<e><f>"]


def test_a_special_token_in_a_message_stays_text_unless_asked(load, tokenizer):
    called = {"content": "</s>", "tool_calls": [{"name": "add", "arguments": {"a": 'say "</s>"'}}]}
    rows = chat("<s> or <turn>?", "End with </s> always", "c", called)
    rows[0]["tools"] = [{"name": "add", "description": "Ends in </s>"}]
    tokens, as_text = load(rows, special_tokens_as_text=False).train, load(rows).train
    assert as_text.notes == [] and tokens[0].tokens.tolist().count(2) == 9
    assert tokenizer.decode(as_text[0].tokens) == tokenizer.decode(tokens[0].tokens)
    assert [as_text[0].tokens.tolist().count(token) for token in (1, 2, 3)] == [1, 5, 5]
    for example in (tokens[0], as_text[0]):
        written = 'End with </s> always</s></s>{"name": "add", "arguments": {"a": "say \\"</s>\\""}}</s>'
        assert tokenizer.decode(example.tokens[example.is_target]) == written


def test_a_template_that_disarms_a_tag_loses_nothing(shown, notes):
    tokenizer = tiny_tokenizer(ENDED.replace("m.content", "m.content | replace('</', '< /')"))
    rows = chat("a", "\n".join("b" * 9) + "</b>", "c", "d")
    assert targets(shown(rows, tokenizer)[0])[0].endswith("b< /b></s>") and not notes(rows, tokenizer)


def test_a_turn_that_runs_into_a_system_message_still_ends(shown):
    tokenizer = tiny_tokenizer(NO_CLOSING, special=["<user>", "<assistant>", "<system>"])
    rows = chat("a", "b", {"role": "system", "content": "s"}, "d")
    assert [targets(text) for text in shown(rows, tokenizer)] == [["b<user>"], ["d<user>"]]


def test_special_tokens_around_reasoning_stay_tokens(load):
    tokenizer = tiny_tokenizer(special=["<think>", "</think>"])
    train = load(
        chat("a", "<think>why</think>b"),
        tokenizer,
    ).train
    assert train[0].target_count == 7 and train.notes == []


def test_other_special_tokens_stay_tokens_unless_asked(load):
    rows, tokenizer = chat("a", "<hole>b"), tiny_tokenizer(special=["<hole>"])
    counts = [load(rows, tokenizer, special_tokens_as_text=each).train[0].target_count for each in ("auto", True)]
    assert counts == [3, 8]


def test_a_mention_in_ascii_only_json_stays_text(shown):
    tokenizer = tiny_tokenizer(TEMPLATE.replace("function | tojson", "function | tojson(ensure_ascii=true)"))
    [text] = shown(chat("a", {"tool_calls": [{"name": "f", "arguments": {"a": "</s>"}}]}), tokenizer)
    assert targets(text) == ['{"name": "f", "arguments": {"a": "</s>"}}</s>']


def test_a_prompt_for_sampling_keeps_a_special_token_as_text(read, tokenizer):
    [prompt] = read(load_prompts, [{"prompt": "a</s>"}])
    assert prompt.tokens.count(tokenizer.eos_token_id) == 1 and "a</s></s>" in tokenizer.decode(prompt.tokens)


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"Loss": "false"}, {"train": 0}, {"step_loss_mask": 0}, {"weight": 0.0}, {"masked": True}]
)
def test_a_turn_can_opt_out_of_training(shown, flag):
    assert targets(shown(chat("a", {"content": "b"} | flag, "c", {"content": "d", "loss": True}))[0]) == ["d</s>"]


@pytest.mark.parametrize(("flags", "fault"), [({"loss": 0.5}, "should be 0"), ({"loss": 0, "weight": 1}, "disagree")])
def test_an_unclear_flag_is_refused(load, flags, fault):
    with pytest.raises(InputError, match=fault):
        load(chat("a", {"content": "b"} | flags))


def test_a_reasoning_column_is_the_replys_unless_it_names_a_mode(shown):
    rows = [{"question": "a", "answer": "b", "reasoning": reasoning} for reasoning in ("why", "off")]
    texts = shown(rows, tiny_tokenizer(FORGETS))
    assert [targets(text) for text in texts] == [["<think>\nwhy\n</think>b</s>"], ["<think>\n\n</think>b</s>"]]


def test_a_rows_template_variables_come_before_the_models(shown):
    rows = [chat("a", "b")[0] | {"chat_template_kwargs": value} for value in ({"quick": False}, '{"quick": 0}', None)]
    texts = shown(rows, tiny_tokenizer(FORGETS), variables={"quick": True})
    assert [targets(text) for text in texts] == [["<think>\n\n</think>b</s>"]] * 2 + [["b</s>"]]


def test_a_tools_result_keeps_its_numbers_as_written(shown):
    [row] = chat("a", {"tool_calls": [CALL]}, {"role": "tool", "content": {"prices": [1.5]}}, "b")
    assert '{"prices": [1.50]}' in shown(json.dumps(row).replace("1.5", "1.50"))[0]


@pytest.mark.parametrize("split_turns", [False, True])
@pytest.mark.parametrize("exchange", [("a", "b"), ({"role": "tool", "content": "2"}, {"tool_calls": [CALL]})])
def test_the_work_is_linear_in_the_turns(load, monkeypatch, exchange, split_turns):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, turns, *more, **named: rendered.extend(turns) or render(self, turns, *more, **named),
    )
    counts = []
    for turns in (60, 240):
        rendered.clear()
        load(chat("a", "b", *exchange * turns), max_length=200, split_turns=split_turns)
        counts.append(len(rendered))
    assert counts[1] < 4.5 * counts[0]


def test_a_row_that_would_take_too_many_copies_is_refused(load, monkeypatch):
    monkeypatch.setattr("lorafit.data.chat.turns.MAX_CHARACTERS", 5000)
    with pytest.raises(InputError, match="line 1: each turn is served after its own copy"):
        load(chat(*["a", "<think>why</think>b"] * 20), tiny_tokenizer(FORGETS))


def test_every_turn_of_a_long_conversation_is_found(shown):
    numbered = ENDED.replace("}}:", "}} {{ loop.index }}:").replace(
        "'assistant:'", "'assistant %d:' % (messages | length + 1)"
    )
    for template in (TEMPLATE, numbered):
        [text] = shown(chat(*"ab" * 25), tiny_tokenizer(template))
        assert targets(text) == ["b</s>"] * 25


@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_token_ids_chooses_the_targets(load, column):
    assert load([{"input_ids": [5, 6, 7], column: [0, 0, 1]}]).train[0].is_target.tolist() == [False, False, True]
