"""The examples of an SFT run."""

from lorafit.config.schema import Config
from lorafit.data.example import Example
from lorafit.data.mixture import Splits, load_splits
from lorafit.data.sft import SftEncoder
from lorafit.data.tokens import Vocabulary
from lorafit.models.tokenizer import Tokenizer


def load_sft(config: Config, tokenizer: Tokenizer | None) -> Splits[Example]:
    """Raises InputError for bad rows, by file and line. Safe to call from every rank."""
    data = config.data
    vocabulary = Vocabulary(config.model, tokenizer, data.special_tokens_as_text)
    encoder = SftEncoder(vocabulary, data.max_length, data.split_turns, data.split_text, data.cuts_rows)
    settings = ["sft", data.max_length, data.cuts_rows, data.split_turns, data.split_text, vocabulary.identity()]
    return load_splits(data, encoder, settings, lambda record: Example(record.tokens, record.is_target), is_sft=True)
