"""How much the fullest rank grows in a large replayed step, beside the released package.

The growth is a rank's peak memory in a run of a small step and a large one, less its peak in a run
of the small step alone. Both have micro-batches of the same size.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.random_models import write_without_weights
from benchmarks.released import COMMIT, ROOT, released_source
from megatron_rl import Sample, save_rollouts
from megatron_rl.cli.quiet import silence_libraries

PROMPT, RESPONSE, GROUP, VOCABULARY = 128, 896, 8, 1024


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


def peak_bytes(source: str, folder: Path, ranks: int, steps: int) -> list[int]:
    """Returns each rank's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "PYTHONPATH": source}
    command = [sys.executable, "-m", "megatron_rl", "train", "--hf-checkpoint=model", "--fp32"]
    command += ["--load-debug-rollout-data={rollout_id}.parquet", f"--train-iters={steps}"]
    processes = [
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | job | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            stdout=subprocess.DEVNULL,
        )
        for rank in range(ranks)
    ]
    endings = [os.wait4(process.pid, 0) for process in processes]
    if any(status for _, status, _ in endings):
        raise SystemExit("a rank failed")
    return [usage.ru_maxrss * 1024 for _, _, usage in endings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192, help="of 1,024 tokens")
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    silence_libraries()
    from transformers import AutoModelForCausalLM

    tokens = args.samples * (PROMPT + RESPONSE)
    with tempfile.TemporaryDirectory() as name, released_source() as released:
        folder = Path(name)
        small = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = write_without_weights(folder / "model", "tiny", **small)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        for step, count in enumerate((GROUP * args.ranks, args.samples)):
            save_rollouts(folder / f"{step}.parquet", random_samples(count))
        print(f"{tokens:,} tokens at DP {args.ranks}.\n")
        print("| Code | The fullest rank's growth, MB | Bytes for each token of the step |")
        print("|---|---|---|")
        for title, source in (("Now", str(ROOT)), (f"At {COMMIT}", released)):
            before, after = (peak_bytes(source, folder, args.ranks, steps) for steps in (1, 2))
            growth = max(b - a for a, b in zip(before, after, strict=True))
            print(f"| {title} | {growth / 1e6:,.0f} | {growth / tokens:.1f} |", flush=True)


if __name__ == "__main__":
    main()
