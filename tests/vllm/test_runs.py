"""A run with vLLM samples what our own engine does, and keeps the other guarantees."""

import json
import shutil
import sys

import pytest

import megatron_rl
from tests.support import pools, tasks
from tests.support.audits import audit
from tests.support.checkpoints import assert_same_run, differing_state, iteration
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import read_metrics, train
from tests.vllm.runs import (
    FAST,
    OF_GPUS,
    RUN,
    STEPS,
    WIDE_EXPERTS,
    allow_ep,
    assert_same_samples,
    has_trained,
    native_runs,
    with_vllm,
)

pytestmark = pytest.mark.vllm
TP, EP = (
    "--rl-inference-tensor-model-parallel-size=2",
    "--rl-inference-expert-model-parallel-size=2",
)
HF, SPLIT = "--train-backend=hf", "--rollout-num-gpus=1"


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return native_runs(tmp_path_factory)


@pytest.fixture(scope="module")
def model(tiny):
    return lambda kind: tiny("qwen3_moe", **WIDE_EXPERTS) if kind == "moe" else tiny("llama")


@pytest.fixture
def flags(model, prompt_file):
    return lambda kind: ["--hf-checkpoint", model(kind), "--prompt-data", prompt_file, *RUN]


LAYOUTS = {
    "one": (1, []),
    "dp2": (2, []),
    "tp2": (2, ["--tensor-model-parallel-size=2", "--weight-sync-bucket-mb=0.02"]),
    "split": (2, [SPLIT]),
    "pp2": (2, ["--pipeline-model-parallel-size=2"]),
    "ep2": (2, ["--expert-model-parallel-size=2"]),
    "tp2-ep2": (2, [TP, EP]),
    "ep2-dp4": (4, [EP]),
    "split-tp2": (3, ["--rollout-num-gpus=2", TP]),
    "hf": (1, [HF]),
    "hf-tp2": (2, [HF, TP]),
    "hf-split": (2, [HF, SPLIT]),
}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, layout) for kind in ("dense", "moe") for layout in ("one", "dp2", "tp2", "split")),
        *(("moe", layout) for layout in ("ep2", "tp2-ep2", "hf")),
        ("dense", "hf-split"),
        *(slow("dense", layout) for layout in ("pp2", "split-tp2", "hf-tp2")),
        slow("moe", "ep2-dp4"),
    ],
)
def test_it_samples_our_engines_tokens(kind, layout, flags, model, native, tmp_path):
    ranks, own = LAYOUTS[layout]
    prepare = allow_ep if "ep2" in layout else None
    with_vllm(tmp_path, *flags(kind), *own, ranks=ranks, prepare=prepare)
    assert_same_samples(native(*flags(kind)), tmp_path)
    assert has_trained(tmp_path, model(kind))


CORRECTED = "--rl-importance-sampling-truncation-coef=2"


@pytest.mark.parametrize(
    ("way", "layout"),
    [
        *(("tools", layout) for layout in ("one", "tp2")),
        *(slow("tools", layout) for layout in ("dp2", "split")),
        slow("agent", "one"),
    ],
)
def test_episodes(way, layout, partial_run, native, tmp_path):
    (ranks, own), flags = LAYOUTS[layout], partial_run.synchronous(way)
    with_vllm(tmp_path, *flags, *own, ranks=ranks)
    assert_same_samples(native(*flags), tmp_path)
    assert any(0 in sample.loss_mask for sample in pools.trained(tmp_path)[0])


@pytest.mark.parametrize(
    ("way", "layout"),
    [
        ("single", "one"),
        ("single", "split"),
        ("tools", "dp2"),
        *(slow("single", layout) for layout in ("dp2", "tp2")),
        *(slow("tools", layout) for layout in ("one", "tp2", "split")),
    ],
)
def test_partial_rollouts(way, layout, partial_run, native, tmp_path):
    (ranks, own), flags = LAYOUTS[layout], partial_run(way)
    with_vllm(tmp_path, *flags, *own, ranks=ranks)
    assert_same_samples(native(*flags), tmp_path, pools.STEPS)
    pools.assert_spans_versions(pools.trained(tmp_path))


