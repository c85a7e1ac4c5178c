"""Batches from short descriptions. An example is its tokens and, for each, whether it is a target.

4096         one example of that length, all targets
300,40,170   several
300:1        an example whose last token alone is a target
90+200,35    examples of 200 and 35 tokens after one prompt of 90 that they share
gsm8k        32 rows of GSM8K's lengths after one system prompt; gsm8k7 is another 7
1024x768@60,35  examples of 60 and 35 tokens after one image of that size, which they share; & joins several
forest3      random prefix trees, from seed 3
FILE.pickle  what a real run trained on, with its loss, as scripts/check_tuned_path.py records it
"""

import pickle
from pathlib import Path

import numpy as np
import PIL.Image

from lorafit.data.tokens import ImageSpan, Tokens
from lorafit.models.image import Image
from tests.trees import random_forest

# Tokens of GSM8K's rows in SmolLM2's chat template: the system prompt, then a median and a log-normal spread each.
SYSTEM, QUESTION, ANSWER = 24, (62, 0.3), (114, 0.42)


def read_batch(text, vocab, image_token=None):
    if "@" in text:
        return [
            row for seed, part in enumerate(text.split("&")) for row in _after_an_image(part, vocab, image_token, seed)
        ]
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


def _after_an_image(text, vocab, image_token, seed):
    """The image is as Qwen takes it, with a token for each 32 by 32 pixels."""
    size, _, rest = text.partition("@")
    width, height = map(int, size.split("x"))
    grid = height // 32, width // 32
    span = ImageSpan(Image.of(PIL.Image.new("L", (width, height), seed)), 1, grid[0] * grid[1], grid=grid)
    start = Tokens([seed] + [image_token] * span.length, [span])
    return [(start + ids.tolist(), np.pad(is_target, (len(start), 0))) for ids, is_target in read_batch(rest, vocab)]
