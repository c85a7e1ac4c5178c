#!/usr/bin/env bash
# Makes .venv, with Python 3.12, lorafit and its development tools at the versions in constraints.txt.
# Arguments name more extras, as in `scripts/setup.sh vllm wandb`. A second call returns in a moment.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/find_uv.sh

if [ ! -x .venv/bin/lorafit ]; then
  echo "Installing lorafit in .venv. The first time, this downloads a few GB, most of it for torch." >&2
fi
# uv's progress cannot be had without its list of packages, so a terminal gets a clock in their place.
if [ -t 2 ]; then
  while sleep 2; do printf '%d s\r' $SECONDS >&2; done &
  trap "kill $!; printf '\e[K' >&2" EXIT
fi

[ -x .venv/bin/python ] || uv venv --quiet --seed --python "$(python_312)" .venv  # --seed gives it a pip
extras=$(IFS=,; set -- dev "$@"; echo "$*")
uv pip install --quiet --python .venv --constraint constraints.txt --editable ".[$extras]"
