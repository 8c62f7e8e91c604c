"""Whole PPO runs keep the old guarantees: any layout, resume, replay and the audit."""

import os
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from megatron_rl import load_rollouts
from megatron_rl.run import loop
from megatron_rl.run.critic import Critic
from megatron_rl.run.saver import CriticState, Saver
from tests.support import reference
from tests.support.audits import audit, forge, set_element
from tests.support.backend import CP, LAYOUTS, PP, TP
from tests.support.checkpoints import (
    assert_same_run,
    differing_state,
    into,
    iteration,
    manifest,
    read_tensors,
)
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.pools import trained
from tests.support.rows import write_rows
from tests.support.runs import (
    export,
    read_lines,
    read_metrics,
    read_weights,
    refusal,
    save_at_once,
    train,
    try_train,
)
from tests.support.tiny import save_reward_model

pytestmark = pytest.mark.megatron
long = pytest.mark.long

PPO = ["--advantage-estimator=ppo", "--grpo-group-size=1"]
WARM_UP = ["--num-critic-only-steps=2", "--critic-lr=3e-3", "--critic-lr-warmup-iters=2"]
HF, LORA, OFFLOAD = "--train-backend=hf", "--lora-rank=2", "--offload-critic"
DISTRIBUTED = ["--use-distributed-optimizer", "--overlap-grad-reduce", "--overlap-param-gather"]


@pytest.fixture
def grpo(tiny, prompt_file):
    return [
        *("--hf-checkpoint", tiny("qwen2"), "--prompt-data", prompt_file, "--rm-type=exact"),
        *("--train-iters=4", "--grpo-prompts-per-step=6", "--lr=1e-3", "--adam-eps=1e-4"),
        "--rollout-max-response-len=6",
    ]


@pytest.fixture
def flags(grpo):
    return [*grpo, *PPO, *WARM_UP, "--lr-warmup-init=1e-4", "--lr-warmup-iters=1", "--lambd=0.9"]


def of_critic(folder, step):
    return read_tensors(iteration(folder, step) / "critic")


def kill_in_step_2_and_4():
    """Once the critic has changed, and only in a process that has finished a step."""
    own, save, done = Critic.train, Saver.save, []

    def save_whole(self, *args, **kwargs):
        """Or else the kill would race --async-save."""
        save(self, *args, **kwargs)
        self.wait()

    def train(self, step, steps_done):
        metrics = own(self, step, steps_done)
        if done and steps_done in (1, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        done.append(steps_done)
        return metrics

    Critic.train, Saver.save = train, save_whole


@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        ("one", ["--bf16", "--kl-coef=0.1", "--global-batch-size=3", "--rollout-top-p=0.8"]),
        pytest.param("dp2", [*DISTRIBUTED, OFFLOAD, "--bf16", "--async-save"], marks=long),
        pytest.param("one", [HF, LORA, "--normalize-advantages"], marks=long),
        slow("one", [HF, OFFLOAD, "--bf16"]),
        slow("tp2", [LORA, OFFLOAD, "--kl-coef=0.1"]),
        slow("pp2", ["--lr-decay-style=cosine", "--rl-offload-optimizer-during-inference"]),
        slow("one", ["--partial-rollout", "--partial-rollout-slice-len=2", "--rollout-top-k=9"]),
        slow("dp2", ["--rollout-num-gpus=1", "--rl-generation-lag=1"]),
        slow("one", ["--optimizer-cpu-offload", OFFLOAD, "--bf16"]),
    ],
)
def test_a_killed_run_resumes_to_the_bit_in_the_warm_up_and_after(flags, tmp_path, layout, extra):
    ranks, layout_flags = LAYOUTS[layout]
    flags += [*layout_flags, *extra, "--save-interval=1"]
    train(*flags, *into(tmp_path / "unbroken"), ranks=ranks)
    for _ in range(2):
        killed = try_train(
            *flags, *into(tmp_path / "run"), prepare=kill_in_step_2_and_4, ranks=ranks
        )
        assert -signal.SIGKILL in killed.statuses, killed.output
    assert "resume:" in train(*flags, *into(tmp_path / "run"), ranks=ranks).output
    assert differing_state(*(iteration(tmp_path / name, 4) for name in ("unbroken", "run"))) == []
    assert trained(tmp_path / "unbroken", 4) == trained(tmp_path / "run", 4)

    in_warm_up, after = (
        differing_state(*(iteration(tmp_path / "run", n) for n in pair))
        for pair in ((1, 2), (2, 4))
    )
    assert "critic/value_head.weight" in in_warm_up
    assert not any("layers" in key and "critic/" not in key for key in in_warm_up)
    assert all(
        any(key.startswith(own) and "layers" in key for key in after)
        for own in ("critic/", "optimizer")
    )
    assert manifest(iteration(tmp_path / "run", 4))["format_version"] == 4


