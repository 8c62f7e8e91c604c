# SmolLM2-135M learns one-step word problems in a few minutes, on two ranks.
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
pipeline-model-parallel-size: 2

prompt-data: builtin:arithmetic
rm-type: gsm8k
rollout-max-response-len: 24

train-iters: 25
grpo-prompts-per-step: 4
grpo-group-size: 8
lr: 2.0e-5

eval-prompt-data:
  - [arithmetic, builtin:arithmetic]
