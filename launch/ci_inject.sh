#!/usr/bin/env bash
# Records a tiny model's run on one rank, and injects it into another layout of RANKS ranks.
set -euo pipefail
cd "$(dirname "$0")/.."
ranks=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m tests.support.tiny "$work"
flags=(--hf-checkpoint "$work/model" --prompt-data "$work/prompts.jsonl" --fp32 --adam-eps 1e-4
  --custom-rm-path tests/fixtures/rewards.py:has_a_digit --lr 1e-3 --train-iters 3
  --grpo-prompts-per-step 4 --rollout-max-response-len 8)

if ((ranks % 4 == 0)); then
  layout=(--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
    --rl-inference-pipeline-model-parallel-size 1)
elif ((ranks % 2 == 0)); then
  layout=(--pipeline-model-parallel-size 2 --rl-inference-pipeline-model-parallel-size 1
    --rl-inference-tensor-model-parallel-size 2)
else # Only the batches can be laid out anew.
  layout=(--micro-batch-size 3 --inference-dynamic-batching-max-requests 5)
fi

launch/train.sh 1 "${flags[@]}" --save-debug-rollout-data "$work/{rollout_id}.parquet"
launch/train.sh "$ranks" "${flags[@]}" "${layout[@]}" --check-weight-update-equal \
  --ci-inject-rollout-data-path "$work/{rollout_id}.parquet" \
  --ci-inject-rollout-data-min-match-ratio 0.99 --ci-inject-rollout-data-max-logprob-diff 1e-3
