#!/usr/bin/env bash
# Writes constraints.txt: one set of versions for all the extras. It keeps the present pins where it can;
# arguments go to `uv pip compile`, as in `scripts/pin.sh --upgrade-package transformers`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/find_uv.sh
uv pip compile pyproject.toml --quiet --output-file constraints.txt --no-annotate \
  --extra benchmark --extra bridge --extra dev --extra gguf --extra qlora --extra server --extra tensorboard \
  --extra wandb --extra vllm \
  --python-version 3.12 --python-platform x86_64-manylinux_2_35 --custom-compile-command scripts/pin.sh "$@"