@pytest.mark.parametrize(("pool", "layout"), [(tasks.PARTIAL, "one"), slow([], "dp2")], ids=str)
def test_tasks(pool, layout, talker, native, tmp_path):
    (ranks, own), flags = LAYOUTS[layout], [*tasks.three_tasks(talker, tmp_path)(), *pool]
    with_vllm(tmp_path / "run", *flags, *own, ranks=ranks)
    assert_same_samples(native(*flags), tmp_path / "run", tasks.STEPS)
    steps = pools.trained(tmp_path / "run", tasks.STEPS)
    assert {sample.task for step in steps for sample in step} == tasks.WEIGHTS.keys()


@pytest.mark.parametrize("pool", [pools.PARTIAL, slow([])], ids=["partial", "synchronous"])
def test_episodes_on_replicas_that_share_experts(pool, talker, prompt_file, native, tmp_path):
    moe = talker("example", "qwen3_moe", tuple(WIDE_EXPERTS.items()))
    flags = ["--hf-checkpoint", moe, "--prompt-data", prompt_file, *pools.RUN, *pool]
    flags += [*pools.EPISODES["tools"], "--max-turns=8"]
    with_vllm(tmp_path, *flags, EP, ranks=2, env=pools.DELAYS, prepare=allow_ep)
    assert_same_samples(native(*flags), tmp_path, pools.STEPS)


@pytest.mark.parametrize(
    ("kind", "layout", "targets"),
    [
        ("moe", "split", ["all-linear"]),
        ("dense", "hf", ["q_proj", "lm_head"]),
        slow("dense", "tp2", ["all-linear", "embed_tokens", "lm_head"]),
        slow("moe", "hf-split", ["all-linear"]),
    ],
)
def test_adapters(kind, layout, targets, flags, native, tmp_path):
    ranks, own = LAYOUTS[layout]
    adapted = [*flags(kind), "--lora-rank=4", "--target-modules", *targets, "--lr=1e-2"]
    with_vllm(tmp_path, *adapted, *own, "--check-weight-update-equal", ranks=ranks)
    assert_same_samples(native(*adapted), tmp_path)


def test_ppo_with_score_centering_on_episodes(partial_run, native, tmp_path):
    flags = [*partial_run("tools"), "--advantage-estimator=ppo", "--use-score-centering"]
    flags += ["--score-centering-top-k=3", "--rollout-top-p=0.99"]
    with_vllm(tmp_path, *flags)
    assert_same_samples(native(*flags), tmp_path, pools.STEPS)
    assert read_metrics(tmp_path)[-1]["actor/listed_mass"] > 0


