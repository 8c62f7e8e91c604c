"""The host's work for a decode step, beside that of an engine that builds its tables anew.

The peer is this project's own engine at an earlier commit, which git must have. Both get a model
that takes no time, so what is left is scheduling, building the inputs and taking in the tokens.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch

ROWS, GROUP_SIZE, PROMPT, STEPS = 256, 8, 3840, 512
PROMPTS = [(row // GROUP_SIZE,) * PROMPT for row in range(ROWS)]
PAGES, EOS_IDS = 20_000, frozenset({0})
_DRAWN = torch.ones(ROWS, 2)


class _InstantModel:
    depth, ahead = 1, 0

    def __init__(self, result: Callable[[], Any]) -> None:
        self._result = result
        self.starts: list[float] = []

    def prefill(self, *_: Any) -> Any:
        return self._result

    def decode(self, *_: Any) -> Any:
        self.starts.append(time.perf_counter())
        return self._result


def run_ours() -> list[float]:
    from megatron_rl.engine.batches import decode_inputs
    from megatron_rl.engine.cache import KVCache
    from megatron_rl.engine.capacity import Blocks
    from megatron_rl.engine.engine import Engine
    from megatron_rl.engine.sequences import Turn
    from megatron_rl.engine.shapes import KeysAndValues
    from megatron_rl.runtime.device import to_device

    cache = KVCache([KeysAndValues(1, 16)], torch.float32, ROWS, torch.device("cpu"))
    model = _InstantModel(lambda: (_DRAWN[:, 0].long().tolist(), _DRAWN[:, 1].tolist()))

    def run(prefill: Any, rows: list[Any]) -> Any:
        inputs = to_device(decode_inputs(rows, ROWS), cache.device) if rows else None
        return model.prefill() if prefill else model.decode(inputs)

    model.run = run
    engine = Engine(model, cache, SimpleNamespace(eos_ids=EOS_IDS), ROWS)
    engine.allocate_cache(Blocks(PAGES))
    for place, prompt in enumerate(PROMPTS):
        engine.submit(prompt, Turn(max_new_tokens=STEPS), sample_id=place, seed=0)
    while engine.has_work:
        engine.step()
    return model.starts


def run_peer() -> list[float]:
    from megatron_rl.engine.decoding import run_to_end

    from megatron_rl.engine.cache import CacheShape, KVCache
    from megatron_rl.engine.scheduler import Scheduler
    from megatron_rl.engine.sequences import Request

    requests = [Request(place, prompt, STEPS) for place, prompt in enumerate(PROMPTS)]
    scheduler = Scheduler(
        requests, pages=PAGES, max_running=ROWS, lanes=1, is_stop=lambda t: t[-1] in EOS_IDS
    )
    cache = KVCache(CacheShape(1, 1, 16, torch.float32), PAGES, torch.device("cpu"))
    model = _InstantModel(_DRAWN.tolist)
    run_to_end(scheduler, model, cache, seed=0)
    return model.starts


def milliseconds_a_step(engine: str, source: str) -> float:
    command = [sys.executable, __file__, "--only", engine]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": source}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["ours", "peer"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        starts = run_ours() if args.only == "ours" else run_peer()
        print(1000 * (starts[-1] - starts[0]) / (len(starts) - 1))
        return

    # The peer's process runs this file too, and can import neither.
    from benchmarks.released import COMMIT, ROOT, released_source
    from benchmarks.workload import spread

    with released_source() as old:
        rounds = [
            (milliseconds_a_step("ours", str(ROOT)), milliseconds_a_step("peer", old))
            for _ in range(args.rounds)
        ]
    ours, peer = zip(*rounds, strict=True)
    print(f"| A step of {ROWS} rows, ms | At {COMMIT}, ms | Share |\n|---|---|---|")
    print(f"| {spread(ours, 2)} | {spread(peer, 1)} | {median(a / b for a, b in rounds):.1%} |")


if __name__ == "__main__":
    main()
