"""A model of any family as a config.json and a checkpoint's tensors, which have no values."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from tests.models import FAMILIES, SIZES

SHAPES = Path(__file__).parent.parent / "shapes"
QWEN_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
QWEN_PROCESSOR["size"] = {"shortest_edge": 256**2, "longest_edge": 4096**2}


def model_config(model, **changes):
    if (file := SHAPES / model / "config.json").exists():  # an absolute path replaces SHAPES
        fields = json.loads(file.read_text())
        text = fields.get("text_config") or fields
        text.update(changes)
        if text.get("layer_types"):
            text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
        return AutoConfig.for_model(**fields)
    model_type, features = FAMILIES.get(model, (model, {}))
    return AutoConfig.for_model(model_type, **SIZES | features | changes)


def checkpoint_shapes(config, with_tower=False):
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if with_tower else AutoModelForCausalLM).from_config(config)
    shapes = {name: tensor.shape for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        for name in [name for name in shapes if len(shapes[name]) == 3]:
            experts, inputs, outputs = shapes.pop(name)
            blocks = (experts, outputs, inputs // 32)
            shapes |= {f"{name}_blocks": (*blocks, 16), f"{name}_scales": blocks}
    return shapes
