# DAPO on the quickstart's task: megatron-rl train --config launch/recipes/dapo.yaml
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

grpo-clamp-eps-lower: 0.2
grpo-clamp-eps-upper: 0.28
loss-aggregation: token-mean
dynamic-sampling-max-rounds: 3
overlong-buffer-len: 4