def critic_is_not_loaded():
    CriticState.load = lambda *_: None


def its_optimizer_is_not_loaded():
    def load(self, checkpoint, note):
        given = checkpoint.folder / "critic", checkpoint.manifest.critic
        self.trainer.load(*given, with_optimizer=False)

    CriticState.load = load


@long
def test_a_resume_that_loses_the_critic_or_its_optimizer_is_caught(flags, tmp_path):
    flags += ["--fp32"]  # In bf16, two steps do not move a norm's weight.
    train(*flags, "--save", tmp_path / "run", "--save-interval=2")
    for fault in (critic_is_not_loaded, its_optimizer_is_not_loaded):
        folder = tmp_path / fault.__name__
        train(*flags, "--load", tmp_path / "run", "--ckpt-step=2", "--save", folder, prepare=fault)
        changed = differing_state(iteration(tmp_path / "run", 4), iteration(folder, 4))
        assert {"critic/value_head.weight", "decoder.final_layernorm.weight"} <= set(changed)


@pytest.mark.parametrize(
    ("ranks", "layout", "both"),
    [
        pytest.param(2, [PP, 2, OFFLOAD], [], marks=long),
        slow(2, [TP, 2, "--sequence-parallel"], [LORA]),
        slow(2, [CP, 2, *DISTRIBUTED], ["--rollout-top-p=0.9", "--global-batch-size=3"]),
        slow(2, [PP, 2], [LORA, "--target-modules=all-linear,lm_head,embed_tokens"]),
    ],
)
def test_a_run_goes_on_alike_in_another_layout(flags, tmp_path, ranks, layout, both):
    first, moved, both = tmp_path / "first", tmp_path / "moved", [*both, "--fp32"]
    train(*flags, *both, "--save", first, "--save-interval=3")
    start = [*flags, *both, *layout, "--load", first, "--ckpt-step=3"]
    train(*start, "--save", tmp_path / "same", prepare=save_at_once, ranks=ranks)
    assert audit("compare", iteration(first, 3), iteration(tmp_path / "same", 3))[0] == 0
    train(*start, "--save", moved, ranks=ranks)
    assert audit("compare", iteration(first, 4), iteration(moved, 4), "--atol=2e-5")[0] == 0


@pytest.mark.parametrize("extra", [pytest.param([], marks=long), slow([LORA])])
def test_both_backends_and_a_replay_train_alike(flags, tmp_path, extra):
    flags += [*extra, "--fp32", "--kl-coef=0.1", "--normalize-advantages", "--rollout-top-p=0.9"]
    train(*flags, *into(tmp_path / "a"))
    train(*flags, *into(tmp_path / "b"), HF)
    recordings = tmp_path / "a" / "{rollout_id}.pt"
    train(*flags, "--save", tmp_path / "c", "--load-debug-rollout-data", recordings)
    assert not any(
        "layers" in key for key in differing_state(*(iteration(tmp_path / n, 4) for n in "ac"))
    )
    for ours, theirs in zip(*(read_metrics(tmp_path / name) for name in "ab"), strict=True):
        keys = [key for key in ours if key.startswith(("critic/", "actor/grad_norm"))]
        assert [theirs[k] for k in keys] == pytest.approx(
            [ours[k] for k in keys], rel=2e-3, abs=1e-5
        )
    assert ours["critic/kl/mean"] != 0 and ours["critic/value/mean"] != 0


