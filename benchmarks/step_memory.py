"""How much the fullest rank grows in a large replayed step.

A small step goes first, to warm up. The growth is a rank's peak in the large step, less what it
holds before that step once its free memory is given back. It needs Linux and glibc.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.random_models import write_without_weights
from megatron_rl import Sample, save_rollouts
from megatron_rl.cli.quiet import silence_libraries

PROMPT, RESPONSE, GROUP, VOCABULARY = 128, 896, 8, 1024
# A rank, which prints its growth in each step.
RANK = """
import ctypes, pathlib, sys
from megatron_rl.cli import main
from megatron_rl.run.loop import Loop

def measured(loop, watch):
    def kilobytes(name):
        return int(pathlib.Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before, metrics = kilobytes("VmRSS"), step(loop, watch)
    print("grew", 1024 * (kilobytes("VmHWM") - before), flush=True)
    return metrics

step, Loop._step = Loop._step, measured
sys.exit(main(sys.argv[1:]))
"""


def random_samples(count: int) -> Iterator[Sample]:
    rng = np.random.default_rng(0)
    for place in range(count):
        if place % GROUP == 0:
            prompt = tuple(rng.integers(3, VOCABULARY, PROMPT).tolist())
        response = tuple(rng.integers(3, VOCABULARY, RESPONSE).tolist())
        yield Sample(
            prompt=" ".join(f"w{token}" for token in prompt),
            response=" ".join(f"w{token}" for token in response),
            index=place,
            group_index=place // GROUP,
            prompt_tokens=prompt,
            response_tokens=response,
            rollout_log_probs=tuple((-rng.random(RESPONSE)).tolist()),
            loss_mask=(1,) * RESPONSE,
            reward=float(place % 2),
        )


def fullest_growth(folder: Path, ranks: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    command = [sys.executable, "-c", RANK, "train", "--hf-checkpoint=model", "--fp32"]
    command += ["--load-debug-rollout-data={rollout_id}.parquet", "--train-iters=2"]
    processes = [
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | job | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("a rank failed")
    return max(int(re.findall(r"grew (\d+)", output)[-1]) for output in outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192, help="of 1,024 tokens")
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    silence_libraries()
    from transformers import AutoModelForCausalLM

    tokens = args.samples * (PROMPT + RESPONSE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = write_without_weights(folder / "model", "tiny", **small)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        for step, count in enumerate((GROUP * args.ranks, args.samples)):
            save_rollouts(folder / f"{step}.parquet", random_samples(count))
        growth = fullest_growth(folder, args.ranks)
    print(f"{tokens:,} tokens at DP {args.ranks}: the fullest rank grew by {growth / 1e6:,.0f} MB,")
    print(f"which is {growth / tokens:.1f} bytes for each token of the step.")


if __name__ == "__main__":
    main()
