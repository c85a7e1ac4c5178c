"""The tokens that `model.new_tokens` adds, and the rows that they take in the embedding and the LM head."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

import tokenizers

from lorafit.config.engine import ModelConfig
from lorafit.errors import InputError
from lorafit.models.tokenizer import Tokenizer, load_tokenizer


def needed_rows(model: ModelConfig) -> int:
    """The fewest rows that `model`'s keys ask for. The checkpoint may have more."""
    return max(model.vocab_size or 0, len(_tokenizer(model, "model.new_tokens")) if model.new_tokens else 0)


def new_token_ids(model: ModelConfig, stored_rows: int) -> list[int]:
    """List the tokens that the base never had: those that are added, and any for which its checkpoint has no row."""
    if not model.new_tokens:
        return []
    published, extended = (_tokenizer(each, "model.new_tokens") for each in (model.without_new_tokens(), model))
    return list(range(min(len(published), stored_rows), len(extended)))


def token_ids(model: ModelConfig, tokens: Iterable[str | int]) -> list[int]:
    """Find each token by its id, by its name in the vocabulary, or by text that is one token."""
    tokens = list(tokens)
    if all(isinstance(token, int) for token in tokens):
        return list(map(int, tokens))
    tokenizer, ids = _tokenizer(model, "lora.train_tokens"), list[int]()
    names = tokenizer.get_vocab()
    for token in tokens:
        known = token if isinstance(token, int) else names.get(token)
        found = tokenizer.encode(token, add_special_tokens=False) if known is None else [known]
        if len(found) != 1:
            is_slip = get_close_matches(str(token).lower(), ["untrained"])
            fix = "Did you mean lora.train_tokens=untrained?" if is_slip else "To add it, use model.new_tokens."
            raise InputError(f"lora.train_tokens: {token!r} is {len(found)} tokens. {fix}")
        ids += found
    return ids


def old_pieces(model: ModelConfig, ids: Iterable[int], stored_rows: int) -> dict[int, list[int]]:
    """Spell each of these tokens as the base would have read its text."""
    tokenizer = _tokenizer(model, "model.new_tokens")
    without_added = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
    plain = tokenizers.Tokenizer.from_str(json.dumps(without_added))
    spelt = {token: plain.encode(tokenizer.decode([token]), add_special_tokens=False).ids for token in ids}
    return {token: [piece for piece in pieces if piece < stored_rows] for token, pieces in spelt.items()}


def _tokenizer(model: ModelConfig, key: str) -> Tokenizer:
    if (tokenizer := load_tokenizer(model)) is None:
        raise InputError(f"{key}: {model.path} has no tokenizer. Copy the tokenizer's files into its folder.")
    return tokenizer
