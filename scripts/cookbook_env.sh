#!/usr/bin/env bash
# Makes an environment with the Tinker SDK and tinker-cookbook, and prints its Python. It borrows torch, lorafit and all
# else from .venv, so run `scripts/setup.sh server` first.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/find_uv.sh

env=$PWD/.venv/cookbook
packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
[ -x "$env/bin/python" ] || uv venv --quiet --python .venv/bin/python "$env"
echo "import site; site.addsitedir('$(packages .venv/bin/python)')" >"$(packages "$env/bin/python")/lorafit.pth"
uv pip install --quiet --python "$env" --no-deps --requirement tests/server/constraints.txt
echo "$env/bin/python"
