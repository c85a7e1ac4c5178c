#!/usr/bin/env bash
# Sets up the environment if need be, fine-tunes a small model, and shows an answer before and after.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE
scripts/setup.sh
.venv/bin/lorafit sft sft-quickstart --output runs/sft-quickstart --overwrite "$@"
.venv/bin/python scripts/compare_answers.py runs/sft-quickstart/adapter recipes/data/quickstart-eval.jsonl
