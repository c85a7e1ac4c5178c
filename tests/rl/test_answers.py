"""What the built-in rewards take for a completion's answer."""

import json
from fractions import Fraction
from pathlib import Path

import pytest

from lorafit.rl import built_in
from lorafit.rl.built_in import final_number, opens_reasoning

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k"

# Each of these is one value, wherever it stands.
TYPESET = {
    "1/2": [r"\frac{1}{2}", r"\dfrac12", "1/2", "1 / 2", "½", "0.50", ".5", r"\tfrac{2}{4}", r"\frac{\text{1}}{2}"],
    "5/2": [r"2\frac{1}{2}", "2 1/2", "2½", r"2\,\frac12"],
    "-1/2": [r"-\frac{1}{2}", r"\frac{-1}{2}", "\N{MINUS SIGN}0.5", r"-\$0.50", "$-0.5$"],
    "1250": [r"\$1{,}250.00", r"1,\!250", r"1\,250", "1 250", "1\N{NARROW NO-BREAK SPACE}250", "**1,250**", "1.25e3",
             r"1.25 \times 10^{3}", "1.25 x 10³", "1.25k", r"\mathbf{1250}", "€1250", r"\(1250\)"],
    "1500000": ["$1.5 million", "15,00,000", r"1.5\text{ million}"],
    "18": [r"18 \text{ cm}^2", "18 m²", r"18\%", r"18^\circ", r"\text{18 dollars}", "18km", "x = 18", "9 * 2 = 18",
           "18 miles/hour", "+18", "*18*", "18.", r"\frac{9 + 27}{2} = 18", "3 * (4 + 2) = 18"],
    "8": ["2^3", "2^{3}"],
    None: [r"\sqrt{2}", r"2\sqrt{3}", r"2\pi", "2 + 3", "3:45", "3,5", "1.2.3", "1/0", r"\frac{2 + 1}{4}", "2^x", "x^2",
           r"\frac{\pi}{2}", "9^9^9"],
}  # fmt: skip


@pytest.mark.parametrize(
    "frame", ["After 7 steps:\n#### {}\nThat took 3.", r"After 7: $\boxed{{{}}}$ in 3 steps", "So {}"]
)
def test_a_value_is_read_whole_however_it_is_typeset(frame):
    found = {text: final_number(frame.format(text)) for texts in TYPESET.values() for text in texts}
    assert found == {text: value and Fraction(value) for value, texts in TYPESET.items() for text in texts}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("#### 18 dollars. That took 3 steps.", 18),
        ("#### 18. That took 3 steps.", 18),
        ("#### 18 eggs in 3 days\nI checked 2 times", 18),
        ("#### 18 (9 * 2 = 18, less 0)", 18),
        ("#### 18, after 3 steps", 18),
        ("#### 18!\r\n2 checks", 18),
        ("####\n18\n2 checks", 18),
        ("#### **Final answer:** 18\n2 checks", 18),
        (r"#### \boxed{18} in 3 steps", 18),
        ("#### 5\nNo:\n#### 18", 18),
        ("#### 1. Add them up\nThe total is 18.", 18),
        ("#### **2) Add**\nThe total is 18.", 18),
        ("#### Step 2\n#### 2.1 Add them up\nThe total is 18.", 18),
        (r"\boxed{5} is wrong: \boxed{18}, in a \boxed{}", 18),
        (r"\boxed{\text{She makes } \$18}", 18),
        ("<answer>18</answer> in 3 steps", 18),
        ("It falls to -$5.", -5),
        ("pages 3-5", 5),
        ("Either 7 or 8", 8),
        ("#### 7 or 8", None),
        ("#### 3 hours 20 minutes", None),
        (r"\boxed{7, 8}", None),
        (r"\boxed{7-8}", None),
        (r"\boxed{2x}", None),
        (r"\boxed{x + 2}", None),
        (r"\boxed{\log 2}", None),
        (r"\boxed{> 2}", None),
        (r"Of 18, \boxed{\text{none}}", None),
        (r"So \boxed{18", None),
        ("I do not know", None),
    ],
)
def test_the_marked_answer_is_the_one_that_counts(text, value):
    assert final_number(text) == value


