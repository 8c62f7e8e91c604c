#!/usr/bin/env bash
# Tests and measures one GPU, with random weights, and prints tables for docs/performance.md.
# It downloads nothing: install the package with its `test` extra first.
#
#   launch/gpu_report.sh [kernels] [runs] [decoding] [training]
#
# Without a part it runs all four. Each is stopped after 10 minutes, and a failure does not keep
# the later ones from running.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1

parts=("$@")
[ $# -gt 0 ] || parts=(kernels runs decoding training)
for part in "${parts[@]}"; do
  if [[ ! $part =~ ^(kernels|runs|decoding|training)$ ]]; then
    echo "error: there is no part '$part'; use kernels, runs, decoding or training" >&2
    exit 2
  fi
done

visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*} HF_HUB_OFFLINE=1
if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: torch sees no GPU" >&2
  exit 1
fi
python -m megatron_rl doctor

# Most of a test's time is a rank starting, so several share the GPU.
pytest=(python -m pytest -q --tb=short --require-gpu -n "$(($(nproc) < 8 ? $(nproc) : 8))")
status=0
for part in "${parts[@]}"; do
  case $part in
    kernels) command=("${pytest[@]}" tests/ops/test_triton_{kernels,attention_kinds,gated_delta}.py) ;;
    runs) command=("${pytest[@]}" -m gpu) ;;
    *) command=(python -m benchmarks.gpu "$part") ;;
  esac
  printf '\n## %s\n\n' "$part"
  if ! timeout 600 "${command[@]}"; then
    echo "error: the part '$part' failed, or took over 10 minutes" >&2
    status=1
  fi
done
exit $status
