# The quickstart's task on one rank, training only adapters.
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
lora-rank: 16

prompt-data: builtin:arithmetic
rm-type: gsm8k
rollout-max-response-len: 24

train-iters: 25
grpo-prompts-per-step: 4
grpo-group-size: 8
lr: 3.0e-4

eval-prompt-data:
  - [arithmetic, builtin:arithmetic]
