# SmolLM2-135M learns to call a calculator. Demonstrations start it off, and fade as rewards begin.
# First write the data:  python examples/calculator/make_data.py data/calculator
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
chat-template: examples/calculator/template.jinja

tools: examples/calculator/tool.py:calculator
max-turns: 3
rollout-max-response-len: 64

prompt-data: data/calculator/train.jsonl
rm-type: gsm8k

expert-data: data/calculator/demonstrations.jsonl
expert-data-ratio: 0.2
expert-loss-weight: 0.9
expert-loss-decay-iters: 30

train-iters: 30
grpo-prompts-per-step: 4
grpo-group-size: 8
lr: 5.0e-5

eval-prompt-data:
  - [products, data/calculator/test.jsonl]
eval-interval: 10
