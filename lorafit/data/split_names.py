"""Which split a name stands for: `training.jsonl`, `val-00001.parquet`, `split=test/part-0.json`."""

import re
from pathlib import PurePath

# Held-out splits are in the order in which `data.eval` looks for them.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "validate"),
    "eval": ("eval", "evals", "evaluation"),
    "dev": ("dev",),
    "test": ("test", "tests", "testing", "holdout", "heldout"),
}
HELD_OUT = [split for split in SPLIT_WORDS if split != "train"]
SPLIT_OF = {
    word + ending: split for split, words in SPLIT_WORDS.items() for word in words for ending in ("", "set", "data")
}
WORD = re.compile(r"(?i:h[eo]ld[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def words_in(name: str) -> list[str]:
    return [re.sub(r"[-_ ]", "", word).lower() for word in WORD.findall(name)]


def split_of(name: PurePath | str) -> str | None:
    """A folder named for just a split decides. Otherwise the last such word does, as in `train_test_split/test.csv`."""
    for folder in reversed(PurePath(name).parts[:-1]):
        if split := SPLIT_OF.get(folder.rpartition("=")[2].lower()):
            return split
    return next((SPLIT_OF[word] for word in reversed(words_in(str(name))) if word in SPLIT_OF), None)


def is_held_out(name: PurePath | str) -> bool:
    return split_of(name) in HELD_OUT