@long
def test_a_critic_can_join_a_run_and_leave_it(grpo, tmp_path):
    train(*grpo, "--save", tmp_path, "--exit-interval=1", "--audit-trail")
    assert manifest(iteration(tmp_path, 1))["format_version"] == 1
    output = train(*grpo, *PPO, *WARM_UP, "--save", tmp_path, "--audit-trail").output
    assert "has no critic, so a new one starts here" in output
    status, report = audit("updates", tmp_path)
    verdicts = [step["verdict"] for step in report["steps"]]
    assert (status, verdicts) == (0, ["useful", "critic only", "critic only", "useful"])
    assert [row.get("critic/lr") for row in read_metrics(tmp_path)] == [None, 0, 1.5e-3, 3e-3]

    output = train(*grpo, "--save", tmp_path, "--train-iters=5").output
    assert "will leave that one's out" in output and "critic" not in manifest(
        iteration(tmp_path, 5)
    )


@pytest.mark.parametrize("extra", [pytest.param([], marks=long), slow([HF])])
def test_the_rate_of_one_that_joins_decays_over_the_rest_of_the_run(grpo, tmp_path, extra):
    grpo += [*extra, "--lr-decay-style=linear", "--save", tmp_path]
    train(*grpo, "--exit-interval=1")
    train(*grpo, *PPO, "--critic-lr=3e-3", "--exit-interval=2")
    train(*grpo, *PPO, "--critic-lr=3e-3")
    rates = [row["critic/lr"] for row in read_metrics(tmp_path)[1:]]
    assert rates == pytest.approx([3e-3, 2e-3, 1e-3])


def head_misses_the_schedule():
    own = loop.Loop.run

    def run(self):
        trainer = self.parts.critic.trainer
        (optimizer,) = (part.optimizer for part in trainer.optimizer.chained_optimizers)
        head = trainer.model.value_head.weight
        (group,) = (g for g in optimizer.param_groups if any(p is head for p in g["params"]))
        group["params"] = [p for p in group["params"] if p is not head]
        optimizer.param_groups.append(group | {"params": [head]})
        optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[-1].update(lr=3e-3))
        own(self)

    loop.Loop.run = run


def rewards_miss_the_critic():
    own = Critic._episodes
    Critic._episodes = lambda self, batch, rewards: own(self, batch, dict.fromkeys(rewards, 0.123))


def policy_trains_in_the_warm_up():
    loop.Loop._trains_policy = True


@long
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (
            head_misses_the_schedule,
            "in the critic, 48 weights did not move as the new moments imply",
        ),
        (rewards_miss_the_critic, "which the critic did not get"),
        (policy_trains_in_the_warm_up, "a step that is the critic's alone"),
    ],
)
def test_the_audit_catches_a_critics_faults(flags, tmp_path, fault, problem):
    train(*flags, "--save", tmp_path, "--audit-trail", "--train-iters=1", prepare=fault)
    status, report = audit("updates", tmp_path)
    assert status == 1 and any(problem in text for text in report["steps"][0]["problems"])


@pytest.mark.parametrize("extra", [["--bf16"], slow([HF]), slow([LORA, OFFLOAD])])
def test_the_audit_covers_the_critics_updates(flags, tmp_path, extra):
    train(*flags, *extra, "--save", tmp_path, "--audit-trail")
    status, report = audit("updates", tmp_path)
    verdicts = [step["verdict"] for step in report["steps"]]
    assert (status, verdicts) == (0, ["critic only"] * 2 + ["useful"] * 2)
    recovered = [step["evidence"]["critic_recovered_grad_norm"] for step in report["steps"]]
    logged = [min(row["critic/grad_norm"], 1) for row in read_metrics(tmp_path)]
    assert recovered == pytest.approx(logged, rel=1e-3)

    set_element(iteration(tmp_path, 4) / "critic", "value_head.weight", lambda old: old + 0.1)
    forge(iteration(tmp_path, 4))
    status, report = audit("updates", tmp_path)
    assert status == 1 and report["steps"][3]["problems"][0].startswith("in the critic, 1 weights")


