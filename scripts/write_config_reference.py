"""Write docs/config.md and the JSON Schema for editors from the recipe's schema. Run it after changing a key."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorafit.config.schema import Config
from lorafit.config.yaml_text import MAX_BYTES, MAX_DEPTH, MAX_VALUES

ROOT = Path(__file__).parents[1]
TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "true, false", "null": "null"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

INTRODUCTION = f"""\
<!-- Written by scripts/write_config_reference.py; change that, or the schema's docstrings. -->
# Configuration

```yaml
model: {{path: Qwen/Qwen3-8B}}
data: {{train: tickets.jsonl, eval_fraction: 0.02}}
lora: {{rank: 32}}
optimizer: {{lr: 2e-4}}
```

```bash
lorafit sft sft-quickstart --output runs/short train.epochs=1 'lora.target_modules=[q_proj, v_proj]'
```

A recipe is a YAML file of settings, such as `tickets.yaml` above. It needs only a model and data; every other key has a
default. `KEY=VALUE` on the command line overrides the recipe, and `--model`, `--data` and `--output` override both.

- The value of a `KEY=VALUE` is YAML. `1e-4` is a number, `010` is ten, and a date is text.
- A path in a recipe is relative to the recipe; on the command line, to the working folder.
- A key that is unknown, repeated or would have no effect is refused. A few that are harmless get a warning.
  A key of verl, SkyRL or NeMo-RL is refused with its replacement.
- A recipe is UTF-8, or UTF-16 with a BOM. It may have {MAX_BYTES >> 20} MiB, {MAX_DEPTH} levels of nesting and \
{MAX_VALUES:,} values, counting aliases.
- For completion in an editor, point it at [recipe.schema.json](../recipes/recipe.schema.json), for example \
with a comment `# yaml-language-server: $schema=PATH`.

## Checking a recipe

```bash
lorafit validate-config [RECIPE]... [KEY=VALUE]... [--model M] [--data D] [--json]
                        [--gpu NAME] [--gpu-memory GIB] [--nproc N] [--nnodes N]
```

This reports every problem at once, and prints the [memory plan](layouts.md). It is quick, since it reads only the
model's `config.json`, and its tokenizer if tokens are to be trained. The exit status is 0, or 2 if
any recipe has a problem.

`--json` prints a line for each recipe, with `recipe`, `valid`, `errors`, `warnings`, `assumed`, `sampler`, `config`,
`plan` and `estimated_speed`.

`--dry-run`, on a training command, also checks the rows and the output folder, and prints every setting.
"""


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    # The model and the data may come from the command line.
    for part in (schema, schema["$defs"]["ModelConfig"], schema["$defs"]["DataConfig"]):
        del part["required"]
    del schema["properties"]["output_dir"]["default"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "lorafit recipe"}


def values(field: dict[str, Any], definitions: dict[str, Any]) -> str:
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        is_entry = "properties" in definitions[name]
        return f"[{name.lower()}](#{name.lower()})" if is_entry else values(definitions[name], definitions)
    if "anyOf" in field:
        return ", ".join(values(option, definitions) for option in field["anyOf"])
    if "enum" in field or "const" in field:
        return ", ".join(f"`{choice}`" for choice in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of ({values(field.get('items') or field['prefixItems'][0], definitions)})"
    bounds = [f"{sign} {field[name]}" for name, sign in BOUNDS.items() if name in field]
    return " ".join([TYPES.get(field["type"], "mapping"), *bounds])


def table(title: str, prefix: str, fields: dict[str, Any], definitions: dict[str, Any]) -> Iterator[str]:
    yield f"\n## {title}\n\n| Key | Values | Default | Meaning |\n|---|---|---|---|"
    for name, field in fields.items():
        default = f"`{json.dumps(field['default']).replace('"', '')}`" if "default" in field else ""
        meaning = " ".join(field["description"].split()).replace("|", "\\|")
        yield f"| `{prefix}{name}` | {values(field, definitions)} | {default} | {meaning} |"


def reference() -> str:
    schema = json_schema()
    definitions, keys = schema["$defs"], schema["properties"]
    sections = {field["$ref"].rpartition("/")[2]: name for name, field in keys.items() if "$ref" in field}
    lines = [*table("Top level", "", {name: keys[name] for name in keys if name not in sections.values()}, definitions)]
    for model, name in sections.items():
        lines += table(name, f"{name}.", definitions[model]["properties"], definitions)
    for model, definition in definitions.items():
        if model not in sections and "properties" in definition:
            lines += table(model, "", definition["properties"], definitions)
    return INTRODUCTION + "\n".join(lines) + "\n"


def generated_files() -> dict[Path, str]:
    return {
        ROOT / "docs/config.md": reference(),
        ROOT / "recipes/recipe.schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
