"""A model of any family as a config.json and a checkpoint's tensors, which have no values."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from tests.models import FAMILIES, SIZES

SHAPES = Path(__file__).parent.parent / "shapes"


def model_config(model, **changes):
    if (SHAPES / model / "config.json").exists():  # an absolute path replaces SHAPES
        config = AutoConfig.from_pretrained(SHAPES / model, **changes)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: config.num_hidden_layers]
        return config
    model_type, features = FAMILIES.get(model, (model, {}))
    return AutoConfig.for_model(model_type, **SIZES | features | changes)


def checkpoint_shapes(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    return {name: tensor.shape for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}
