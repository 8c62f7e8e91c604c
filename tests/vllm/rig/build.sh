#!/usr/bin/env bash
# Makes a virtual environment with this project and a real vLLM that runs on an x86 CPU. PyPI has
# vLLM only for CUDA, so this takes that wheel's Python and compiles the CPU's kernels beside it.
#
#   tests/vllm/rig/build.sh [--native] VENV
#
# The kernels are for AVX2, so that tests take the same paths on every processor. With --native
# they are for this processor's best instruction set, as a benchmark needs.
# PYTHON and CXX name the programs to use, and JOBS how many compilers run at once.
set -euo pipefail

version=0.36.0
libraries=("onednn=3.13.4=omp*" "libstdcxx>=15")

fail() { echo "$*" >&2; exit 1; }
step() { echo "vLLM rig, $SECONDS s: $*"; }
has() { grep -qw "$1" /proc/cpuinfo; }
install() { "$python" -m pip install --quiet --no-compile --constraint "$project/constraints.txt" "$@"; }

is_native=false
if [ "${1:-}" = --native ]; then is_native=true; shift; fi
[ $# = 1 ] || fail "Usage: $0 [--native] VENV"
rig=$(dirname "$(realpath "$0")")
project=$(realpath "$rig/../../..")
venv=$(realpath -m "$1")
python=$venv/bin/python
export CXX=${CXX:-g++}

has avx2 || fail "The vLLM rig needs Linux and an x86 processor with AVX2."
library=_C_AVX2
if $is_native && has avx512f; then library=_C_AVX512; fi
if $is_native && has avx512_bf16; then library=_C; fi

check_tools() {
  command -v micromamba >/dev/null || fail "The vLLM rig needs micromamba on PATH, to install oneDNN."
  $CXX -E -x c++ -include numa.h /dev/null >/dev/null 2>&1 ||
    fail "The vLLM rig needs libnuma's headers: apt-get install libnuma-dev"
}

fetch_sources() {
  rm -rf "$work"
  mkdir "$work"
  # pip runs the archive's setup.py to learn its name.
  install setuptools-scm setuptools-rust wheel numpy
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$python" -m pip download --quiet \
    --no-deps --no-binary vllm --no-build-isolation --dest "$work" "vllm==$version"
  tar -xf "$work/vllm-$version.tar.gz" -C "$work" --strip-components 1 \
    "vllm-$version"/{cmake,csrc,requirements}
  "$python" "$rig/patches.py" sources "$work"
  [ $library != _C ] || "$python" "$rig/patches.py" wide_sources "$work"
  (cd "$work/csrc/cpu" && "$python" generate_cpu_attn_dispatch.py >/dev/null)
  micromamba create --quiet --yes --prefix "$work/onednn" --override-channels \
    --channel conda-forge --no-deps "${libraries[@]}"
  touch "$work/fetched"
}

compile() {
  make --silent -C "$work" -f "$rig/kernels.mk" -j "${JOBS:-$(nproc)}" LIBRARY=$library RIG="$rig" \
    TORCH="$site/torch" PYTHON_INCLUDE="$(python_path include)"
  mkdir -p "$work/whole/libs"
  cp "$work/$library.abi3.so" "$work/requirements/common.txt" "$work/whole"
  cp "$work"/onednn/lib/{libdnnl.so.3,libstdc++.so.6} "$work/whole/libs"
  mv "$work/whole" "$built"
}

# The wheel asks for CUDA's libraries and for another torch, so it comes without its dependencies.
install_packages() {
  install --requirement "$1" numba==0.65.0 --editable "$project[test]"
  install --no-deps trl  # For its chat templates.
  # The patches need stock files. vLLM's Qwen3.5 imports torchvision.
  install --no-deps --force-reinstall "vllm==$version" "torchvision==0.28.*"
}

python_path() { "$python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }

$CXX --version >/dev/null || fail "The vLLM rig needs g++."
step "installing torch"
"${PYTHON:-python3}" -m venv "$venv"
install torch
site=$(python_path purelib)

key=$({
  echo "$version ${libraries[*]}"
  $CXX --version
  cat "$site/torch/version.py" "$rig/kernels.mk" "$rig"/common/*
  sed -n '/^def patch_sources/,/^$/p' "$rig/patches.py"
} | sha256sum | cut -c 1-16)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/megatron_rl
built=$cache/vllm$library-$key
work=$built.work
mkdir -p "$cache"
exec 9>"$built.lock"
flock 9

if [ -d "$built" ]; then
  step "installing packages; the kernels are in $built"
  install_packages "$built/common.txt"
else
  check_tools
  step "fetching vLLM's sources and oneDNN"
  [ -f "$work/fetched" ] || fetch_sources
  step "installing packages, and compiling the kernels into $built"
  install_packages "$work/requirements/common.txt" &
  installing=$!
  trap wait EXIT
  compile
  wait $installing
fi
rm -rf "$work"

step "patching"
rm -f "$site"/vllm/_C{,_AVX2,_AVX512}.abi3.so
cp -r --remove-destination "$built/$library.abi3.so" "$built/libs" "$site/vllm"
"$python" "$rig/patches.py" package "$site/vllm"
$is_native || "$python" "$rig/patches.py" portable "$site/vllm"
# This oneDNN needs a newer libstdc++ than Debian 12's, and the first one to be loaded stays.
echo "import ctypes; ctypes.CDLL('$site/vllm/libs/libstdc++.so.6')" > "$site/vllm_rig.pth"

# vLLM only warns of a library that does not load. This also writes the bytecode of what it imports.
PYTHONDONTWRITEBYTECODE='' VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 \
  VLLM_LOGGING_LEVEL=WARNING "$python" -P -c '
import torch, vllm.entrypoints.llm, vllm.v1.worker.cpu_worker
torch.ops._C.init_cpu_memory_env'
step "done"
