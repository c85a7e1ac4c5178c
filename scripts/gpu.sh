#!/usr/bin/env bash
# Checks and times lorafit on one 80 GiB GPU, with random weights of real shapes and no network.
#
#   scripts/gpu.sh [STAGE]...   runs these stages, or all of them in order. Each takes under 8 minutes.
#   scripts/gpu.sh wheels       on a machine with a network, fetches what an image with torch and transformers lacks.
#
# It uses $PYTHON, or the python3 on the PATH. Wheels in $WHEELS (by default ./wheels) go into a temporary folder that
# comes first on Python's path, so nothing is installed. $DATA is a file of rows for the stage `train`.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3} wheels=${WHEELS:-wheels} shapes=tests/shapes status=0

run() { echo "+ $*" && "$python" -m "$@" || status=1; }  # a failure must not cost the rest of the machine's time

stage_check() { run lorafit doctor --check; }
stage_benchmark() { run lorafit benchmark $shapes/Qwen3-8B; }
stage_small() { run lorafit benchmark $shapes/Qwen3-0.6B; }
stage_experts() { run lorafit benchmark $shapes/Qwen3-30B-A3B --layers 8 --work long,packs; }
stage_train() { run scripts.train_random $shapes/Qwen3-0.6B ${DATA:+"$DATA"}; }
stage_tests() { run pytest -q -m gpu tests/kernels tests/backends; }
stage_memory() { run scripts.check_memory; }
stage_long() {
  for model in Qwen2.5-7B Qwen2.5-32B; do
    run lorafit benchmark $shapes/$model --tokens 16384 --work long --only lorafit --rounds 1 --batches 1 \
      recompute.granularity=full recompute.offload=true
  done
}

if [ "${1:-}" = wheels ]; then
  exec "$python" -m pip download --no-deps --only-binary=:all: --constraint constraints.txt --dest "$wheels" \
    annotated-types bitsandbytes cloudpickle fla-core liger-kernel megatron-core pydantic pydantic-core typing-extensions \
    typing-inspection webencodings
fi

[ $# -gt 0 ] || set -- check benchmark small experts train tests memory long
for stage; do
  declare -F "stage_$stage" >/dev/null || { echo "There is no stage $stage. See $0." >&2 && exit 2; }
done

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
if compgen -G "$wheels/*.whl" >/dev/null; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$wheels"/*.whl || exit
  PYTHONPATH=$site:$PYTHONPATH
fi
for stage; do
  began=$SECONDS
  "stage_$stage"
  echo "Stage $stage took $((SECONDS - began)) s."
done
exit $status
