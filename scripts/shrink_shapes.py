"""Write a tiny version of each config in tests/shapes, for `scripts/gpu.sh rehearse`.

python -m scripts.shrink_shapes FOLDER
"""

import json
import sys
from pathlib import Path

SHAPES = Path(__file__).parent.parent / "tests" / "shapes"
LAYERS = 2
SIZES = {"num_hidden_layers": LAYERS, "vocab_size": 2048, "hidden_size": 128, "intermediate_size": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
SIZES |= {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

if __name__ == "__main__":
    for file in SHAPES.glob("*/config.json"):
        config = json.loads(file.read_text())
        text = config.get("text_config") or config
        text.update({key: size for key, size in SIZES.items() if key in text})
        text.update({key: None for key in text if key.endswith("_token_id")})
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:LAYERS]
        (folder := Path(sys.argv[1], file.parent.name)).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
