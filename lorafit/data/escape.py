"""Keeping text that spells a special token from becoming that token."""

import json
import re
from collections.abc import Collection
from functools import cached_property

import tokenizers

from lorafit.data.ends import any_of

PRIVATE_USE = 0x100000  # the last plane of Unicode, which no text has a use for
IN_ASCII_JSON = re.compile(r"\\udbc0\\udc[0-9a-f]{2}")


def with_stand_ins_restored(text: str) -> str:
    """A template may write a value as ASCII-only JSON, which spells out the stand-ins in it."""
    return IN_ASCII_JSON.sub(lambda spelt: json.loads(f'"{spelt[0]}"'), text)


class SpecialTokenEscaper:
    """Stand-ins for the first characters of some added tokens, and a tokenizer whose normalizer undoes them.

    Added tokens are matched before the normalizer runs, so one that starts with a stand-in is read as text. A stand-in
    is one character, so escaping moves nothing.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, tokens: Collection[str]) -> None:
        self._plain = tokenizer
        self._tokens = {token for token in tokens if len(token) > 1}  # one character has no other spelling
        firsts = sorted({token[0] for token in self._tokens})
        self._stand_ins = {first: chr(PRIVATE_USE + number) for number, first in enumerate(firsts)}
        self._all, self._any_stand_in = any_of(self._tokens), any_of(self._stand_ins.values())

    def hide(self, text: str, tokens: re.Pattern[str] | None = None) -> str:
        """Escapes these tokens, or else all."""
        return (tokens or self._all).sub(lambda token: self._stand_ins[token[0][0]] + token[0][1:], text)

    def reveal(self, text: str) -> str:
        for first, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, first)
        return text

    def encode(self, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
        tokenizer = self.tokenizer if self._any_stand_in.search(text) else self._plain
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        spec = json.loads(self._plain.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tokens
        steps = [
            {"type": "Replace", "pattern": {"String": new}, "content": old} for old, new in self._stand_ins.items()
        ]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [spec["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
