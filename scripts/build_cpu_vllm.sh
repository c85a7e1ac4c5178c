#!/usr/bin/env bash
# Builds an environment in which real vLLM runs on an x86 CPU, for tests, and prints its folder.
#
# vLLM's wheel has no CPU kernels, and its own CPU build takes most of an hour. This compiles the few kernels
# that the tests need from the official source release (about 5 CPU-minutes, AVX2, head sizes 32, 64 and 128)
# and makes the two edits of `patch_python`. The server, scheduler, prefix cache and LoRA loader are untouched.
# A second call finds the environment, makes any edit that it lacks, and returns at once. Needs g++.
set -euo pipefail

version=0.35.0
sha256=758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a
env_dir=${LORAFIT_CPU_VLLM:-${XDG_CACHE_HOME:-$HOME/.cache}/lorafit/cpu-vllm-$version}
python=$env_dir/bin/python

package_dir() { "$python" -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])"; }

fetch_source() {
  # pip would build the release just to read its metadata; unearth only downloads it.
  uv tool run --quiet --python "$python" unearth --no-binary --download "$work" "vllm==$version"
  echo "$sha256  $work/vllm-$version.tar.gz" | sha256sum --check --quiet
  tar -xzf "$work/vllm-$version.tar.gz" -C "$work" --strip-components=1 "vllm-$version/csrc"
}

trim_source() {
  "$python" - <<'PY'
import pathlib, re

def edit(path, pattern, replacement):
    file = pathlib.Path(path)
    text, count = re.subn(pattern, replacement, file.read_text(), count=1, flags=re.M)
    assert count, f"{path} has no match for {pattern}"
    file.write_text(text)

# oneDNN is only to be had by git; without its ops vLLM uses torch's linear.
edit("csrc/cpu/torch_bindings.cpp", r"#if defined\(__AVX512F__\)[^#]*?(?=  // Helper function to release oneDNN)", "#if 0\n")
for name, sizes in {"HEAD_DIMS_32": [32, 64, 128], "HEAD_DIMS_16": [], "ISA_FOR_FP8": []}.items():
    edit("csrc/cpu/generate_cpu_attn_dispatch.py", rf"^{name} = .*", f"{name} = {sizes}")
PY
  (cd csrc/cpu && "$python" generate_cpu_attn_dispatch.py)
}

compile_kernels() {
  local torch units
  torch=$(package_dir torch)
  units="cpu_attn torch_bindings sgl-kernels/fla cpu_fused_moe utils spec_decode_utils cpu_isa mamba_cpu
    sampling_kernels fp8_quant activation layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu
    block_table input_batch"
  local flags=(-std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mfma -mf16c -DNDEBUG -DPy_LIMITED_API=3
    -DTORCH_EXTENSION_NAME=_C -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2
    -Icsrc -I"$torch/include" -I"$torch/include/torch/csrc/api/include"
    -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')")
  echo '#include <torch/all.h>' >torch.h
  g++ "${flags[@]}" -x c++-header torch.h
  for unit in $units; do echo "csrc/cpu/$unit.cpp"; done | xargs -P "$(nproc)" -n 1 g++ "${flags[@]}" -include torch.h -c
  g++ -shared -s -fopenmp ./*.o -L"$torch/lib" -ltorch -ltorch_cpu -lc10 -o "$env_dir/kernels.so"
}

install_kernels() {
  local vllm
  vllm=$(package_dir vllm)
  for module in _C _C_AVX2 _C_AVX512; do ln -sf "$env_dir/kernels.so" "$vllm/$module.abi3.so"; done
}

# Each edit leaves a file that has it already as it is. sed writes a new file, so uv's cache, to which the old one may
# be linked, stays as it was.
patch_python() {
  local vllm experts
  vllm=$(package_dir vllm)
  # Select the CPU model runner that needs no Triton.
  sed -i -e 's/if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/if False:/' \
    -e 's/\(return not HAS_TRITON\) and cls.get_cpu_architecture() != CpuArchEnum.X86/\1/' "$vllm/platforms/cpu.py"
  # The CPU's kernel reads experts in a packed order, which vLLM makes only at the first load. Make it at each one.
  experts=$vllm/model_executor/layers/fused_moe/unquantized_fused_moe_method.py
  sed -i 's/^        if not is_weight_update:$/        if not is_weight_update or current_platform.is_cpu():/' "$experts"
  grep -q 'if not is_weight_update or current_platform.is_cpu():' "$experts"
}

if [ ! -e "$env_dir/built" ]; then
  source "$(dirname "$0")/find_uv.sh"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  {
    uv venv --quiet --clear --python "$(python_312)" "$env_dir"
    uv pip install --quiet --python "$python" "vllm==$version"
    fetch_source
    cd "$work"
    trim_source
    compile_kernels
    install_kernels
  } >&2
  touch "$env_dir/built"
fi
patch_python
echo "$env_dir"
