"""The prompts, with the tools that they offer. Imports no torch."""

from itertools import chain

from lorafit.config.schema import Config
from lorafit.data.mixture import Splits
from lorafit.data.prompts import Prompt, column_names, load_prompts
from lorafit.data.renderer import Renderer
from lorafit.errors import InputError
from lorafit.tasks.grpo.episodes.environments import describe
from lorafit.tasks.grpo.episodes.replies import ReplyParser


def load_data(config: Config, renderer: Renderer) -> Splits[Prompt]:
    """Also imports any tools and environment, and checks them against the template and the rows."""
    if not config.grpo.is_interactive:
        return load_prompts(config, renderer)
    interface, name = describe(config.grpo), config.grpo.environment
    if config.task == "grpo" and not (config.grpo.reward or interface.has_reward):
        raise InputError(f"grpo.reward: is required, as {name} has neither `step` nor `get_reward`")
    ReplyParser(renderer.template, interface.tools)
    data = load_prompts(config, renderer, interface.tools)
    columns = {"prompt", *column_names(chain(data.train, data.eval or ()))}
    if missing := sorted(interface.columns - columns):
        raise InputError(
            f"grpo.environment: `reset` of {name} needs `{missing[0]}`, but it is called with the keywords "
            f"{', '.join(sorted(columns))}. Give every row that column."
        )
    return data
