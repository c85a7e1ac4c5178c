#!/usr/bin/env bash
# Sets up the environment if need be, fine-tunes a small model, and shows an answer before and after.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE
scripts/setup.sh
run=runs/sft-quickstart
.venv/bin/lorafit sft sft-quickstart --output $run --overwrite "$@"

message="You took the payment from my card two times this week."  # a held-out row
printf '\n$ lorafit chat %s --compare --max-tokens 60 --prompt "%s"\n' $run "$message"
.venv/bin/lorafit chat $run --compare --max-tokens 60 --prompt "$message"
printf '\nTo type lorafit commands yourself, first:\n  source .venv/bin/activate\n'
