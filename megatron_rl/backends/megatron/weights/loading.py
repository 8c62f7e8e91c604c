"""Loads a model's weights onto the ranks, and reads them back for an export or a fingerprint."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backends import towers
from megatron_rl.backends.megatron.model.topology import Model, Topology, chunks_of
from megatron_rl.backends.megatron.parameters import (
    OUTPUT,
    local_parameters,
    parameter_specs,
    plain_shapes,
)
from megatron_rl.backends.megatron.state.checkpoint_io import read_into
from megatron_rl.backends.megatron.state.sharded_state import model_pieces
from megatron_rl.checkpoint.dcp_io import read_metadata
from megatron_rl.errors import InputError
from megatron_rl.models import value_head
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import HEAD, StoredLayout
from megatron_rl.runtime.ranks import Ranks

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.")


def plain_tensors(architecture: Architecture, source: ModelSource) -> dict[str, Any]:
    """Returns the plain tensors as lazy slices, whichever form the folder stores them in."""
    stored, shapes, head = source.stored_tensors(), plain_shapes(architecture), {}
    if architecture.has_value_head:
        head = dict(value_head.initial_head(source, architecture.hidden_size))
        stored = {name: own for name, own in stored.items() if name not in head}
        shapes = {name: own for name, own in shapes.items() if name not in head}
    form = StoredForm(architecture, shapes, StoredLayout.of(stored, architecture))
    return form.unpack(stored, source.name) | head


@torch.no_grad()
def load_weights(model: Model, architecture: Architecture, source: ModelSource) -> None:
    specs, tp = parameter_specs(architecture), Topology.of(model).tp
    tensors = plain_tensors(architecture, source)
    for name, parameter in local_parameters(model).items():
        spec, place = specs[name], (tp.rank, tp.size, len(parameter))
        shard = spec.read_shard(tensors, *place).view_as(parameter)
        if spec.is_vocabulary and architecture.tied and HEAD in tensors:
            head = spec.read_shard(dict.fromkeys(spec.parts, tensors[HEAD]), *place)
            if not torch.equal(shard, head):
                raise InputError(
                    f"{source.name} sets tie_word_embeddings, but its {HEAD} differs "
                    "from its embedding; set tie_word_embeddings to false in config.json"
                )
        parameter.copy_(shard)


def gather_hf_tensors(
    model: Model,
    architecture: Architecture,
    value_of: Callable[[Any], Tensor] = lambda parameter: parameter.detach(),
    host: Ranks | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Collective over the role. Streams the plain tensors to its first rank, one by one.

    That rank may take long over each. With `host`, the same ranks over gloo, the others wait for
    their turn there, and not in a send that NCCL would time out.
    """
    topology = Topology.of(model)
    specs, ranks = parameter_specs(architecture), topology.everyone
    values = {name: value_of(parameter) for name, parameter in local_parameters(model).items()}
    own = [
        (name, 0 if specs[name].axis is None else topology.tp.rank, ranks.rank, value.shape)
        for name, value in values.items()
    ]
    holders: dict[str, dict[int, tuple[int, torch.Size]]] = {}
    for name, shard, rank, shape in ranks.concatenate(own):
        holders.setdefault(name, {}).setdefault(shard, (rank, shape))
    like = next(iter(values.values()))
    for name, spec in specs.items():
        if name == OUTPUT and architecture.tied:
            continue
        if name not in holders:
            raise RuntimeError(f"no rank holds {name}")
        shards = []
        for _, (rank, shape) in sorted(holders[name].items()):
            if ranks.rank == 0:
                dtype = torch.float32 if spec.in_fp32 else like.dtype
                shards.append(like.new_empty(shape, dtype=dtype) if rank else values[name])
                if rank:
                    _call_up(host, rank)
                    dist.recv(shards[-1], rank)
            elif ranks.rank == rank:
                _call_up(host, rank)
                dist.send(values[name].contiguous(), 0)
        for part, tensor in spec.split_shards(shards).items() if shards else ():
            yield part, tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _call_up(host: Ranks | None, holder: int) -> None:
    if host and host.group:
        signal = [torch.zeros(1)]
        (host.group.recv(signal, 0, 0) if host.rank else host.group.send(signal, holder, 0)).wait()


@torch.no_grad()
def load_torch_dist_weights(model: Model, folder: Path) -> None:
    """Loads from a checkpoint of ours or of Megatron-LM's, in any layout. It leaves the tower."""
    for parameter in local_parameters(model).values():
        parameter.zero_()  # The vocabulary's padding is not stored.
    stored = read_metadata(folder).state_dict_metadata
    # A critic that starts from a policy's checkpoint gets a new head, and has no output layer.
    pieces = [p for p in model_pieces(model) if p.key in stored or value_head.MODULE not in p.key]
    pieces = [piece for piece in pieces if not piece.key.startswith(towers.MODULE)]
    known = set(Topology.of(model).replica.concatenate([piece.key for piece in pieces]))
    known |= {OUTPUT} if chunks_of(model)[0].architecture.has_value_head else set()
    for key in stored:
        if key.startswith(_MODEL_KEYS) and "_extra_state" not in key and key not in known:
            raise InputError(f"{folder} has the tensor {key}, for which the model has no place")
    read_into(pieces, folder)


def weights_fingerprint(model: Model) -> str:
    """Collective. Returns a digest of sums of the weights' bits, which no layout changes."""
    architecture, topology = chunks_of(model)[0].architecture, Topology.of(model)
    specs, sums = parameter_specs(architecture), []
    for name, parameter in local_parameters(model).items():
        if not (name == OUTPUT and architecture.tied):
            halves = parameter.detach().view(torch.int16).flatten()
            shard = 0 if specs[name].axis is None else topology.tp.rank
            sums.append((name, shard, sum(int(chunk.sum()) for chunk in halves.split(2**22))))
    totals = dict.fromkeys(specs, 0)
    for name, _, value in set(topology.everyone.concatenate(sums)):  # Replicas count once.
        totals[name] += value
    return hashlib.sha256(repr(totals).encode()).hexdigest()[:16]
