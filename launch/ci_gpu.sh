#!/usr/bin/env bash
# The GPU checks, on as many GPUs as there are. It downloads nothing: install the package first.
set -euo pipefail
cd "$(dirname "$0")/.."

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
if [ "$gpus" = 0 ]; then
  echo "error: torch sees no GPU" >&2
  exit 1
fi
export HF_HUB_OFFLINE=1

python setup.py --quiet build_ext --inplace
python -m megatron_rl doctor
python -c 'from megatron_rl.ops.native import cuda_kernels as k; exit(k().problem or 0)'
python -m pytest tests/ops/test_triton_{kernels,attention_kinds,gated_delta}.py
python -m pytest -m gpu --require-gpu
launch/ci_inject.sh "$gpus"
