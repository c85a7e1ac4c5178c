"""What a run's rows say about the tokens whose rows are trained."""

import logging
from collections.abc import Iterator
from typing import Any

from lorafit.adapters.tables import with_tokens_of
from lorafit.config.defaults import Choice
from lorafit.config.engine import NewToken
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset, Splits
from lorafit.errors import InputError
from lorafit.models.files import model_folder
from lorafit.models.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

NO_LIMIT = 2**31  # for a config.json that leaves the vocabulary's size to its class
SHOWN = 8  # tokens in a message


def tokens_to_train(config: Config, splits: Splits[Any]) -> Iterator[Choice]:
    """Find the tokens in the rows that have no row in the embedding, and those that `untrained` stands for."""
    renderer, model, finds_untrained = splits.renderer, config.model, config.lora.train_tokens == "untrained"
    tokenizer, rows = renderer.tokenizer, max(renderer.stored_rows or NO_LIMIT, model.vocab_size or 0)
    may_lack_rows = len(tokenizer or ()) > rows and not model.new_tokens
    if not (may_lack_rows or finds_untrained):
        return
    used = _distinct_tokens(splits.train) | _distinct_tokens(splits.eval)
    if tokenizer and may_lack_rows and (beyond := sorted(token for token in used if token >= rows)):
        yield Choice("model.new_tokens", tokenizer.convert_ids_to_tokens(beyond), "which the embedding has no rows for")
    if finds_untrained:
        from lorafit.models.untrained import untrained_ids  # imports torch

        if config.samples and tokenizer:  # prompts lack the end of a reply, which the model must learn to write
            used |= set(tokenizer.convert_tokens_to_ids(list(filter(None, [renderer.template.ends.reply]))))
        ids = sorted(untrained_ids(model_folder(model.path, renderer.model.revision), used))
        tokens = tokenizer.convert_ids_to_tokens(ids) if tokenizer else ids
        yield Choice("lora.train_tokens", tokens, "which the rows use and the base never learnt")


def check_new_tokens(config: Config, splits: Splits[Any]) -> None:
    """Say which tokens this run adds. One that no row has is usually a slip, and would never be learnt."""
    model, tokenizer = config.model, splits.renderer.tokenizer
    if not (model.new_tokens and tokenizer):
        return
    before = load_tokenizer(with_tokens_of(config.lora.from_adapter, model.without_new_tokens()))
    known, used = before.get_vocab() if before else {}, _distinct_tokens(splits.train)
    added = [
        token for token in dict.fromkeys(NewToken.of(each).content for each in model.new_tokens) if token not in known
    ]
    # A model that samples may write a token that no prompt has.
    unused = [] if config.samples else [token for token in added if tokenizer.convert_tokens_to_ids(token) not in used]
    if unused and unused == added:
        raise InputError(
            f"model.new_tokens: no training row has {_listed(unused)}. Spell each token as the rows do, and give "
            """several as a list: 'model.new_tokens=["<a>", "<b>"]'."""
        )
    if unused:
        log.warning("model.new_tokens: no training row has %s, so the model will not learn that.", _listed(unused))
    if added:
        log.info("Adding %s to the tokenizer, from the id %d on.", _listed(added), len(before or ()))


def _distinct_tokens(rows: Dataset[Any] | None) -> set[int]:
    return {token for store in (rows.stores if rows else ()) for token in store.distinct_tokens()}


def _listed(tokens: list[str]) -> str:
    return ", ".join(map(repr, tokens[:SHOWN])) + f" and {len(tokens) - SHOWN:,} more" * (len(tokens) > SHOWN)
