"""The two backends are the same trainer."""

import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoConfig, AutoModelForCausalLM

import megatron_rl
from megatron_rl import SamplingParams, load_rollouts
from tests.support import reference
from tests.support.backend import PP
from tests.support.checkpoints import checkpoint_names, differing_state, iteration, timeless_metrics
from tests.support.marks import slow
from tests.support.ranks import launch
from tests.support.runs import command, read_metrics, read_weights, refusal, train
from tests.support.tiny import EOS, build_tokenizer

HF = "--train-backend=hf"


def into(folder):
    record = ["--save-debug-rollout-data", folder / "{rollout_id}.pt"]
    return ["--save", folder, "--save-hf", folder / "hf", *record]


@pytest.fixture
def experts(tmp_path):
    (tmp_path / "experts.csv").write_text("prompt,response\n1+1,2\n2+2,it is 4\n3,three\n")
    return ["--expert-data", tmp_path / "experts.csv"]


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("family", "ranks", "extra"),
    [
        ("llama", 1, "--lr-decay-style=cosine --rollout-top-p=0.8 --rollout-temperature=0.7"),
        slow("qwen2", 2, "--lr-decay-style=linear --lr-warmup-iters=1 --micro-batch-size=3"),
        slow("qwen3", 1, "--lr-decay-style=inverse-square-root --optimizer=sgd --rollout-stop=a"),
    ],
)
def test_both_sample_the_same_tokens_and_end_alike(
    run_flags, tiny, experts, tmp_path, family, ranks, extra
):
    flags = [
        *run_flags,
        *experts,
        *extra.split(),
        "--hf-checkpoint",
        tiny(family),
        "--train-iters=3",
    ]
    flags += ["--grpo-kl-beta=0.1", "--global-batch-size=5", "--entropy-coef=0.01"]
    ours, theirs = tmp_path / "megatron", tmp_path / "hf"
    train(*flags, *into(ours))
    train(*flags, HF, *into(theirs), ranks=ranks)
    for a, b in zip(
        load_rollouts(ours / "2.pt")[0], load_rollouts(theirs / "2.pt")[0], strict=True
    ):
        assert (a.response_tokens, a.response, a.finish_reason) == (
            b.response_tokens,
            b.response,
            b.finish_reason,
        )
    weights = read_weights(theirs / "hf")
    assert reference.largest_difference(weights, read_weights(ours / "hf")) < 1e-5
    assert reference.largest_difference(weights, read_weights(tiny(family))) > 1e-4
    for a, b in zip(timeless_metrics(ours), timeless_metrics(theirs), strict=True):
        # Only our own engine shares a prompt.
        assert a.pop("rollout/prefill_tokens") < b.pop("rollout/prefill_tokens")
        assert a.pop("rollout/peak_running") == ranks * b.pop("rollout/peak_running")
        assert a == pytest.approx(b, abs=1e-4, rel=1e-4)
        assert a["actor/lr"] == pytest.approx(b["actor/lr"])

    gates = [
        "--ci-inject-rollout-data-min-match-ratio=1",
        "--ci-inject-rollout-data-max-logprob-diff=1e-4",
    ]
    for backend, other in (([HF], ours), ([], theirs)):
        train(*flags, *backend, *gates, "--ci-inject-rollout-data-path", other / "{rollout_id}.pt")


@pytest.fixture
def gpt2(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 64}
    config = AutoConfig.for_model(
        "gpt2", **sizes, bos_token_id=0, eos_token_id=EOS, initializer_range=0.2
    )
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.repetition_penalty = 5.0  # It must not reach the sampling.
    model.save_pretrained(tmp_path / "gpt2")
    build_tokenizer().save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


@pytest.mark.parametrize(
    ("ranks", "precision"), [(1, ["--fp32"]), slow(2, ["--bf16", "--async-save"])]
)
def test_gpt2_trains_resumes_to_the_bit_and_exports(
    run_flags, gpt2, experts, tmp_path, ranks, precision
):
    flags = [*run_flags[:-1], *precision, *experts, "--hf-checkpoint", gpt2, "--train-iters=4", HF]
    flags += ["--grpo-kl-beta=0.1", "--lr-decay-style=cosine", "--save-interval=2"]
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    train(*flags, *into(unbroken), ranks=ranks)
    for _ in range(2):
        train(*flags, *into(resumed), "--exit-interval=2", ranks=ranks)
    assert differing_state(iteration(unbroken, 4), iteration(resumed, 4)) == []
    assert timeless_metrics(unbroken) == timeless_metrics(resumed)
    limit = 1e-4 if ranks == 1 else 0.03
    assert all(row["actor/rollout_logprob_diff"] < limit for row in read_metrics(resumed))
    assert (
        read_metrics(resumed)[-1]["actor/expert/nll"] < read_metrics(resumed)[0]["actor/expert/nll"]
    )

    assert launch(1, command, ["export", resumed, tmp_path / "out"]).statuses == [0]
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and model.generation_config.repetition_penalty == 5
    assert (
        reference.largest_difference(read_weights(tmp_path / "out"), read_weights(unbroken / "hf"))
        == 0
    )


