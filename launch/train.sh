#!/usr/bin/env bash
# Trains under torchrun: launch/train.sh RANKS_A_NODE [--max-restarts N] FLAGS...
# For several nodes, run the same command on each, with NNODES and RDZV_ENDPOINT=FIRST_HOST:PORT.
set -euo pipefail

refuse() {
  echo "error: $1" >&2
  exit 2
}

[[ "${1:-}" =~ ^[1-9][0-9]*$ ]] || refuse "usage: $0 RANKS_A_NODE [--max-restarts N] FLAGS..."
ranks=$1
shift

restarts=0
flags=()
while [ $# -gt 0 ]; do
  case $1 in
    --max-restarts)
      restarts=${2:-}
      shift || true
      ;;
    --max-restarts=*) restarts=${1#*=} ;;
    *) flags+=("$1") ;;
  esac
  shift || true
done
[[ "$restarts" =~ ^[0-9]+$ ]] || refuse "--max-restarts takes a whole number"

# --standalone would listen on every interface.
rendezvous=(--rdzv-backend loopback)
if [ "${NNODES:-1}" != 1 ]; then
  [ -n "${RDZV_ENDPOINT:-}" ] || refuse "with NNODES=$NNODES, set RDZV_ENDPOINT=FIRST_HOST:PORT"
  rendezvous=(--nnodes "$NNODES" --rdzv-backend c10d --rdzv-endpoint "$RDZV_ENDPOINT")
  rendezvous+=(--rdzv-id "${RDZV_ID:-megatron_rl}")
  # For a node that its peers cannot reach under its host name.
  [ -z "${NODE_ADDR:-}" ] || rendezvous+=(--local-addr "$NODE_ADDR")
  [ -z "${RDZV_CONF:-}" ] || rendezvous+=(--rdzv-conf "$RDZV_CONF")
fi

# Megatron overlaps communication with compute only if kernels start in the order they are queued.
export CUDA_DEVICE_MAX_CONNECTIONS="${CUDA_DEVICE_MAX_CONNECTIONS:-1}"
# torchrun would set this itself, with a warning. On a CPU, the ranks still share out the cores.
[ "$ranks" = 1 ] || export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# After a signal the ranks save, and torchrun would kill them within 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}"

exec torchrun "${rendezvous[@]}" --nproc-per-node "$ranks" --max-restarts "$restarts" \
  -m megatron_rl train ${flags[@]+"${flags[@]}"}