def test_routing_replay_in_the_runner_of_gpus(tiny, prompt_file, native, tmp_path):
    moe = tiny("qwen3_moe", **WIDE_EXPERTS, num_hidden_layers=3, mlp_only_layers=[1])
    flags = ["--hf-checkpoint", moe, "--prompt-data", prompt_file, *RUN, "--train-iters=2"]
    flags += ["--use-rollout-routing-replay", "--rollout-max-response-len=5", "--rollout-stop=a"]
    flags += ["--partial-rollout", "--partial-rollout-slice-len=2", "--grpo-group-size=2"]
    with_vllm(tmp_path, *flags, preload=OF_GPUS)
    assert_same_samples(native(*flags), tmp_path, 2)
    assert all(sample.routes for sample in pools.trained(tmp_path, 2)[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram_gpu", "draft_model"])
def test_speculative_decoding_changes_no_token(method, flags, model, native, tmp_path):
    own = [*flags("dense"), "--train-iters=1", "--grpo-group-size=2", "--rollout-stop=q"]
    own += ["--rl-default-top-k=2" if method == "ngram_gpu" else "--rl-default-top-p=0.01"]
    drafts = {"method": method, "num_speculative_tokens": 2}
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    drafts |= lookup if method == "ngram_gpu" else {"model": str(model("dense"))}
    kwargs = json.dumps({"speculative_config": drafts})
    with_vllm(tmp_path, *own, "--vllm-engine-kwargs", kwargs, preload=OF_GPUS)
    assert_same_samples(native(*own), tmp_path, 1)
    if method == "draft_model":  # It is the model itself, unless its weights were left random.
        assert passes(tmp_path) < 0.6 * passes(native(*own))


def passes(run):
    return sum(row["rollout/decode_steps"] for row in read_metrics(run))


def test_a_models_own_generation_config_changes_nothing(flags, model, native, tmp_path):
    folder = shutil.copytree(model("dense"), tmp_path / "model")
    settings = json.loads((path := folder / "generation_config.json").read_text())
    settings |= {"do_sample": True, "repetition_penalty": 3.0, "top_k": 2, "max_new_tokens": 3}
    path.write_text(json.dumps(settings))
    with_vllm(tmp_path / "run", *flags("dense"), "--hf-checkpoint", folder)
    assert_same_samples(native(*flags("dense")), tmp_path / "run")


@pytest.mark.parametrize(
    ("ranks", "own"),
    [
        (2, [SPLIT, "--rl-generation-lag=1", "--update-weights-interval=2"]),
        slow(1, []),
        slow(2, ["--update-weights-interval=3", "--partial-rollout", "--max-weight-staleness=6"]),
    ],
    ids=["lag", "synchronous", "interval"],
)
def test_it_resumes_to_the_bit(ranks, own, flags, prompt_file, native, tmp_path):
    """Each evaluation puts the generator's older weights aside."""
    own = [*flags("dense"), *own, "--eval-prompt-data", "held", prompt_file, "--eval-interval=1"]
    with_vllm(tmp_path / "whole", *own, ranks=ranks)
    assert_same_samples(native(*own, ranks=ranks), tmp_path / "whole")
    with_vllm(tmp_path / "parts", *own, "--train-iters=1", ranks=ranks)
    shutil.rmtree(tmp_path / "parts/hf")
    with_vllm(tmp_path / "parts", *own, ranks=ranks)
    assert_same_run(tmp_path / "whole", tmp_path / "parts", STEPS)


def test_its_recordings_replay_and_its_updates_are_audited(flags, tmp_path):
    """The replay does not name vLLM, and still weights the tokens as the run did."""
    run, replay = tmp_path / "run", tmp_path / "replay"
    said = with_vllm(run, *flags("dense"), "--audit-trail").output
    assert "importance weights correct" in said and "repeats to the bit only" in said
    assert all(0 < row["actor/fresh_logprob_diff"] < 1e-4 for row in read_metrics(run))
    assert audit("updates", run)[0] == 0
    recorded = ["--load-debug-rollout-data", run / "{rollout_id}.pt"]
    train(*flags("dense"), *recorded, "--save", replay)
    differing = differing_state(iteration(run, STEPS), iteration(replay, STEPS))
    assert differing == ["generator_version", "prompts_drawn"]  # A replay has neither.


def test_injections_gate_scores_with_it(flags, native, tmp_path):
    recorded = native(*flags("dense")) / "{rollout_id}.pt"
    gate = ["--ci-inject-rollout-data-path", recorded, "--ci-inject-rollout-data-max-logprob-diff"]
    with_vllm(tmp_path, *flags("dense"), *gate, 1e-4)
    diffs = [row["ci/logprob_diff"] for row in read_metrics(tmp_path)]
    assert len(diffs) == STEPS and 0 < max(diffs) < 1e-4


def _train_and_look(settings):
    megatron_rl.train(**settings)
    return "vllm" in sys.modules


def test_a_run_on_our_engine_does_not_import_it(model, prompt_file):
    settings = {"hf_checkpoint": model("dense"), "prompt_data": prompt_file, "rm_type": "exact"}
    settings |= {"train_iters": 1, "grpo_prompts_per_step": 2, "rollout_max_response_len": 4}
    assert on_ranks(1, _train_and_look, settings) is False


def _train_twice(settings):
    with pytest.raises(megatron_rl.InputError, match=r"vLLM cannot start with these.*nonsense"):
        megatron_rl.train(**settings, vllm_engine_kwargs={"nonsense": 1})
    return [megatron_rl.train(**settings).metrics[-1]["actor/entropy"] for _ in range(2)]


def test_a_process_can_start_it_again(model, prompt_file):
    settings = {"hf_checkpoint": model("dense"), "prompt_data": prompt_file, "rm_type": "exact"}
    settings |= {"rollout_backend": "vllm", "inference_dynamic_batching_buffer_size_gb": 0.01}
    settings |= {"train_iters": 1, "grpo_prompts_per_step": 2, "rollout_max_response_len": 4}
    first, second = on_ranks(
        1, _train_twice, settings | {"grpo_entropy_term_weight": 0.1}, preload=FAST
    )
    assert first == second
