"""The flags of slime's Qwen3 scripts and of Megatron-LM's RL example, at a tiny model's sizes."""

import re

import pytest
from transformers import AutoConfig

from megatron_rl import load_rollouts
from tests.support.checkpoints import checkpoint_names, iteration
from tests.support.marks import slow
from tests.support.runs import read_metrics, refusal, train

pytestmark = pytest.mark.megatron

QWEN3 = """--swiglu --num-layers 2 --hidden-size 48 --ffn-hidden-size 80 --num-attention-heads 4
    --group-query-attention --num-query-groups 2 --kv-channels 16 --qk-layernorm --vocab-size 64
    --disable-bias-linear --normalization RMSNorm --norm-epsilon 1e-6 --rotary-base {theta}
    --attention-dropout 0.0 --hidden-dropout 0.0 --attention-softmax-in-fp32
    --attention-backend flash --accumulate-allreduce-grads-in-fp32 --hf-checkpoint {model}
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 1 --sequence-parallel
    --load {save} --save {save} --optimizer adam --lr 1e-6 --adam-beta1 0.9 --adam-beta2 0.98 """
SLIME = """--actor-num-nodes 1 --actor-num-gpus-per-node 2 --colocate --ref-load {weights}
    --save-interval 20 --prompt-data {data} --input-key prompt --label-key label
    --apply-chat-template --rollout-shuffle --rm-type deepscaler --num-rollout 2
    --rollout-batch-size 2 --n-samples-per-prompt 4 --rollout-max-response-len 8
    --rollout-temperature 1 --global-batch-size 8 --balance-data --eval-interval 20
    --eval-prompt-data aime {data} --n-samples-per-eval-prompt 2 --eval-max-response-len 16
    --eval-top-p 1 --context-parallel-size 1 --expert-tensor-parallel-size 1
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --use-dynamic-batch-size --max-tokens-per-gpu 96 --advantage-estimator grpo --use-kl-loss
    --kl-loss-coef 0.00 --kl-loss-type low_var_kl --entropy-coef 0.00 --eps-clip 0.2
    --eps-clip-high 0.28 --lr-decay-style constant --weight-decay 0.1
    --rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7 """
EXPERTS = """--expert-model-parallel-size 2 --moe-ffn-hidden-size {expert_size}
    --moe-router-score-function softmax --moe-token-dispatcher-type alltoall
    --moe-router-topk {top_k} --moe-layer-freq [1,1] --num-experts {experts} --moe-grouped-gemm
    --moe-token-drop-policy probs --moe-router-dtype fp32 --moe-permute-fusion
    --moe-aux-loss-coeff 0 --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d
    --use-precision-aware-optimizer --sglang-cuda-graph-bs 1 2 4 8 16 """
MEGATRON_LM = """--use-mcore-models --transformer-impl transformer_engine --bf16 --te-rng-tracker
    --cuda-graph-impl local --rl-persist-cuda-graphs --data-parallel-random-init
    --inference-dynamic-batching-num-cuda-graphs 1 --inference-dynamic-batching-buffer-size-gb 1
    --inference-dynamic-batching-unified-memory-level 1 --timing-log-level 1
    --log-timers-to-tensorboard --ckpt-format torch_dist --seq-length 24
    --inference-max-seq-length 24 --inference-max-requests 4 --pretrained-checkpoint {weights}
    --no-masked-softmax-fusion --tokenizer-type HuggingFaceTokenizer --tokenizer-model {model}
    --lr-warmup-samples 0 --recompute-granularity selective --recompute-activations
    --langrl-env-config dapo.yaml --micro-batch-size 1 --global-batch-size 8 --grpo-group-size 4
    --grpo-prompts-per-step 2 --grpo-iterations 1 --grpo-clamp-eps-lower 0.2
    --grpo-clamp-eps-upper 0.28 --grpo-kl-beta 0.0 --mock-data --train-samples 40
    --log-interval 10 --log-progress --timing-log-option minmax --log-params-norm
    --log-num-zeros-in-grad --log-throughput --no-create-attention-mask-in-dataloader
    --calculate-per-token-loss --log-straggler --disable-straggler-on-startup --perform-rl-step
    --use-distributed-optimizer --straggler-minmax-count 16 --eval-interval 20
    --rl-prompts-per-eval 4 --tensorboard-log-interval 1 --empty-unused-memory-level 2
    --data-cache-path cache --finetune --save-interval 1 --save-retain-interval 2 """


@pytest.fixture
def script(tiny, prompt_file, run_flags, tmp_path):
    def fill(text, family):
        model = tiny(family, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
        config = AutoConfig.from_pretrained(model)
        train(*run_flags, "--hf-checkpoint", model, "--train-iters=1", "--save", tmp_path / "first")
        sizes = {"theta": 1000000}
        if family != "qwen3":
            sizes |= {"experts": config.num_experts, "top_k": config.num_experts_per_tok}
            sizes["expert_size"] = config.moe_intermediate_size
        paths = {"model": model, "data": prompt_file, "save": tmp_path / "run"}
        return text.format(weights=tmp_path / "first", **paths, **sizes)

    return fill


def edited_once(script, expected):
    """Launches it, and removes the flag that each line of the refusal starts with."""
    named = re.findall(r"(?m)^(?:error: |  - )(--[\w-]+)", refusal(*script.split(), ranks=2))
    assert named == expected
    return re.sub(rf"({'|'.join(named)})(\s+(?!--)\S+)*\s", "", script).split()


@pytest.mark.parametrize(
    ("family", "more", "refused"),
    [
        slow("qwen3", "", ["--ref-load"]),
        ("qwen3_moe", EXPERTS, ["--ref-load", "--moe-grouped-gemm", "--moe-permute-fusion"]),
    ],
    ids=["dense", "experts"],
)
def test_slimes_script_runs_after_one_round_of_edits(script, tmp_path, family, more, refused):
    done = train(*edited_once(script(QWEN3 + SLIME + more, family), refused), ranks=2)
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [0, 1, 2]
    assert "--balance-data changes nothing" in done.output
    assert "add --loss-aggregation seq-mean-token-mean" in done.output


@pytest.mark.long
def test_megatron_lms_example_runs_after_one_round_of_edits(script, prompt_file, tmp_path):
    text = script((QWEN3 + MEGATRON_LM).replace("--hf-checkpoint {model}", ""), "qwen3")
    flags = edited_once(text, ["--langrl-env-config", "--transformer-impl"])
    flags += ["--prompt-data", prompt_file, "--rm-type=exact"]
    run = tmp_path / "run"
    flags += ["--eval-prompt-data", "a", prompt_file]
    train(*flags, "--save-debug-rollout-data", run / "{rollout_id}.pt", ranks=2)
    assert checkpoint_names(run) == [iteration(run, step).name for step in (2, 4, 5)]
    assert [sample.label for sample in load_rollouts(run / "eval_5.pt")[0]] == list("0123")
    samples = [sample for step in range(5) for sample in load_rollouts(run / f"{step}.pt")[0]]
    assert max(len(sample.prompt_tokens + sample.response_tokens) for sample in samples) == 24
