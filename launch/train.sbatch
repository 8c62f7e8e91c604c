#!/usr/bin/env bash
# Trains under Slurm. From the project's folder, with its environment active:
#   sbatch --nodes 4 launch/train.sbatch --config launch/recipes/gpu32.yaml --save DIR FLAGS...
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NNODES=$SLURM_JOB_NUM_NODES
export RDZV_ENDPOINT="${hosts%%$'\n'*}:${RDZV_PORT:-29400}"
export RDZV_ID=$SLURM_JOB_ID

# A preempted job saves, and Slurm would end it if this shell left first.
trap : TERM

# A restarted or requeued job resumes from --save.
srun --kill-on-bad-exit launch/train.sh "$SLURM_GPUS_ON_NODE" --max-restarts 3 "$@"
