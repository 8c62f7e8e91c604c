"""Plays the first of 512 ranks as it plans the weight sync of a model of Qwen3-235B's shape.

What its peers would send is worked out beforehand, and is unpickled inside the measurement.
"""

import pickle
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.random_models import write_without_weights
from benchmarks.workload import spread
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config import LayoutConfig
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks

RANKS = 512
TRAINER = LayoutConfig(4, 8, expert_model_parallel_size=16)
GENERATOR = LayoutConfig(4, 1, expert_model_parallel_size=8)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}


@dataclass(frozen=True)
class PlayedRanks(Ranks):
    boxes: list[bytes] = field(default_factory=list)
    requests: dict[int, bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return RANKS

    def gather(self, value: Any) -> list[Any]:
        sent = pickle.dumps(value)
        is_boxes = not isinstance(value[0], int)
        return list(map(pickle.loads, self.boxes if is_boxes else [sent] * RANKS))

    def exchange(self, outgoing: Mapping[int, Any]) -> dict[int, Any]:
        list(map(pickle.dumps, outgoing.values()))
        return {peer: pickle.loads(request) for peer, request in self.requests.items()}


def main() -> None:
    silence_libraries()
    from megatron_rl.backends.megatron.parameters import parameter_specs
    from megatron_rl.backends.megatron.weights import resharding
    from megatron_rl.backends.megatron.weights.blocks import blocks_of
    from megatron_rl.models.architecture import Architecture
    from megatron_rl.models.source import ModelSource

    with tempfile.TemporaryDirectory() as folder:
        write_without_weights(Path(folder), "Qwen3-235B-A22B", **EXPERTS)
        model = Architecture.of(ModelSource(folder))
    specs = parameter_specs(model)

    def place(layout: LayoutConfig, rank: int) -> tuple[LayoutConfig, int, int, int]:
        tp, pp, _, ep = layout.sizes.values()
        return layout, rank % tp, rank // (RANKS // pp), rank % ep

    def blocks(layout: LayoutConfig, tp_rank: int, stage: int, ep_rank: int) -> list[Any]:
        tp, pp, _, ep = layout.sizes.values()
        layers, own = layout.stages(model.layers)[stage][0], {}
        for name, spec in specs.items():
            words = name.split(".")
            is_here = stage == (0 if words[0] == "embedding" else pp - 1)
            if words[1] == "layers":
                is_here = int(words[2]) in layers
            if spec.is_expert:
                is_here &= int(words[5]) * ep // model.experts.count == ep_rank
            if is_here:
                shape = spec.shard_shape(tp, model.padded_vocab_size(128 * tp))
                own[name] = torch.empty(shape, device="meta")
        return blocks_of(own, model, SimpleNamespace(rank=tp_rank, size=tp))

    known = cache(blocks)
    held = [[block.box for block in known(*place(TRAINER, rank))] for rank in range(RANKS)]
    parts, requests = {box.part for box in held[0]}, {}
    relevant = [[box for box in boxes if box.part in parts] for boxes in held]
    for peer in range(1, RANKS):
        wanted = [block for block in known(*place(GENERATOR, peer)) if block.box.part in parts]
        if asked := resharding._choose_sources(wanted, relevant, peer).get(0):
            requests[peer] = pickle.dumps([(box, to.box, False) for box, to, _ in asked])
    ranks, seconds = PlayedRanks(None, list(map(pickle.dumps, held)), requests), []

    for _ in range(3):
        start = time.perf_counter()
        own = blocks(*place(TRAINER, 0)), blocks(*place(GENERATOR, 0))
        with patch.object(resharding, "current_device", lambda: torch.device("cuda")):
            plan = resharding.Resharding(*own, Job(ranks, devices=ranks), torch.bfloat16)
        seconds.append(time.perf_counter() - start)
    received = 2 * sum(sum(bucket.sizes) for bucket in plan._receives)
    print(f"From {TRAINER.describe(RANKS)} to {GENERATOR.describe(RANKS)}.\n")
    print("| Planning, s | Rounds | Received, GB |\n|---|---|---|")
    print(f"| {spread(seconds, 1)} | {len(plan._receives)} | {received / 1e9:.0f} |")


if __name__ == "__main__":
    main()
