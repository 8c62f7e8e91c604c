# The quickstart's task under PPO, with one sample for each prompt.
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt-data: builtin:arithmetic
rm-type: gsm8k
rollout-max-response-len: 24

advantage-estimator: ppo
normalize-advantages: true
critic-lr: 5.0e-5

train-iters: 40
grpo-prompts-per-step: 32
grpo-group-size: 1
lr: 2.0e-5

eval-prompt-data:
  - [arithmetic, builtin:arithmetic]
