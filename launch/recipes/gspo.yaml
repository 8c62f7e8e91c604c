# GSPO on the quickstart's task: megatron-rl train --config launch/recipes/gspo.yaml
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
prompt-data: builtin:arithmetic
rm-type: gsm8k
rollout-max-response-len: 24
eval-prompt-data:
  - [arithmetic, builtin:arithmetic]

train-iters: 25
grpo-prompts-per-step: 4
grpo-group-size: 8
global-batch-size: 16
lr: 2.0e-5

policy-loss: gspo
grpo-clamp-eps-lower: 3.0e-4
grpo-clamp-eps-upper: 4.0e-4
loss-aggregation: seq-mean-token-mean