@pytest.mark.parametrize(
    "extra", [[], pytest.param([HF], marks=long), slow([LORA]), slow([HF, LORA])]
)
def test_a_reward_models_scores_are_the_first_values(grpo, tiny, tmp_path, extra):
    model = save_reward_model(tiny("qwen3", hidden_size=32), tmp_path / "model")
    start = ["--critic-load", model, "--train-iters=1", "--log-samples=6", "--fp32"]
    output = train(*grpo, *PPO, *extra, *start, *into(tmp_path / "run")).output
    assert "with its trained head" in output
    classifier = AutoModelForSequenceClassification.from_pretrained(model)
    samples, logged = (
        load_rollouts(tmp_path / "run/0.pt")[0],
        read_lines(tmp_path / "run/samples.jsonl"),
    )
    for sample, row in zip(samples, logged, strict=True):
        tokens = torch.tensor([sample.prompt_tokens + sample.response_tokens])
        ends = range(len(sample.prompt_tokens), tokens.shape[1])
        scores = [classifier(tokens[:, :end]).logits.item() for end in ends]
        assert row["values"] == pytest.approx(scores, rel=1e-3, abs=1e-5)
        assert row["advantage"] == pytest.approx(
            sample.reward - sum(scores) / len(scores), abs=1e-5
        )
        assert len(row["tokens"]) == len(scores)


@pytest.mark.parametrize("extra", [pytest.param([], marks=long), slow([HF])])
def test_a_checkpoint_gives_its_critic_or_else_its_policy(grpo, tiny, tmp_path, extra):
    grpo += [*extra, "--fp32", "--train-iters=1", "--hf-checkpoint", tiny("qwen3")]
    train(*grpo, "--save", tmp_path / "grpo")
    train(*grpo, *PPO, "--save", tmp_path / "ppo", "--save-hf", tmp_path / "model")
    for name, has_head in (("grpo", False), ("ppo", True)):
        start = [
            "--critic-load",
            tmp_path / name,
            "--critic-lr=0",
            "--save",
            tmp_path / f"from_{name}",
        ]
        assert ("its trained head" in train(*grpo, *PPO, *start).output) == has_head
        found = of_critic(tmp_path / f"from_{name}", 1)
        given = (
            of_critic(tmp_path / name, 1)
            if has_head
            else read_tensors(iteration(tmp_path / name, 1))
        )
        weights = [key for key in found if key in given and not key.startswith("optimizer")]
        assert len(weights) > 5 and all(torch.equal(found[key], given[key]) for key in weights)
        assert bool(found["value_head.weight"].any()) == has_head
    assert export(tmp_path / "ppo", tmp_path / "again")[0] == 0
    exports = [read_weights(tmp_path / name) for name in ("model", "again")]
    assert reference.largest_difference(*exports) == 0


def check_shared_base():
    own = loop.Loop.run

    def run(self):
        policy, critic = (t.model for t in (self.parts.trainer, self.parts.critic.trainer))
        held = {parameter.data_ptr() for parameter in policy.parameters()}
        for name, parameter in critic.named_parameters():
            assert (parameter.data_ptr() in held) != ("lora" in name or "value_head" in name), name
        own(self)

    loop.Loop.run = run


@pytest.mark.parametrize("extra", [pytest.param([], marks=long), slow([HF])])
def test_under_lora_it_is_a_second_adapter_on_the_same_base(flags, tmp_path, extra):
    train(*flags, *extra, LORA, "--save", tmp_path, "--save-interval=1", prepare=check_shared_base)
    first, last = of_critic(tmp_path, 1), of_critic(tmp_path, 4)
    assert all("lora" in key or "value_head" in key for key in last)
    assert all(not torch.equal(first[key], last[key]) for key in last)


def check_freed():
    own = loop.train_step

    def run(self, run=loop.Loop.run):
        def train_step(*arguments):
            model = self.parts.critic.trainer.model
            assert not any(p.untyped_storage().nbytes() for p in model.parameters())
            return own(*arguments)

        loop.train_step = train_step
        run(self)

    loop.Loop.run = run


