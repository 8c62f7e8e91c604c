"""A run with images keeps every guarantee."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from peft import AutoPeftModel

from megatron_rl import load_rollouts, save_rollouts
from megatron_rl.config import DataConfig
from megatron_rl.data.demonstrations import read_demonstrations
from megatron_rl.errors import InputError
from megatron_rl.run.loop import Loop
from tests.support import reference, vision
from tests.support.audits import audit
from tests.support.backend import CP, PP, TP
from tests.support.checkpoints import differing_state, iteration
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.ranks import launch
from tests.support.rows import codec_for
from tests.support.runs import (
    command,
    export,
    read_lines,
    read_metrics,
    read_weights,
    refusal,
    train,
    try_train,
)

pytestmark = pytest.mark.megatron

CODE = FIXTURES / "seeing.py"
TRAINED, HF, LORA = "--train-vision-tower", "--train-backend=hf", "--lora-rank=2"
TOOLS = ["--tools", f"{CODE}:look", "--max-turns=3"]
AGENT = ["--custom-agent-function-path", f"{CODE}:forgetful_agent"]
PARTIAL = ["--partial-rollout", "--partial-rollout-slice-len=2"]


@pytest.fixture
def flags(seer, tmp_path):
    def of(family="qwen3_vl", *, calls=False, data=None, rewards=("coin",)):
        return [
            *("--hf-checkpoint", seer(family, calls=calls), "--prompt-data", data or rows),
            *("--custom-rm-path", *(f"{CODE}:{name}" for name in rewards)),
            *("--rollout-max-response-len=8", "--fp32"),
            *("--train-iters=2", "--grpo-prompts-per-step=3", "--grpo-group-size=4"),
            *("--lr=1e-3", "--adam-eps=1e-4"),
        ]

    rows = vision.write_rows(tmp_path)
    return of


def recording(folder, kind="parquet"):
    return folder / f"{{rollout_id}}.{kind}"


def recorded(folder, step, kind="parquet"):
    return load_rollouts(folder / f"{step}.{kind}")[0]


def die_in_step_2():
    run = Loop.run

    def until_then(loop):
        record = loop.parts.recorder.record_step

        def dying(step, *rest):
            record(step, *rest)
            if step == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        object.__setattr__(loop.parts.recorder, "record_step", dying)
        return run(loop)

    Loop.run = until_then


RUNS = {
    "frozen": ("smolvlm", 1, []),
    "trained": ("qwen3_vl", 2, [TRAINED, TP, 2, "--sequence-parallel", "--grpo-kl-beta=0.1"]),
    "partial tools": ("qwen3_vl", 2, [*TOOLS, *PARTIAL, PP, 2]),
    "agent": ("qwen3_5", 1, AGENT),
    "partial agent": ("qwen3_vl", 1, [*AGENT, *PARTIAL, TRAINED]),
    "partial": ("qwen3_5_moe", 2, [*PARTIAL, TP, 2, "--use-rollout-routing-replay"]),
    "hf": ("qwen3_5", 2, [HF, TRAINED, "--grpo-kl-beta=0.1", "--update-weights-interval=2"]),
    "hf tools": ("smolvlm", 1, [HF, *TOOLS]),
    "adapter": ("smolvlm", 2, [LORA, TRAINED, CP, 2, "--grpo-kl-beta=0.1"]),
    "hf adapter and critic": ("smolvlm", 1, [HF, LORA, TRAINED, "--advantage-estimator=ppo"]),
    "critic": ("qwen3_vl", 2, [TRAINED, PP, 2, "--advantage-estimator=ppo"]),
    "split": ("qwen3_vl", 2, [TRAINED, "--rollout-num-gpus=1", "--rl-generation-lag=1"]),
    "split and frozen": ("smolvlm", 2, ["--rollout-num-gpus=1", "--use-distributed-optimizer"]),
    "bf16": ("qwen3_5", 2, [TRAINED, "--use-distributed-optimizer", "--bf16"]),
}
LONG = ("trained", "partial tools")


@pytest.mark.parametrize(
    "name",
    ["frozen"]
    + [pytest.param(name, marks=pytest.mark.long) for name in LONG]
    + [slow(name) for name in RUNS if name not in ("frozen", *LONG)],
)
def test_a_killed_run_resumes_to_the_bit_and_its_recording_injects(flags, seer, tmp_path, name):
    (family, ranks, own), whole, killed = RUNS[name], tmp_path / "whole", tmp_path / "killed"
    calls = "tools" in name
    run = [flag for flag in flags(family, calls=calls) if (flag, name) != ("--fp32", "bf16")]
    run += [*own, "--save-interval=1", "--audit-trail", "--train-iters=3"]
    train(*run, "--save", whole, "--save-debug-rollout-data", recording(whole), ranks=ranks)
    dead = try_train(*run, "--save", killed, ranks=ranks, prepare=die_in_step_2)
    assert -signal.SIGKILL in dead.statuses
    train(*run, "--save", killed, ranks=ranks)
    assert differing_state(iteration(whole, 3), iteration(killed, 3)) == []
    status, report = audit("updates", whole, "--against", killed)
    assert status == 0 and report["useful_steps"]

    samples = recorded(whole, 0)
    assert any(len(sample.images) > (1 if calls or "agent" in name else 0) for sample in samples)
    if name != "bf16":
        assert vision.log_prob_error(samples, seer(family, calls=calls)) < 1e-4
    inject = ["--ci-inject-rollout-data-path", recording(whole), "--save", tmp_path / "injected"]
    train(*run, *inject, "--ci-inject-rollout-data-max-logprob-diff=0.02", ranks=ranks)
    assert [row["ci/token_match/min"] for row in read_metrics(tmp_path / "injected")] == [1.0] * 3


def test_a_replay_needs_no_files_and_a_changed_image_is_noticed(flags, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    run = [*flags(), "--grpo-prompts-per-step=6", "--train-iters=1"]
    train(*run, "--save", first, "--save-debug-rollout-data", recording(first))
    stored = pq.read_table(first / "0.parquet")["image_data"].to_pylist()
    assert sorted(data for row in stored for _, data in row) == sorted(
        (tmp_path / f"{n}.png").read_bytes() for n in (0, 1, 3, 4, 5)
    )

    vision.picture(8, 16, seed=9).save(tmp_path / "0.png")
    assert "or labels of --prompt-data" in refusal(*run, "--train-iters=2", "--save", first)
    injected = try_train(*run, "--ci-inject-rollout-data-path", recording(first))
    assert injected.statuses == [1] and "the prompt images differ in 4 of 24" in injected.output
    replay = [*run, "--load-debug-rollout-data", recording(first), "--save", again]
    assert "another model or --processor-kwargs" in refusal(
        *replay, "--processor-kwargs", '{"max_pixels": 64}'
    )
    train(*replay, ranks=2)
    norms = [read_metrics(folder)[0]["actor/grad_norm"] for folder in (first, again)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4) and norms[0] > 0


@pytest.mark.parametrize("kind", ["parquet", "pt"])
def test_a_stored_recording_with_images_opens_whole(kind, tmp_path):
    samples, _ = load_rollouts(FIXTURES / f"recording_v3_images.{kind}")
    assert [[image.pil().size for image in one.images] for one in samples] == [
        [(8, 4)],
        [(4, 4), (8, 4)],
        [],
    ]
    assert samples[1].images[1].layout == (9, 2, 2)
    wrong = replace(samples[0].images[0], data=b"other")
    save_rollouts(tmp_path / f"0.{kind}", [replace(samples[0], images=(wrong,))])
    with pytest.raises(InputError, match=r"sample 0: the bytes of its image .* missing or damaged"):
        load_rollouts(tmp_path / f"0.{kind}")


def changed(before, after):
    """Returns the shares of the tower's tensors, and of the others, that differ."""
    assert {n: t.shape for n, t in before.items()} == {n: t.shape for n, t in after.items()}
    differs = {name: not torch.equal(before[name], after[name]) for name in before}
    parts = (
        [v for n, v in differs.items() if n.startswith(vision.TOWERS) == own] for own in (1, 0)
    )
    return [sum(part) / len(part) for part in parts]


