"""Whole runs, through the command line's entry point."""

import json
import zlib
from pkgutil import resolve_name

from safetensors.torch import load_file

from megatron_rl.cli import main
from megatron_rl.rewards.graders import GRADERS, Grader
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.run.loop import Loop
from tests.support.ranks import launch


def coin(text):
    return zlib.crc32(text.encode()) % 2


def command(words, prepare=None):
    """Under `--rm-type exact`, a random model is right half of the time, so there is a signal."""
    GRADERS["exact"] = Grader("exact", coin)
    if prepare:
        prepare()
    raise SystemExit(main([str(word) for word in words]))


def try_train(*flags, ranks=1, prepare=None, **options):
    return launch(ranks, command, ["train", *flags], prepare, **options)


def train(*flags, ranks=1, **options):
    outcome = try_train(*flags, ranks=ranks, **options)
    assert outcome.statuses == [0] * ranks, outcome.output
    return outcome


def refusal(*flags, ranks=1):
    """Rank 0's message, given that every rank refused without a traceback."""
    outcome = try_train(*flags, ranks=ranks)
    assert outcome.statuses == [2] * ranks, outcome.output
    assert "Traceback" not in outcome.output
    return outcome.outputs[0]


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_metrics(folder):
    return read_lines(folder / "metrics.jsonl")


def read_weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def save_at_once():
    def run(loop):
        loop.saver.save(loop.state, {})
        loop.saver.wait()

    Loop.run = run


def export(*words):
    outcome = launch(1, command, ["export", *words])
    return outcome.statuses[0], outcome.output


def reward_only_in(steps):
    """Rewards vary within every group of those steps, and are constant in the others."""

    def score(self, samples, _):
        def reward(sample):
            return float(sample.index % 2) if sample.policy_version + 1 in steps else 0.35

        return [one.with_info(reward=reward(one.info)) for one in samples], {}

    Scorer.score = score


def replace_with(target, replacement):
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    setattr(resolve_name(f"{module}:{owner}"), name, replacement)
