"""Streams the trained model to a generator that takes whole Hugging Face tensors."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import LOG_PROB
from megatron_rl.backends.megatron.adapter_places import AdapterPlaces
from megatron_rl.backends.megatron.model.topology import (
    Model,
    Topology,
    chunks_of,
    gather_updated_weights,
)
from megatron_rl.backends.megatron.parameters import (
    local_parameters,
    plain_shapes,
)
from megatron_rl.backends.megatron.shards import Box
from megatron_rl.backends.megatron.train.schedule import packing_for, score_plans
from megatron_rl.backends.megatron.weights.blocks import Block, blocks_of, gather_adapter
from megatron_rl.backends.megatron.weights.resharding import Resharding, bucket_bytes
from megatron_rl.batch.packing import pack
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import RunSpec
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import HEAD, KEPT_IN_FP32
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import Job


class MegatronPolicyStream:
    """Collective over both roles. A rank that only generates has no model.

    A bucket is a few plain tensors, which every generating rank puts together from the shards.
    """

    def __init__(
        self,
        model: Model | None,
        source: ModelSource,
        checkpoint: Path | None,
        adapter: Adapter | None,
        spec: RunSpec,
        job: Job,
    ) -> None:
        self._model, self._spec, self._job = model, spec, job
        architecture = self._architecture = Architecture.of(source)
        self._plain = plain = plain_shapes(architecture)
        self._places = AdapterPlaces(adapter, architecture) if adapter else None
        self._dtype = torch.bfloat16 if spec.policy.model.bf16 else torch.float32
        is_first = job.everyone.rank == 0  # The others may not have the weights' files.
        layout = StoredForm.of(source, architecture, plain, checkpoint).layout if is_first else None
        layout = job.everyone.broadcast(layout, 0)
        assert layout is not None
        self._form = StoredForm(architecture, plain, layout)
        stored = self._form.shapes()
        if adapter and adapter.unties:
            stored[layout.stored_name(HEAD, architecture)] = plain[adapter.vocabulary.embedding]
        self.shapes = {n: (torch.Size(shape), self._dtype_of(n)) for n, shape in stored.items()}

        held: dict[str, list[Block]] = {}
        if model:
            for block in blocks_of(local_parameters(model), architecture, Topology.of(model).tp):
                held.setdefault(block.box.part, []).append(block)
        self._buckets: list[tuple[list[str], Resharding]] = []
        for parts in self._in_buckets():
            own = [block for part in parts for block in held.get(part, ())]
            whole = [Block(Box(part, 0, 0, *(*plain[part], 1)[:2]), part, 0) for part in parts]
            wanted, dtype = whole if job.generates else [], self._dtype_of(parts[0])
            bucket_mb = spec.placement.weight_sync_bucket_mb
            self._buckets.append((parts, Resharding(own, wanted, job, dtype, bucket_mb)))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        gather_updated_weights(self._model or [])
        if not self._places:
            return self._form.pack(self._plain_tensors())
        pairs = gather_adapter(self._model, self._job.role) if self._model else {}
        merged = self._places.with_pairs(
            self._plain_tensors, self._job.everyone.broadcast(pairs, 0)
        )
        return self._form.pack((part, new.to(base.dtype)) for part, base, new in merged)

    def score(self, batch: TokenBatch, temperature: float) -> Tensor | None:
        if not self._model:
            return None
        topology, settings = Topology.of(self._model), self._spec.policy.batch
        packing = packing_for(self._architecture, topology, settings, with_routes=False)
        plans = pack(batch, packing, topology.device, temperature)
        given = chunks_of(self._model), plans, topology, packing, [LOG_PROB]
        return score_plans(*given, replays_routes=False).get(LOG_PROB)

    def _plain_tensors(self) -> Iterator[tuple[str, Tensor]]:
        source = local_parameters(self._model) if self._model else {}
        for parts, resharding in self._buckets:
            target = {
                part: torch.empty(
                    self._plain[part], dtype=self._dtype_of(part), device=current_device()
                )
                for part in (parts if self._job.generates else ())
            }
            resharding.run(source, target)
            yield from target.items()

    def _in_buckets(self) -> Iterator[list[str]]:
        """A plan moves one dtype. A tensor that is larger than a bucket is alone in one."""
        most, parts, size = bucket_bytes(self._spec.placement.weight_sync_bucket_mb), list[str](), 0
        for part, shape in self._plain.items():
            dtype = self._dtype_of(part)
            own = torch.Size(shape).numel() * dtype.itemsize
            if parts and (size + own > most or dtype != self._dtype_of(parts[0])):
                yield parts
                parts, size = [], 0
            parts.append(part)
            size += own
        yield parts

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(KEPT_IN_FP32) else self._dtype
