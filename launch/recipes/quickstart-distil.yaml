# A fresh SmolLM2-135M learns the quickstart's task from a teacher, on one rank. Name the model
# that `make quickstart` wrote with --opd-teacher-load.
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt-data: builtin:arithmetic
rollout-max-response-len: 24

train-iters: 25
grpo-prompts-per-step: 16
grpo-group-size: 2
lr: 2.0e-5

# The grader measures the student, and gives it no gradient.
opd-teacher-only: true
rm-type: gsm8k
eval-prompt-data:
  - [arithmetic, builtin:arithmetic]
