# Qwen2.5-1.5B on one 80 GB GPU:
#   launch/train.sh 1 --config launch/recipes/gpu1.yaml --prompt-data train.jsonl --save runs/one
hf-checkpoint: Qwen/Qwen2.5-1.5B-Instruct
grpo-prompts-per-step: 32
rollout-max-response-len: 512
max-tokens-per-gpu: 8192

rm-type: gsm8k
bf16: true
train-iters: 300
grpo-group-size: 8
lr: 1.0e-6
save-interval: 20
async-save: true
max-checkpoints-to-keep: 2