@pytest.mark.parametrize("extra", [pytest.param([], marks=long), slow(DISTRIBUTED)])
def test_an_offloaded_critic_holds_no_memory_and_changes_no_bit(flags, tmp_path, extra):
    flags += [*extra, "--bf16", "--global-batch-size=3"]
    train(*flags, *into(tmp_path / "a"))
    train(*flags, *into(tmp_path / "b"), OFFLOAD, prepare=check_freed)
    assert_same_run(tmp_path / "a", tmp_path / "b", last=4)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.pretend(kernels=False)
@pytest.mark.parametrize(
    "extra", [[], [OFFLOAD], [OFFLOAD, HF], ["--rl-offload-optimizer-during-inference"]]
)
def test_it_resumes_on_a_gpu(flags, tmp_path, extra):
    flags += [
        *extra,
        "--bf16",
        "--train-iters=3",
        "--rollout-max-response-len=2",
        "--rollout-top-p=0.9",
    ]
    flags += ["--transformer-impl=local"] * (HF not in extra)
    train(*flags, *into(tmp_path / "a"), device="cuda")
    for _ in range(2):
        train(*flags, *into(tmp_path / "b"), "--exit-interval=2", device="cuda")
    assert_same_run(tmp_path / "a", tmp_path / "b", last=3)


def test_a_model_that_cannot_be_the_critic_is_refused(grpo, tiny, tmp_path):
    two = AutoModelForSequenceClassification.from_pretrained(tiny("qwen3"), num_labels=2)
    two.save_pretrained(tmp_path / "two")
    assert "it has 2 labels" in refusal(*grpo, *PPO, "--critic-load", tmp_path / "two")
    short = tiny("qwen3", max_position_embeddings=8)
    assert f"--critic-load {short} has a max_position" in refusal(
        *grpo, *PPO, "--critic-load", short
    )


@long
def test_a_stored_critic_that_cannot_be_taken_is_refused(grpo, tmp_path):
    for name, extra, cause in (("lora", LORA, "is an adapter"), ("hf", HF, "loads only with")):
        train(*grpo, *PPO, extra, "--train-iters=1", "--save", tmp_path / name)
        assert f"its critic {cause}" in refusal(*grpo, *PPO, "--critic-load", tmp_path / name)
    inner = iteration(tmp_path / "hf", 1) / "critic"
    assert "is a critic" in refusal(*grpo, HF, "--pretrained-checkpoint", inner)


@long
def test_the_demonstrations_weight_waits_for_the_policy(flags, tmp_path):
    rows = write_rows(tmp_path / "shown.jsonl", [{"prompt": "1+1?", "response": "2"}] * 4)
    mix = ["--expert-data", rows, "--expert-loss-weight=0.9", "--expert-loss-decay-iters=2"]
    train(*flags, *mix, "--save", tmp_path / "run")
    weights = [row.get("actor/expert/weight") for row in read_metrics(tmp_path / "run")]
    assert weights == [None, None, 0.9, pytest.approx(0.45)]


@long
def test_a_stored_critic_resumes_whole(tmp_path, monkeypatch):
    for name in ("checkpoint_v3", "checkpoint_v4"):  # One has the other's model and data.
        stored = shutil.copytree(FIXTURES / name, tmp_path / name)
    monkeypatch.chdir(stored)
    train("--config=config.yaml", "--load=.", "--save=../again", prepare=save_at_once)
    assert differing_state(iteration(stored, 2), iteration(tmp_path / "again", 2)) == []
    train("--config=config.yaml", "--load=.", "--save=../on", "--train-iters=3")
    assert read_metrics(tmp_path / "on")[0]["critic/value/mean"] != 0

    recordings = ("--load-debug-rollout-data=", "--save-debug-rollout-data=../replay/")
    replay = [flag + "{rollout_id}.parquet" for flag in recordings]
    train("--config=config.yaml", *replay, "--save=../replay")
    for key in ("actor/grad_norm", "actor/kept_mass", "critic/value_loss"):
        assert read_metrics(tmp_path / "replay")[1][key] == pytest.approx(
            read_metrics(stored)[1][key], rel=1e-4
        )
