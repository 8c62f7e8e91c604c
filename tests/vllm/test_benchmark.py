"""The benchmark beside vLLM gives both engines the same work, and neither an old cache."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.vllm


def test_both_engines_do_the_same_work():
    command = [sys.executable, "-m", "benchmarks.beside_vllm", "--random-weights", "--shape=tiny"]
    command += ["--device=cpu", "--steps=1", "--prompts=2", "--tokens=8"]
    command += ["--vllm-settings", '{"enforce_eager": true, "block_size": 32}']
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "(a local CPU build)" in done.stdout, done.stderr
    pairs = re.findall(r"([-\d,.]+) and ([-\d,.]+) \|", done.stdout)
    figures = [[float(one.replace(",", "")) for one in pair] for pair in pairs]
    sampled, prefilled, log_probs = (figures[column::3] for column in range(3))
    assert len(sampled) == 5 and all(ours == theirs for ours, theirs in sampled)
    assert all(ours == pytest.approx(theirs, abs=0.1) for ours, theirs in log_probs)
    # The warm-up and three rows begin with the same prompts, which a cache would still hold.
    reference, _, long_tail, unshared, episodes = prefilled
    assert reference[0] <= reference[1] and reference == long_tail and unshared[0] == unshared[1]
    # vLLM computes at most a block again for each of the 16 episodes' 4 turns.
    assert episodes[0] <= episodes[1] <= episodes[0] + 16 * 4 * 32
