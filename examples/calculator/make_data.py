"""Writes products of three-digit numbers: to train on, to hold out, and as demonstrations."""

import argparse
import json
import random
from pathlib import Path

SIZES = {"train": 2000, "test": 100, "demonstrations": 200}
QUESTIONS = (
    "What is {} times {}?",
    "Multiply {} by {}.",
    "Find the product of {} and {}.",
    "How much is {} * {}?",
)


def demonstration(question: str, a: int, b: int) -> dict:
    call = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": str(a * b)},
            {"role": "assistant", "content": f"The answer is {a * b}."},
        ]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    # No pair is in two of the files, in either order.
    pairs = [(a, b) for a in range(100, 1000) for b in range(a, 1000)]
    drawn = iter(rng.sample(pairs, sum(SIZES.values())))
    for name, size in SIZES.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            for _ in range(size):
                a, b = rng.sample(next(drawn), 2)
                question = rng.choice(QUESTIONS).format(a, b)
                row = {"question": question, "answer": str(a * b)}
                is_shown = name == "demonstrations"
                print(json.dumps(demonstration(question, a, b) if is_shown else row), file=file)


if __name__ == "__main__":
    main()
