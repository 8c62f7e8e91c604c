"""Plays the first rank of a 512-rank job through the real loop, and measures its host's work.

The model is a stand-in that answers at once, and so is the network. What peers would send is
unpickled as if it had come, and its making is counted too.
"""

import argparse
import json
import pickle
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.random_models import write_without_weights
from benchmarks.workload import MODEL, reward, spread
from megatron_rl.algorithms.columns import LossReport
from megatron_rl.backends.protocols import UpdateResult, Work
from megatron_rl.batch.packing import Packing
from megatron_rl.batch.table import SampleTable
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.metrics.performance import EngineCounts
from megatron_rl.record import Record
from megatron_rl.rollout.driver import Dealer
from megatron_rl.rollout.generator import Capacity, Deliver, GeneratorInfo
from megatron_rl.rollout.mixin import RolloutMixin
from megatron_rl.runtime.device import keep_freed_memory
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks

RANKS, GROUPS, GROUP, PROMPT, RESPONSE = 512, 2048, 8, 1024, 15360
TEMPLATE_TOKENS, SPECIAL_TOKENS = 30, 17
LAYOUTS = {"DP 512": 1, "TP 4 x DP 128": 4, "TP 4 x PP 4 x DP 32": 16}  # The ranks of a replica.


@dataclass(frozen=True)
class PlayedRanks(Ranks):
    """Every peer is like this rank, but that peer n has the groups n after its own."""

    count: int = 1
    replica: int = 1
    _asked: list[Mapping[int, list[int]]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.count

    def gather(self, value: Any) -> list[Any]:
        sent = pickle.dumps(value)
        return [_as_from(peer, pickle.loads(sent)) for peer in range(self.count)]

    def exchange(self, outgoing: Mapping[int, Any]) -> dict[int, Any]:
        """A fetch is two exchanges: the requests, and then the answers."""
        if not self._asked:
            self._asked.append(outgoing)
            own = [g * GROUP + n for g in range(0, GROUPS, RANKS) for n in range(GROUP)]
            return dict.fromkeys(range(self.replica), own)
        answer = outgoing[0]
        sent = bytearray(pickle.dumps(answer, protocol=5))
        inbox = {
            peer: pickle.dumps(answer[: len(places)], protocol=5)
            for peer, places in self._asked.pop().items()
        }
        del sent
        return {peer: pickle.loads(inbox.pop(peer)) for peer in list(inbox)}


def _as_from(peer: int, value: Any) -> Any:
    match value:
        case (list(places), SampleTable() as table):
            own = {"owner": table.owner + peer, "group": table.group + peer}
            table = replace(table, **own, prompt_key=table.prompt_key ^ peer)
            return [place + peer * GROUP for place in places], table
    return value


class InstantActor(RolloutMixin):
    """The real driver, around an engine that has the tokens ready. It is its own generator."""

    counts, version = EngineCounts(), 0

    def __init__(self, codec: Any, ranks: PlayedRanks) -> None:
        self.generator, self._waiting = self, list[Any]()
        self.info = GeneratorInfo(
            codec=codec,
            length_limit=codec.source.length_limit,
            max_requests=GROUPS * GROUP,
            ranks=ranks,
            replica=PlayedRanks(count=ranks.replica),
            data_parallel=PlayedRanks(count=RANKS // ranks.replica),
        )
        rng = np.random.default_rng(0)
        self._tokens = rng.integers(SPECIAL_TOKENS, 49152, RESPONSE).tolist()
        self._log_probs = (-rng.random(RESPONSE)).tolist()

    def generating(self, sampling: Any) -> Any:
        return patch.object(Dealer, "deal", lambda dealer, room: dealer.deal_all())

    def capacity(self, prompt_tokens: int, group_size: int) -> Capacity:
        return Capacity(self.info.max_requests)

    def submit(self, requests: Any, *, is_last: bool = False) -> None:
        self._waiting += requests

    def step(self, deliver: Deliver) -> bool:
        while self._waiting:
            request = self._waiting.pop()
            deliver(request.key, Record.of_turn(request.tokens, self._tokens, self._log_probs))
        return True


def instant_trainer(replicas: int) -> Any:
    def update(work: Work) -> UpdateResult:
        for plan, loss in work:
            plan.build(), plan.columns(loss.columns)
        return UpdateResult(LossReport(), 1.0, 0.0)

    return SimpleNamespace(
        device=torch.device("cpu"),
        dtype=torch.bfloat16,
        replicas=PlayedRanks(count=replicas),
        packing=Packing(max_tokens=2**15, length_multiple=64, pairs_per_token=20_000),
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

    write_without_weights(folder, "tiny", max_position_embeddings=2**15)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    words = sorted(name[1:] for name in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{3,}", name))
    with (folder / "prompts.jsonl").open("w") as file:
        for chosen in np.random.default_rng(0).choice(words, (GROUPS, PROMPT - TEMPLATE_TOKENS)):
            print(json.dumps({"prompt": " ".join(chosen), "label": "1"}), file=file)


def play(folder: Path, replica: int, steps: int) -> tuple[list[dict[str, float]], int]:
    """Returns the metrics of each step, and the bytes by which the process grew."""
    from megatron_rl.backends.megatron.generate import generator  # noqa: F401
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.data.stream import Stream
    from megatron_rl.planning.plan import make_plan
    from megatron_rl.rewards.scorer import Scorer
    from megatron_rl.rewards.scores import Score
    from megatron_rl.rewards.suite import Reward
    from megatron_rl.rollout.behaviour import BehaviourPolicy
    from megatron_rl.rollout.policies import Synchronous
    from megatron_rl.rollout.pool import RolloutPool
    from megatron_rl.rollout.recorder import Recorder
    from megatron_rl.rollout.worker import RolloutWorker
    from megatron_rl.run.loop import Loop, RunParts

    flags = [
        f"--hf-checkpoint={folder}",
        f"--prompt-data={folder}/prompts.jsonl",
        "--rm-type=gsm8k",
    ]
    flags += [f"--grpo-prompts-per-step={GROUPS}", f"--grpo-group-size={GROUP}", "--train-iters=1"]
    plan = make_plan(parse_flags([*flags, f"--rollout-max-response-len={RESPONSE}"]), 1)
    config, ranks = plan.config, PlayedRanks(count=RANKS, replica=replica)
    # No random text is ever right, and a sample without an advantage would not be trained on.
    varying = Reward(
        "varying", 1, lambda gs, _: [Score(reward(s.info.index)) for g in gs for s in g]
    )
    scorer = Scorer([*plan.inputs.rewards.rewards, varying], ranks)
    source = RolloutPool(
        Synchronous(GROUPS),
        Stream(plan.inputs.prompts, shuffle=True, seed=0),
        RolloutWorker(InstantActor(plan.codec, ranks), scorer),
        GROUP,
        config.train_sampling,
        BehaviourPolicy(lambda _: None, None, config.placement, replace(Job(), everyone=ranks)),
        {},
    )
    parts = RunParts(
        spec=plan.spec,
        source=source,
        recorder=Recorder(None, {}),
        trainer=instant_trainer(RANKS // replica),
    )
    keep_freed_memory()
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    rows: list[dict[str, float]] = []
    Loop(parts, steps, ranks, log=lambda _, row: rows.append(row)).run()
    return rows, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--only", choices=LAYOUTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.only:
        print(f"{GROUPS * GROUP:,} samples of {PROMPT + RESPONSE:,} tokens, on {RANKS} ranks.\n")
        print(
            "| Layout | The host's work, s | Of it rewards, s | Growth, GB |\n|---|---|---|---|",
            flush=True,
        )
        for layout in LAYOUTS:  # Each in its own process, for a peak of its own.
            subprocess.run(
                [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", layout], check=True
            )
        return
    silence_libraries()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        rows, growth = play(Path(name), LAYOUTS[args.only], args.steps)
    whole, rewards = ([row[f"time/{name}"] for row in rows] for name in ("step", "reward"))
    print(
        f"| {args.only} | {spread(whole, 2)} | {median(rewards):.2f} | {growth / 1e9:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    main()