EXPORTS = [
    (family, backend, own)
    for family in ("smolvlm", "qwen3_vl", "qwen3_5")
    for backend in ("megatron", "hf")
    for own in ((), (TRAINED,), (LORA,), (LORA, TRAINED))
]
IN_CI = [("qwen3_5", "megatron", (TRAINED,)), ("smolvlm", "hf", (LORA, TRAINED))]
IN_CI += [("smolvlm", "hf", ()), ("qwen3_vl", "megatron", (LORA, TRAINED))]


@pytest.mark.parametrize(
    "family, backend, own",
    [pytest.param(*c, marks=pytest.mark.long) if c in IN_CI else slow(*c) for c in EXPORTS],
    ids=str,
)
def test_an_export_is_the_policy_that_sampled_next(flags, seer, tmp_path, family, backend, own):
    """The flag that trains the tower is read: without it no bit of the tower moves."""
    save, out = tmp_path / "run", tmp_path / "model"
    smaller = {"do_image_splitting": False} if family == "smolvlm" else {"max_pixels": 100}
    run = [*flags(family), *own, "--train-backend", backend, "--lr=1e-2", "--save", save]
    run += ["--save-debug-rollout-data", recording(save), "--processor-kwargs", json.dumps(smaller)]
    adapter = ["--save-lora", tmp_path / "adapter"] * (LORA in own)
    train(*run, "--train-iters=1", "--save-hf", out, *adapter)
    train(*run, "--save-interval=1")
    samples, weights = recorded(save, 1), read_weights(out)
    assert vision.log_prob_error(samples, out) < 1e-4
    tower, text = changed(read_weights(seer(family)), weights)
    assert text > 0.3 and (tower > 0.25 if TRAINED in own else tower == 0)

    assert export(iteration(save, 1), tmp_path / "again")[0] == 0
    assert reference.largest_difference(read_weights(tmp_path / "again"), weights) == 0
    named = ["--hf-checkpoint", seer(family)]
    assert export(iteration(save, 1), tmp_path / "named", *named)[0] == 0
    assert vision.log_prob_error(samples, tmp_path / "named") < 1e-4

    scored = ["--load", save, "--eval-prompt-data", "rows", vision.write_rows(tmp_path), "--fp32"]
    scored += ["--custom-rm-path", f"{CODE}:coin", "--eval-max-response-len=2"]
    scored += ["--save-debug-rollout-data", recording(tmp_path / "scored")]
    outcome = launch(1, command, ["eval", *scored])
    assert outcome.statuses == [0], outcome.output
    (path,) = Path(recording(tmp_path / "scored")).parent.glob("*eval*")
    shown = {image for one in load_rollouts(path)[0] for image in one.images}
    assert shown >= {image for one in samples for image in one.images}  # With the same layouts.
    if LORA in own:
        peft = AutoPeftModel.from_pretrained(tmp_path / "adapter").merge_and_unload()
        served, sample = vision.Published(out, peft), next(one for one in samples if one.images)
        expected = torch.tensor(sample.rollout_log_probs)
        assert (served.log_probs(sample) - expected).abs().max() < 1e-4
        start = [*flags(family), *own, "--lora-adapter-path", tmp_path / "adapter"]
    else:  # A run that starts from the checkpoint has its tower, whether it trains that or not.
        start = [*flags(family), "--pretrained-checkpoint", iteration(save, 1)]
        start += [TRAINED] * (TRAINED not in own)
    start += ["--train-backend", backend]  # It goes on under the same --processor-kwargs.
    train(*start, "--train-iters=1", "--save-debug-rollout-data", recording(tmp_path / "next"))
    assert vision.log_prob_error(recorded(tmp_path / "next", 0), out) < 1e-4


