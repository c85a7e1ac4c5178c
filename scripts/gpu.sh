#!/usr/bin/env bash
# Checks and times lorafit on one 80 GiB GPU, with random weights of real shapes and no network.
#
#   scripts/gpu.sh [STAGE]...            runs these stages, or all of them in order. Each is sized for under 10 minutes.
#   scripts/gpu.sh rehearse [STAGE]...   runs them on a CPU, with tiny models and a 32nd of the tokens.
#   scripts/gpu.sh wheels                fetches what an image with torch and transformers lacks. It needs a network.
#
# It uses $PYTHON, or the python3 on the PATH. Wheels in $WHEELS (by default ./wheels) go into a temporary folder that
# comes first on Python's path, so nothing is installed. $DATA is a file of rows for the stage `train`. The benchmarks
# include Unsloth if that Python has it, and the stage `grpo` samples on vLLM if it has that.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3} wheels=${WHEELS:-wheels} shapes=tests/shapes shorten=1 status=0

run() { echo "+ $*" && "$python" -m "$@" || status=1; }  # a failure must not cost the rest of the machine's time
benchmark() { run lorafit benchmark "$shapes/$1" --tokens $((4096 / shorten)) "${@:2}"; }
memory() { run scripts.check_memory --shapes "$shapes" --shorten "$shorten" "$@"; }

stage_check() { run lorafit doctor --check; }
stage_tests() { run pytest -q -m gpu tests/kernels tests/backends; }

# These four are the works that have targets in docs/speed.md.
stage_benchmark() { benchmark Qwen3-8B --profile; }
stage_small() { benchmark Qwen3-0.6B --profile; }
stage_experts() { benchmark Qwen3-30B-A3B --layers 8 --work long,packs --profile; }
stage_prefixes() { benchmark Qwen3-8B --work tools,groups --rounds 1 --batches 2 --profile; }

stage_start() {
  for caches in cold warm; do
    echo "Seconds to step 1, with $caches caches:"
    TORCHINDUCTOR_CACHE_DIR=$scratch/inductor TRITON_CACHE_DIR=$scratch/triton HF_ASSETS_CACHE=$scratch/assets \
      UNSLOTH_COMPILE_LOCATION=$scratch/unsloth benchmark Qwen3-8B --only lorafit,unsloth --work long --rounds 1
  done
}

stage_train() { run scripts.train_random "$shapes/Qwen3-0.6B" ${DATA:+"$DATA"}; }
stage_dpo() { run scripts.train_random "$shapes/Qwen3-0.6B" --task dpo; }
stage_grpo() { run scripts.train_random "$shapes/Qwen3-0.6B" --task grpo; }
stage_families() {
  for model in Qwen3.5-35B-A3B gpt-oss-20b; do
    benchmark $model --layers 4 --only lorafit --work long,groups --rounds 1
  done
}

stage_memory() { memory; }
stage_long() {  # `auto` chooses these settings for all 32 layers: on an RTX4090, and on an H100
  local case="Llama-3.1-8B model.quantize=nf4 lora.rank=32 recompute.offload=true recompute.tile_tokens=4096"
  memory --layers 2 --never-under "$case data.max_length=131072" "$case data.max_length=500000"
}
stage_offload() {
  for model in Qwen2.5-7B Qwen2.5-32B; do
    benchmark $model --tokens $((16384 / shorten)) --work long --only lorafit --rounds 1 --batches 1 \
      recompute.granularity=full recompute.offload=true
  done
}

if [ "${1:-}" = wheels ]; then
  exec "$python" -m pip download --no-deps --only-binary=:all: --constraint constraints.txt --dest "$wheels" \
    annotated-types bitsandbytes cloudpickle fla-core liger-kernel megatron-core pydantic pydantic-core typing-extensions \
    typing-inspection webencodings
fi

if [ "${1:-}" = rehearse ]; then
  shift
  shorten=32
fi
[ $# -gt 0 ] || set -- check benchmark small experts prefixes start train dpo grpo families tests memory long offload
for stage; do
  declare -F "stage_$stage" >/dev/null || { echo "There is no stage $stage. See $0." >&2 && exit 2; }
done

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if compgen -G "$wheels/*.whl" >/dev/null; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/site" "$wheels"/*.whl || exit
  PYTHONPATH=$scratch/site:$PYTHONPATH
fi
if [ "$shorten" -gt 1 ]; then
  export CUDA_VISIBLE_DEVICES=-1
  shapes=$scratch/shapes
  "$python" -m scripts.shrink_shapes "$shapes" || exit
fi
for stage; do
  began=$SECONDS
  "stage_$stage"
  echo "Stage $stage took $((SECONDS - began)) s."
done
exit $status
