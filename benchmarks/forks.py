"""An agent that rewrites its last turn 20 times, with prefix trees and with each segment whole."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.forking_agent import TURNS
from benchmarks.speed import describe_arithmetic
from benchmarks.workload import MODEL, spread, synchronised_time
from megatron_rl import Episodes, Sample, SamplingParams
from megatron_rl.batch import prefix_trees
from megatron_rl.batch.advantages import Advantages
from megatron_rl.batch.packing import pack
from megatron_rl.batch.share import SampleShare
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.engine import scheduler
from megatron_rl.record import Record
from megatron_rl.run.step_batches import receive_batches
from megatron_rl.run.update import train_step
from megatron_rl.runtime.device import claim_device, current_device, describe, keep_freed_memory
from megatron_rl.samples import make_groups

AGENT = f"{Path(__file__).with_name('forking_agent.py')}:summarising"
_NEVER = 2**30


def distinct_inputs(records: list[Record]) -> int:
    trie: dict[int, Any] = {}
    count = 0
    for segment in (one for record in records for one in record.segments()):
        node = trie
        for token in segment.tokens[:-1].tolist():
            count += token not in node
            node = node.setdefault(token, {})
    return count


def measure(args: argparse.Namespace) -> Iterator[str]:
    from megatron_rl.backends.megatron.backend import build_actor
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.planning.preflight import Machine, fit_to_machine
    from megatron_rl.runtime.job import joined
    from megatron_rl.util.problems import Problems

    prompts = make_groups([Sample(prompt="Find out which shelf holds the atlas.")], args.episodes)
    with joined(claim_device(), timedelta(hours=1)) as job:
        spec = fit_to_machine(parse_flags(["--lr=0"]), Machine.here(), Problems()).spec
        actor = build_actor(spec, Codec(ModelSource(args.model)), 1, job)
        actor.sync_weights(0)
        trainer, ranks, episodes = actor.trainer, job.everyone, Episodes(agent=AGENT)
        episodes.runner.describe(ranks)

        def step(shares: bool) -> tuple[float, ...]:
            with ExitStack() as stack:
                if not shares:
                    stack.enter_context(patch.object(prefix_trees, "_FEWEST_SHARED", _NEVER))
                    stack.enter_context(patch.object(scheduler, "FEWEST_REUSED", _NEVER))
                start = synchronised_time()
                played = actor.run_episodes(prompts, SamplingParams(max_new_tokens=999), episodes)
                rollout, prefilled = (
                    synchronised_time() - start,
                    actor.generator.counts.prefill_tokens,
                )
                assert len(played) == TURNS * args.episodes, "not every turn has forked"
                by_episode = (own for _, own in groupby(played, attrgetter("index")))
                records = [Record.of_segments(list(map(Record.of, own))) for own in by_episode]
                samples = SampleShare.gather(dict(enumerate(records)), ranks)
                advantages = Advantages(list(range(len(records))), [1.0] * len(records), {})
                batches = receive_batches(samples, advantages, None, trainer, spec, ranks)
                start = synchronised_time()
                train_step(trainer, batches, spec, {}, 0)
                training = synchronised_time() - start
                plans = pack(batches.updates[0].rollouts, trainer.packing, trainer.device)
                trained = sum(plan.length for plan in plans)
                return prefilled, rollout, trained, trained / distinct_inputs(records), training

        step(True)
        rounds = [[step(shares) for shares in (True, False)] for _ in range(args.rounds)]
    yield "| | Tokens prefilled | Rollout, s | Tokens trained on | Of the distinct | Training, s |"
    yield "|---|---|---|---|---|---|"
    for name, own in zip(
        ("Prefix trees", "Whole segments"), zip(*rounds, strict=True), strict=True
    ):
        prefilled, rollout, trained, ratio, training = zip(*own, strict=True)
        cells = [f"{prefilled[0]:,}", spread(rollout, 1), f"{trained[0]:,}", f"{ratio[0]:.3f}x"]
        yield f"| {name} | {' | '.join(cells)} | {spread(training, 1)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--episodes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    silence_libraries()
    keep_freed_memory()
    print(f"On {describe(current_device())}, {describe_arithmetic()}; median (range)")
    for line in measure(args):
        print(line, flush=True)


if __name__ == "__main__":
    main()
