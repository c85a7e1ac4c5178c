"""The examples of an SFT run."""

from lorafit.config.schema import Config
from lorafit.data.example import Example
from lorafit.data.mixture import Splits, load_splits
from lorafit.data.renderer import Renderer
from lorafit.data.sft import SftEncoder
from lorafit.models.tokenizer import Tokenizer


def load_sft(config: Config, renderer: Renderer | Tokenizer) -> Splits[Example]:
    """Raises InputError for bad rows, by file and line. Safe to call from every rank."""
    renderer = renderer if isinstance(renderer, Renderer) else Renderer.new(config)  # the benchmark gives a tokenizer
    encoder = SftEncoder(renderer, config.data)
    settings = ["sft", *encoder.identity()]
    return load_splits(
        config.data,
        encoder,
        renderer,
        settings,
        lambda record: Example(record.tokens, record.is_target),
        is_sft=True,
    )
