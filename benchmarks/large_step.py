"""Plays the first rank of a 512-rank job through the real loop, and measures its host's work.

The model is a stand-in that answers at once, and so is the network. What peers would send is
unpickled as if it had come. Its making is counted too, but not with partial rollouts, where it
takes a model of the whole pool.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks.played_job import (
    GROUP,
    GROUPS,
    PROMPT,
    RANKS,
    RESPONSE,
    TEMPLATE_TOKENS,
    InstantActor,
    PlayedRanks,
)
from benchmarks.played_pool import LENGTHS, Peers, PoolRanks, SlicedActor
from benchmarks.random_models import write_without_weights
from benchmarks.workload import MODEL, reward, spread
from megatron_rl.algorithms.columns import LossReport
from megatron_rl.backends.protocols import UpdateResult, Work
from megatron_rl.batch.packing import Packing
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import keep_freed_memory
from megatron_rl.runtime.job import Job

LAYOUTS = {"DP 512": 1, "TP 4 x DP 128": 4, "TP 4 x PP 4 x DP 32": 16}  # The ranks of a replica.
RUNS = ("synchronous", "partial")


def instant_trainer(replicas: int, max_tokens: int) -> Any:
    def update(work: Work) -> UpdateResult:
        for plan, loss in work:
            plan.build(), plan.columns(loss.columns)
        return UpdateResult(LossReport(), 1.0, 0.0)

    return SimpleNamespace(
        device=torch.device("cpu"),
        dtype=torch.bfloat16,
        replicas=PlayedRanks(count=replicas),
        packing=Packing(max_tokens=max_tokens, length_multiple=64, pairs_per_token=20_000),
        scorers={},
        update=update,
        end_step=lambda: None,
        keep_rng=lambda: None,
        take_flops=lambda: None,
        has_finite_weights=lambda: True,
    )


def write_inputs(folder: Path) -> None:
    """Writes a config, a real tokenizer, and prompts of random words that are one token each."""
    from transformers import AutoTokenizer

    write_without_weights(folder, "tiny", max_position_embeddings=2**16)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    words = sorted(name[1:] for name in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{3,}", name))
    with (folder / "prompts.jsonl").open("w") as file:
        for chosen in np.random.default_rng(0).choice(words, (GROUPS, PROMPT - TEMPLATE_TOKENS)):
            print(json.dumps({"prompt": " ".join(chosen), "label": "1"}), file=file)


def play(
    folder: Path, replica: int, steps: int, is_partial: bool
) -> tuple[list[dict[str, float]], int]:
    """Returns the metrics of each step, and the bytes by which the process grew."""
    from megatron_rl.backends.megatron.generate import generator  # noqa: F401
    from megatron_rl.config.checks import checked
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.planning.planner import make_plan
    from megatron_rl.rewards.scorer import Scorer, TaskRewards
    from megatron_rl.rewards.scores import Score
    from megatron_rl.rewards.suite import Reward
    from megatron_rl.rollout.behaviour import BehaviourPolicy
    from megatron_rl.rollout.partial_pool import PartialPool
    from megatron_rl.rollout.policies import pool_policy
    from megatron_rl.rollout.pool import RolloutPool
    from megatron_rl.rollout.recorder import Recorder
    from megatron_rl.rollout.tasks import RolloutTask
    from megatron_rl.rollout.worker import RolloutWorker
    from megatron_rl.run.assembly import prompt_stream
    from megatron_rl.run.loop import Loop, RunParts

    flags = [
        f"--hf-checkpoint={folder}",
        f"--prompt-data={folder}/prompts.jsonl",
        "--rm-type=gsm8k",
    ]
    flags += [f"--grpo-prompts-per-step={GROUPS}", f"--grpo-group-size={GROUP}", "--train-iters=1"]
    flags += [f"--rollout-max-response-len={LENGTHS.cap if is_partial else RESPONSE}"]
    plan = make_plan(checked(parse_flags(flags + ["--partial-rollout"] * is_partial))[0], 1)
    config, policy = plan.config, pool_policy(plan.config.batch, plan.shares)
    peers = Peers(policy, replica) if is_partial else None
    ranks = (
        PoolRanks(None, RANKS, replica, peers=peers) if peers else PlayedRanks(None, RANKS, replica)
    )
    # No random text is ever right, and a sample without an advantage would not be trained on.
    varying = Reward(
        "varying", 1, lambda gs, _: [Score(reward(s.info.index)) for g in gs for s in g]
    )
    scorer = Scorer({"": TaskRewards([*plan.tasks[""].inputs.rewards.rewards, varying])}, ranks)
    actor = (SlicedActor if peers else InstantActor)(plan.codec, ranks)
    job = replace(Job(), everyone=ranks)
    source = (PartialPool if peers else RolloutPool)(
        policy,
        prompt_stream(plan, plan.shares),
        RolloutWorker(actor, scorer, {"": RolloutTask(config.train_sampling, plan.codec)}),
        GROUP,
        BehaviourPolicy(actor.sync_weights, None, config.placement, job),
        {},
    )
    parts = RunParts(
        spec=plan.spec,
        source=source,
        recorder=Recorder(None, {}),
        trainer=instant_trainer(RANKS // replica, 2**16 if peers else 2**15),
    )
    keep_freed_memory()
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    rows: list[dict[str, float]] = []

    def log(step: int, row: dict[str, float]) -> None:
        rows.append(row | {"time/step": row["time/step"] - (peers.take_seconds() if peers else 0)})

    with peers.watching() if peers else nullcontext():
        Loop(parts, steps, ranks, log=log).run()
    return rows, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def measure(layout: str, run: str, args: argparse.Namespace) -> str:
    silence_libraries()
    torch.set_num_threads(1)
    is_partial = run == "partial"
    warm_up = args.warm_up * is_partial
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        rows, growth = play(Path(name), LAYOUTS[layout], warm_up + args.steps, is_partial)
    whole, rewards = (
        [row[f"time/{name}"] for row in rows[warm_up:]] for name in ("step", "reward")
    )
    return f"| {layout} | {run} | {spread(whole, 2)} | {median(rewards):.2f} | {growth / 1e9:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--warm-up", type=int, default=3, help="steps, until the pool is steady")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return print(measure(*args.only, args), flush=True)
    print(f"{GROUPS * GROUP:,} samples of {PROMPT + RESPONSE:,} tokens, on {RANKS} ranks.\n")
    print("| Layout | Rollouts | The host's work, s | Waiting for rewards, s | Growth, GB |")
    print("|---|---|---|---|---|", flush=True)
    for row in product(args.layouts, args.runs):  # Each in its own process, for a peak of its own.
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", *row]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