@pytest.mark.long
def test_rewards_of_every_dialect_get_the_images_and_the_log_has_thumbnails(flags, tmp_path):
    names = ("width_for_trl", "width_for_verl", "width_for_slime", "width_in_prompts")
    train(
        *flags(rewards=names),
        "--grpo-prompts-per-step=6",
        "--train-iters=1",
        "--save",
        tmp_path / "run",
    )
    (metrics,) = read_metrics(tmp_path / "run")
    mean_width = (8 + 12 + 0 + 8 + 12 + 16) / 6
    assert [metrics[f"rollout/rewards/{name}/mean"] for name in names] == pytest.approx(
        [mean_width] * 4
    )
    lines = read_lines(tmp_path / "run/samples.jsonl")
    marks = {line["prompt"].removesuffix("what?") for line in lines} - {""}
    logged = [f"<image:{digest}>" for line in lines for digest in line.get("thumbnails", ())]
    assert marks and sorted(logged) == sorted(marks)


@pytest.mark.long
def test_demonstrations_train_the_likelihood_of_their_answers(seer, tmp_path):
    vision.write_rows(tmp_path)
    rows = [{"prompt": "what?", "response": f"no. {n}", "image": f"{n}.png"} for n in range(4)]
    (path := tmp_path / "shown.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = ["--hf-checkpoint", seer("qwen3_vl"), "--expert-data", path, "--fp32", "--train-iters=1"]
    train(*run, "--global-batch-size=4", "--save", tmp_path / "run", PP, 2, ranks=2)
    codec = codec_for(seer("qwen3_vl"), DataConfig())
    shown = read_demonstrations(str(path), DataConfig(), codec, codec.source.length_limit, print)
    scores = [vision.published(seer("qwen3_vl")).trained_log_probs(one.sample()) for one in shown]
    (metrics,) = read_metrics(tmp_path / "run")
    assert metrics["actor/expert/loss"] == pytest.approx(-torch.cat(scores).mean().item(), rel=1e-4)


def test_what_cannot_take_images_is_refused_by_name(flags, seer, tiny, prompt_file, tmp_path):
    for cause, own in {
        "would train nothing, as no row has an image": [TRAINED],
        "--multimodal-keys names no column": ["--multimodal-keys", '{"image": "x"}'],
    }.items():
        assert cause in refusal(*flags(data=prompt_file), *own)
    cases = {
        "no video or audio": ["--multimodal-keys", '{"video": "x"}'],
        "cannot go with --overlap-grad-reduce": [TRAINED, "--overlap-grad-reduce"],
        "is for images, and": ["--hf-checkpoint", tiny("llama"), TRAINED],
        "no module of the tower": [LORA, TRAINED, "--target-modules=q_proj"],
    }
    for cause, own in cases.items():
        assert cause in refusal(*flags(), *own)
    shallow = [PP, 2, "--decoder-first-pipeline-num-layers=1"]
    assert "needs the 2 that images add to" in refusal(*flags(), *shallow, ranks=2)


def planned(*flags):
    outcome = launch(1, command, ["plan", "--world-size=1", "--gpu-memory-gb=80", *flags])
    return outcome.output


def test_plan_counts_the_tower_and_the_images_tokens(flags, prompt_file):
    said = planned(*flags())
    assert "images of up to 16 tokens" in said and "vision tower" in said
    assert "vision tower" not in planned(*flags(data=prompt_file))
    assert "vllm takes no images" in planned(*flags(), "--rollout-backend=vllm")