def test_every_gsm8k_solution_is_read_as_its_own_answer():
    if not GSM8K.exists():
        pytest.skip(f"needs GSM8K in {GSM8K}")
    for line in (GSM8K / "test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        assert final_number(solution) == int(solution.rpartition("#### ")[2].replace(",", ""))


@pytest.mark.parametrize("reward", [built_in.gsm8k, built_in.math])
def test_the_whole_marked_value_is_scored(reward):
    assert [reward(r"\boxed{\frac{1}{2}}", answer) for answer in (1, 2, "0.5", "1/2")] == [0, 0, 1, 1]
    assert [reward("#### 18 dollars. That took 3 steps.", answer) for answer in (3, "9 * 2\n#### 18")] == [0, 1]
    assert reward(r"From 5 we get \boxed{5 +* \oops}", 5) == reward(r"From 5 we get \boxed{5", 5) == 0


@pytest.mark.parametrize("reward", [built_in.gsm8k, built_in.math, built_in.exact_match])
@pytest.mark.parametrize(
    ("opening", "closing"),
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>"),
     ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")],
)  # fmt: skip
def test_reasoning_is_not_the_answer(reward, opening, closing):
    thought = "Maybe \\boxed{5}.\n#### 5\n"
    for text in (f"{opening}{thought}{closing} 6", f"{thought}{closing} 6"):
        assert (reward(text, 5), reward(text, 6), reward("6", text)) == (0, 1, 1)
    assert reward(f"{opening}{thought}", 5) == reward(f"{opening}{thought}{closing}", 5) == 0
    assert (reward("5", 5, starts_in_reasoning=True), reward(f"{closing}5", 5, starts_in_reasoning=True)) == (0, 1)


@pytest.mark.parametrize("reward", [built_in.gsm8k, built_in.math])
def test_a_cut_reply_has_only_an_answer_that_it_marked_and_finished(reward):
    unfinished = ["1 + 5 = 6 in", "So $6$. Now", r"6, so \boxed{6", "<answer>6", "#### 6", "#### 6.", "#### 6 thou"]
    unfinished += ["#### 6 /", "#### 6\nNo:\n#### 6", "#### Step 6\nWe add 6"]
    finished = [r"\boxed{6} since 2 +", "#### 6\n", "#### 6\nThat took 3", "#### 6 eggs in", r"#### \boxed{6}"]
    finished += ["#### 6. That", "<answer>6</answer> in 3", "<answer>It is 6</answer> in 3"]
    found = {text: reward(text, 6, truncated=True) for text in unfinished + finished}
    assert found == dict.fromkeys(unfinished, 0) | dict.fromkeys(finished, 1)
    assert reward("1 + 5 = 6 in", 6) == built_in.exact_match("6", 6) == 1
    assert built_in.exact_match("6", 6, truncated=True) == 0


@pytest.mark.parametrize("reward", [built_in.gsm8k, built_in.math])
def test_a_reference_that_is_a_json_number_keeps_its_value(reward):
    right = [("0.00001", 0.00001), ("1e-5", 0.00001), ("0.00001", "1e-05"), (r"2 \times 10^{-7}", 2e-7), ("2", 2.0)]
    right += [("-0.000025", -2.5e-5), ("1" + "0" * 22, 1e22)]
    wrong = [("0.0000001", 2e-7), ("0.0000104", 0.00001), ("0", 1e-9), ("e - 5", 0.00001)]
    found = {(box, answer): reward(rf"\boxed{{{box}}}", answer) for box, answer in right + wrong}
    assert found == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_exact_match_takes_a_json_value_as_json_spells_it():
    right = [("0.00001", 0.00001), ("1.50", 1.5), ("true", True), ("True", True), ('["a", null]', ["a", None])]
    wrong = [("1", True), ("true", 1.0), ("6.0", 6), ("1.50", "1.5"), ("[", [])]
    assert [built_in.exact_match(*pair) for pair in right + wrong] == [1] * 5 + [0] * 5


def test_only_a_prompt_that_ends_in_an_opening_tag_opens_the_reasoning():
    prompts = ["Assistant:<think>\n", "Assistant:<think>\n\n</think>\n\n", "Use <think> tags. Assistant:", ""]
    assert list(map(opens_reasoning, prompts)) == [True, False, False, False]