@pytest.mark.slow
def test_the_real_gpt2_trains(tmp_path):
    flags = ["--hf-checkpoint=openai-community/gpt2", HF, "--no-apply-chat-template", "--fp32"]
    flags += ["--prompt-data=builtin:arithmetic", "--grpo-prompts-per-step=2", "--train-iters=2"]
    train(*flags, "--rollout-max-response-len=8", "--entropy-coef=0.1", "--save", tmp_path)
    for row in read_metrics(tmp_path):
        assert row["actor/rollout_logprob_diff"] < 1e-3 and row["actor/grad_norm"] > 0
    shutil.rmtree(iteration(tmp_path, 2))


def save_other_family(folder, model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, vocab_size=64, eos_token_id=EOS, pad_token_id=0, **settings
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_()
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return folder


SIZES = {
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def test_an_export_keeps_buffers_and_the_checkpoints_own_names(run_flags, tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    folder = save_other_family(
        tmp_path / "model", "glm4_moe", **SIZES, **experts, num_key_value_heads=2
    )
    train(*run_flags, HF, "--hf-checkpoint", folder, "--lr=0", "--save", tmp_path / "run")
    assert launch(1, command, ["export", tmp_path / "run", tmp_path / "out"]).statuses == [0]
    assert reference.largest_difference(read_weights(tmp_path / "out"), read_weights(folder)) == 0


def test_a_model_without_positions_is_not_padded_and_an_encoder_is_refused(run_flags, tmp_path):
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3}
    bart = save_other_family(
        tmp_path / "bart", "bart", **sizes, decoder_ffn_dim=8, encoder_layers=1
    )
    train(
        *run_flags,
        HF,
        "--hf-checkpoint",
        bart,
        "--grpo-prompts-per-step=6",
        "--save",
        tmp_path / "run",
    )
    (first, _) = read_metrics(tmp_path / "run")
    assert first["actor/rollout_logprob_diff"] < 1e-4 and first["actor/entropy"] > 0
    bert = save_other_family(tmp_path / "bert", "bert", **SIZES, initializer_range=0.3)
    assert "not a causal LM" in refusal(*run_flags, HF, "--hf-checkpoint", bert)


def test_refusals(run_flags, gpt2, tmp_path):
    assert "--train-backend hf" in refusal(*run_flags, "--hf-checkpoint", gpt2)
    for flag in (f"{PP}=2", "--use-distributed-optimizer", "--overlap-grad-reduce", "--swiglu"):
        assert f"{flag.partition('=')[0]} is for Megatron" in refusal(*run_flags, HF, flag)
    train(*run_flags, "--save", tmp_path / "run")
    assert "--train-backend (megatron then, hf now)" in refusal(
        *run_flags, HF, "--save", tmp_path / "run"
    )


def test_the_mixin_in_a_host_of_ones_own(tiny):
    class Host(megatron_rl.HFRolloutMixin):
        model = reference.load(tiny("qwen3")).train()
        generator = megatron_rl.HFGenerator(tiny("qwen3"), max_requests=2)

    host = Host()
    host.sync_weights(3)
    samples = host.generate(
        [{"prompt": "1" * n} for n in (1, 9, 4)], SamplingParams(max_new_tokens=6)
    )
    assert host.model.training and {sample.policy_version for sample in samples} == {3}
    for sample in samples:
        expected = reference.log_probs(host.model, sample).tolist()
        assert sample.rollout_log_probs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("backend", [pytest.param("megatron", marks=pytest.mark.megatron), "hf"])
def test_a_colocated_run_and_its_evaluation_alone(run_flags, prompt_file, tmp_path, backend):
    flags = [*run_flags, f"--train-backend={backend}", "--grpo-prompts-per-step=8", "--colocate"]
    flags += ["--update-weights-interval=1", "--eval-interval=2", "--n-samples-per-eval-prompt=4"]
    flags += ["--eval-prompt-data", "a", prompt_file, "--eval-prompt-data", "b", prompt_file]
    train(*flags, "--save", tmp_path, "--save-interval=2", ranks=2)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for prefix in ("rollout/", "experience_pipeline/", "actor/", "time/", "eval/"):
        tags = [tag for tag in board.Tags()["scalars"] if tag.startswith(prefix)]
        assert tags and all(board.Scalars(tag)[-1].step == 2 for tag in tags)
    assert checkpoint_names(tmp_path) == ["iter_0000002"]

    first, *_, last = rows = read_metrics(tmp_path)
    for words, row in ((["--config", tmp_path / "config.yaml"], last), (flags, first)):
        outcome = launch(1, command, ["eval", *words])
        assert outcome.statuses == [0], outcome.output
        assert all(
            f"{k}: {v:.4f}" in outcome.output for k, v in row.items() if k.startswith("eval/")
        )
    assert read_metrics(tmp_path) == rows
