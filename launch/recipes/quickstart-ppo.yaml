# The quickstart's task under PPO, with one sample for each prompt.
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt-data: builtin:arithmetic
rm-type: gsm8k
rollout-max-response-len: 24

advantage-estimator: ppo
normalize-advantages: true
critic-lr: 1.0e-4

train-iters: 30
grpo-prompts-per-step: 64
grpo-group-size: 1
global-batch-size: 16
lr: 1.0e-5

eval-prompt-data:
  - [arithmetic, builtin:arithmetic]
