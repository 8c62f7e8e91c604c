# SmolLM2-135M on GSM8K with MIX, on two ranks. The worked answers are the expert data:
#   launch/train.sh 2 --config launch/recipes/gsm8k-mix.yaml --prompt-data train.jsonl \
#     --expert-data train.jsonl --save runs/mix
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
pipeline-model-parallel-size: 2

rm-type: gsm8k
rollout-max-response-len: 192

train-iters: 200
grpo-prompts-per-step: 8
grpo-group-size: 8
lr: 1.0e-5

# CHORD's schedule: mostly imitation at first, and mostly rewards later.
expert-data-ratio: 0.2
expert-loss-weight: 0.9
expert-loss-decay-iters: 100
min-expert-loss-weight: 0.05

save-interval: 20
max-checkpoints-to-keep: 2
