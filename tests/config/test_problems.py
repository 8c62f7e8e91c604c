"""One refusal lists every problem of a launch, and nothing that only follows from another."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags, read_flags, to_yaml
from megatron_rl.config.peer_kinds import layers_with_experts
from megatron_rl.planning.launch import accept
from megatron_rl.planning.planner import make_plan
from megatron_rl.util.problems import Problems
from tests.support.runs import refusal

NEEDED = ["--hf-checkpoint=m", "--prompt-data=builtin:arithmetic", "--train-iters=3"]
# Faults that each stage of checking finds, and that have no bearing on each other.
FAULTS = {
    "--frobnicate 1 2": "unknown flag --frobnicate",
    "--wieght-decay 0.1": "did you mean --weight-decay?",
    "--fp8-format hybrid": "--fp8-format is a Megatron-LM flag",
    "--use-fault-tolerance": "--use-fault-tolerance is a slime flag",
    "--sglang-kv-cache-dtype fp8": "is for SGLang",
    "--clip-grad high": "--clip-grad: expected a number",
    "--seed 1 2": "'2' belongs to no flag",
    "--kl-loss-type k1": "can only be low_var_kl or k3",
    "--recompute-num-layers 1": "needs --recompute-granularity full",
    "--num-layers 5": "--num-layers 5 disagrees with the model, which has 2",
    "--hidden-size 7": "--hidden-size 7 disagrees",
    "--tensor-model-parallel-size 3": "does not divide the model's 4 attention heads",
    "--pipeline-model-parallel-size 3": "is above the model's 2 layers",
    "--rollout-max-response-len 256": "leaves a prompt no room",
    "--eval-prompt-data test absent.jsonl": "no file matches absent.jsonl",
    "--custom-rm-path absent.py:reward": "there is no such file",
    "--pretrained-checkpoint absent": "holds no torch_dist checkpoint",
    "--lora-rank 2 --target-modules absent": "absent",
    "--save run/in --save-hf run": "give the export its own folder",
}


def problems_of(words):
    problems = Problems()
    with pytest.raises(InputError) as refused:
        config = read_flags(["--rollout-max-response-len=8", *words], problems)
        config, _ = accept(config, problems)
        make_plan(config, 1)
    return refused.value.args


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(FAULTS)), min_size=1, unique=True))
def test_any_faults_come_in_one_list_with_a_line_each(tiny, faults):
    words = [*NEEDED, f"--hf-checkpoint={tiny('llama')}", "--rm-type=gsm8k"]
    found = problems_of([*words, *" ".join(faults).split()])
    assert len(found) == len(faults)
    assert all(any(FAULTS[fault] in problem for problem in found) for fault in faults)


def test_the_list_is_printed_with_a_files_problems_and_the_spelling_that_was_typed(
    run_flags, tmp_path
):
    (tmp_path / "run.yaml").write_text("clip-grad: high\nswiglu: 3\nhiden-size: 7\n")
    flags = ["--config", tmp_path / "run.yaml", "--rollout-num-gpus-per-engine=3"]
    head, *lines = refusal(*run_flags, *flags, ranks=2).splitlines()
    assert head == "error: the settings have 5 problems:"
    assert sum("run.yaml: " in line for line in lines) == 3
    assert "--hidden-size 7 disagrees" in lines[3]
    assert "(--rollout-num-gpus-per-engine sets --rl-inference-tensor-model" in lines[4]


def test_an_adapter_adds_no_problem_to_a_pipeline_with_an_empty_stage(tiny):
    words = [*NEEDED, f"--hf-checkpoint={tiny('llama')}", "--lora-rank=2"]
    (problem,) = problems_of([*words, "--pipeline-model-parallel-size=3"])
    assert "is above the model's 2 layers" in problem


def test_a_value_that_cannot_be_read_is_not_also_missing(tiny):
    words = [f"--hf-checkpoint={tiny('llama')}", NEEDED[1], "--num-rollout=many"]
    (problem,) = problems_of(words)
    assert "expected a whole number" in problem


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--sede", "--seed"),
        ("-lr", "--lr"),
        ("--LR", "--lr"),
        ("--hf_checkpoint", "--hf-checkpoint"),
        ("--pipeline-parallel-size", "--pipeline-model-parallel-size"),
        ("--max-token-per-gpu", "--max-tokens-per-gpu"),
        *((name, None) for name in ("--ref-model", "--use-ppo", "--beta", "--epochs", "--tp")),
        *((name, None) for name in ("--value-lr", "--value-model", "--teacher-load", "--steps")),
    ],
)
def test_only_a_likely_typo_gets_a_suggestion(typed, meant):
    with pytest.raises(InputError) as refused:
        parse_flags([typed, "1"])
    suggestion = f"; did you mean {meant}?" if meant else ""
    assert refused.value.args == (f"unknown flag {typed}{suggestion}",)


def test_the_value_of_a_refused_flag_is_not_printed():
    with pytest.raises(InputError, match="set WANDB_API_KEY") as refused:
        parse_flags(["--wandb-key", "secret", "--wandb-key=secret"])
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--rollout-num-gpus-per-engine 4 --pipeline-model-parallel-size 2",
            "--rl-inference-tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 "
            "--rl-inference-pipeline-model-parallel-size 1",
        ),
        (
            "--rollout-num-gpus-per-engine 4 --sglang-pp-size 2",
            "--rl-inference-tensor-model-parallel-size 2 "
            "--rl-inference-pipeline-model-parallel-size 2",
        ),
        ("--num-steps-per-rollout 4", "--global-batch-size 64"),
        ("--use-tis", "--rl-importance-sampling-truncation-coef 2"),
        ("--use-tis --tis-clip 3", "--rl-importance-sampling-truncation-coef 3"),
        ("--train-samples 1025 --grpo-iterations 2", "--train-iters 3 --grpo-iterations 2"),
        ("--cuda-graph-impl none", "--no-decode-graphs"),
        ("--update-weight-buffer-size 1048576", "--weight-sync-bucket-mb 1"),
        ("--inference-max-seq-length 99", "--seq-length 99 --rollout-max-response-len 99"),
    ],
)
def test_a_peers_flag_is_mapped_with_a_note(tmp_path, theirs, ours):
    config = parse_flags(["--hf-checkpoint=m", *theirs.split()])
    assert config == parse_flags(["--hf-checkpoint=m", *ours.split()])
    assert theirs.split()[0] in config.origin.notes[0]
    (tmp_path / "run.yaml").write_text(to_yaml(config))
    assert parse_flags([f"--config={tmp_path}/run.yaml"]) == config


def test_a_mapped_flag_wins_over_the_file_and_may_not_contradict_its_counterpart(tmp_path):
    (tmp_path / "run.yaml").write_text("train-iters: 9")
    assert (
        parse_flags([f"--config={tmp_path}/run.yaml", "--train-samples=1"]).batch.train_iters == 1
    )
    with pytest.raises(InputError, match="means --train-iters 1, but that is set to 9"):
        parse_flags(["--train-iters=9", "--train-samples=1"])


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [
        (
            "--rollout-batch-size 4",
            "--loss-aggregation seq-mean-token-mean (here token",
            "Megatron",
        ),
        ("--balance-data --calculate-per-token-loss", "--no-rollout-shuffle", "seq-mean"),
        ("--perform-rl-step --grpo-group-size 4", "--grpo-iterations 2 (here 1)", "group-size"),
        ("--use-kl-loss --kl-loss-coef 0.1", "slime's default is k1", "Megatron"),
        ("--kl-loss-coef 0.1", "slime has none without --use-kl-loss", "k1"),
        ("--balance-data --optimizer-cpu-offload", "as slime would", "distributed-optimizer"),
        ("--grpo-prompts-per-step 4", "", "our defaults hold"),
    ],
)
def test_a_run_in_a_peers_spellings_hears_of_the_defaults_that_differ(flags, said, unsaid):
    notes = "\n".join(checked(parse_flags([*NEEDED, *flags.split()]))[1])
    assert said in notes and unsaid not in notes


@pytest.mark.parametrize("pattern", ["[0]*3+[1]*2", "[0, 1, 1]", "([0,1]*2+[1])"])
def test_a_pattern_of_layers_reads_as_python_would(pattern):
    assert layers_with_experts(pattern, 5) == eval(pattern)


def test_a_pattern_of_layers_is_checked_and_never_run(tiny):
    words = [*NEEDED, f"--hf-checkpoint={tiny('glm4_moe')}"]
    assert "experts in 2 of 3 layers" in problems_of([*words, "--moe-layer-freq=1"])[0]
    assert "expected a period" in problems_of([*words, "--moe-layer-freq=exit(3)"])[0]
    make_plan(
        checked(parse_flags([*words, "--moe-layer-freq=[0]+[1]*2", "--seq-length=200"]))[0], 1
    )


def test_a_replay_refuses_to_guess_the_length_that_its_loss_divides_by():
    words = [*NEEDED, "--load-debug-rollout-data={rollout_id}.pt", "--seq-length=99"]
    checked(parse_flags(words))
    with pytest.raises(InputError, match="give that as --rollout-max-response-len"):
        checked(parse_flags([*words, "--loss-aggregation=seq-mean-token-sum-norm"]))
