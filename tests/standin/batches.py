"""Batches from short descriptions. An example is its tokens and, for each, whether it is a target.

4096         one example of that length, all targets
300,40,170   several
300:1        an example whose last token alone is a target
90+200,35    examples of 200 and 35 tokens after one prompt of 90 that they share
gsm8k        32 rows of GSM8K's lengths after one system prompt; gsm8k7 is another 7
forest3      random prefix trees, from seed 3
FILE.pickle  what a real run trained on, with its loss, as scripts/check_tuned_path.py records it
"""

import pickle
from pathlib import Path

import numpy as np

from tests.trees import random_forest

# Tokens of GSM8K's rows in SmolLM2's chat template: the system prompt, then a median and a log-normal spread each.
SYSTEM, QUESTION, ANSWER = 24, (62, 0.3), (114, 0.42)


def read_batch(text, vocab):
    if text.endswith(".pickle"):
        return pickle.loads(Path(text).read_bytes())
    if text.startswith("forest"):
        return [(row.tokens, row.is_target) for row in random_forest(int(text.removeprefix("forest")), 12, 400, vocab)]
    random = np.random.default_rng(0)
    if text.startswith("gsm8k"):
        shared, count = SYSTEM, int(text.removeprefix("gsm8k") or 32)
        questions, answers = (
            random.lognormal(np.log(m), spread, count).astype(int) for m, spread in (QUESTION, ANSWER)
        )
        sizes = zip(questions + answers, answers, strict=True)
    else:
        prompt, _, words = text.rpartition("+")
        shared = int(prompt or 0)
        sizes = [(int(word.split(":")[0]), int(word.split(":")[-1])) for word in words.split(",")]
    start = random.integers(vocab, size=shared)
    return [
        (np.append(start, random.integers(vocab, size=length)), np.arange(shared + length) >= shared + length - targets)
        for length, targets in sizes
    ]
