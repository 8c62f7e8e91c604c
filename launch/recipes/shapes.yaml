# SmolVLM-256M finds out from rewards which code goes with which colour of a shape.
# First write the data:  python examples/shapes/make_data.py data/shapes
hf-checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
processor-kwargs: {do_image_splitting: false}

prompt-data: data/shapes/train.jsonl
rm-type: gsm8k
rollout-max-response-len: 2

train-iters: 120
grpo-prompts-per-step: 8
lr: 1.0e-5
# With less of either, the model stops trying a code before it has found that one's colour.
grpo-group-size: 32
grpo-kl-beta: 0.05

eval-prompt-data:
  - [held_out, data/shapes/test.jsonl]
  - [shuffled, data/shapes/shuffled.jsonl]
eval-interval: 40
