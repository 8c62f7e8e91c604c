# Supervised fine-tuning of SmolLM2-135M on GSM8K's worked answers, on one rank:
#   megatron-rl train --config launch/recipes/gsm8k-sft.yaml --expert-data train.jsonl \
#     --eval-expert-data gsm8k test.jsonl --save runs/sft --save-hf runs/sft/model
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

num-epoch: 1
global-batch-size: 32
lr: 1.0e-4
lr-warmup-iters: 10
lr-decay-style: cosine
min-lr: 1.0e-5

eval-interval: 100
save-interval: 50
max-checkpoints-to-keep: 2
