#!/usr/bin/env bash
# Trains on one node: launch/train.sh RANKS FLAGS...
set -euo pipefail

if ! [[ "${1:-}" =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 RANKS FLAGS..." >&2
  exit 2
fi

# Megatron overlaps communication with compute only if kernels start in the order they are queued.
export CUDA_DEVICE_MAX_CONNECTIONS="${CUDA_DEVICE_MAX_CONNECTIONS:-1}"
# torchrun would set this itself, with a warning. On a CPU, the ranks still share out the cores.
[ "$1" = 1 ] || export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"

exec torchrun --standalone --nproc-per-node "$1" -m megatron_rl train "${@:2}"
