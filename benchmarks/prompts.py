"""How long a large prompt file takes to be ready, and the memory that it adds."""

import argparse
import json
import resource
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from megatron_rl.cli.quiet import silence_libraries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl, which is repeated")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    silence_libraries()
    from megatron_rl.config import DataConfig, RewardConfig
    from megatron_rl.data.prompts import PromptSet
    from megatron_rl.data.stream import Stream
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.rewards.suite import RewardSuite

    codec = Codec(ModelSource(args.model))
    rewards = RewardSuite(RewardConfig("gsm8k"), {}, codec)
    problems = [
        json.loads(line) for line in args.gsm8k.read_text(encoding="utf-8").split("\n") if line
    ]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("| Rows | File, MB | Seconds to the first batch | Added peak memory, MB |")
    print("|---|---|---|---|")
    for count in sorted(args.rows):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for number, row in enumerate(islice(cycle(problems), count)):
                print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
            file.flush()
            start = time.perf_counter()
            prompts = PromptSet(
                [file.name], DataConfig(), codec, rewards, codec.source.length_limit, 512
            )
            list(map(Stream(prompts, shuffle=True, seed=0).row, range(32)))
            seconds = time.perf_counter() - start
            added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
            print(f"| {count:,} | {file.tell() / 1e6:.0f} | {seconds:.1f} | {added:.0f} |")


if __name__ == "__main__":
    main()
