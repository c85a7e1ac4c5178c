"""A completion's text, as rewards and people read it."""

from collections.abc import Collection, Sequence

from lorafit.models.tokenizer import Tokenizer


def completion_texts(
    tokenizer: Tokenizer, completions: Sequence[list[int]], stop_ids: Collection[int], stop_strings: Sequence[str]
) -> list[str]:
    """Tags such as `</think>` stay even if they are special tokens. The end-of-turn token and padding do not."""
    filler = [token for token in (tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token) if token]
    unasked = [token for token in filler if not any(token in stop for stop in stop_strings)]
    hidden = {*stop_ids, *tokenizer.convert_tokens_to_ids(unasked)}
    return [tokenizer.decode([token for token in tokens if token not in hidden]) for tokens in completions]
