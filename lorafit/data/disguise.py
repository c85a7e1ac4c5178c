"""Keeping text that spells a control token from becoming that token."""

import json
import re
from collections.abc import Collection

import tokenizers

from lorafit.data.ends import any_of

PRIVATE_USE = 0x100000  # the last plane of Unicode, which no text has a use for


class Disguise:
    """Stand-ins for the first characters of some added tokens, and a tokenizer whose normalizer undoes them.

    Added tokens are matched before the normalizer runs, so one that starts with a stand-in is read as text.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, tokens: Collection[str]) -> None:
        self.stand_ins = {first: chr(PRIVATE_USE + n) for n, first in enumerate(sorted({token[0] for token in tokens}))}
        self._firsts = re.compile(f"(?={any_of(tokens).pattern}).", re.DOTALL)
        spec = json.loads(tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in tokens
        steps = [{"type": "Replace", "pattern": {"String": new}, "content": old} for old, new in self.stand_ins.items()]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [spec["normalizer"]])]}
        self.tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))

    def hide(self, text: str) -> str:
        return self._firsts.sub(lambda first: self.stand_ins[first[0]], text)
