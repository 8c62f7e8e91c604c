"""Runs that are really trained, on tiny models."""

from tests.support.paths import ROOT
from tests.support.runs import train, try_train

SIZES = ["--grpo-prompts-per-step=4", "--grpo-group-size=4", "--rollout-max-response-len=12"]
AGENT = ROOT / "tests/report/agent.py"


def agents_run(folder, talker, prompts, *further, agent="summarising", steps=2):
    flags = ["--hf-checkpoint", talker, "--prompt-data", prompts, "--save", folder, *SIZES]
    flags += ["--custom-agent-function-path", f"{AGENT}:{agent}", "--max-turns=4"]
    train(*flags, *further, "--train-iters", steps, "--lr=1e-3", "--fp32")
    return folder


def diverged_run(folder, model, prompts):
    """The decay multiplies the weights by a thousand at each step, until they overflow."""
    flags = ["--hf-checkpoint", model, "--prompt-data", prompts, "--save", folder, *SIZES]
    flags += ["--rm-type=exact", "--train-iters=40", "--lr=1", "--weight-decay=1000", "--fp32"]
    outcome = try_train(*flags)
    assert outcome.statuses == [1] and "--lr" in outcome.output, outcome.output
    return folder
