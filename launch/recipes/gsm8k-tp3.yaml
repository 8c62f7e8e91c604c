# SmolLM2-135M on GSM8K, on three ranks, as its 9 heads and 3 KV heads need:
#   launch/train.sh 3 --config launch/recipes/gsm8k-tp3.yaml --prompt-data train.jsonl \
#     --eval-prompt-data gsm8k test.jsonl --save runs/gsm8k --save-hf runs/gsm8k/model
hf-checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
tensor-model-parallel-size: 3
sequence-parallel: true

rm-type: gsm8k
rollout-max-response-len: 192

train-iters: 200
grpo-prompts-per-step: 8
grpo-group-size: 8
lr: 1.0e-5
