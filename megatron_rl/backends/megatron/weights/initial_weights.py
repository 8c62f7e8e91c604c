"""The weights that a run starts from."""

import hashlib
from pathlib import Path

import torch

from megatron_rl.backends.megatron.model.chunks import Model
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.parameters import OUTPUT, local_parameters, parameter_specs
from megatron_rl.backends.megatron.state.checkpoint_io import read_into
from megatron_rl.backends.megatron.state.sharded_state import model_pieces
from megatron_rl.checkpoint.dcp_io import read_metadata
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.")


@torch.no_grad()
def load_torch_dist_weights(model: Model, folder: Path, topology: Topology) -> None:
    """Loads from a checkpoint of ours or of Megatron-LM's, in any layout."""
    for parameter in local_parameters(model).values():
        parameter.zero_()  # The vocabulary's padding is not stored.
    pieces = model_pieces(model)
    known = set(topology.replica.concatenate([piece.key for piece in pieces]))
    for key in read_metadata(folder).state_dict_metadata:
        if key.startswith(_MODEL_KEYS) and "_extra_state" not in key and key not in known:
            raise InputError(f"{folder} has the tensor {key}, for which the model has no place")
    read_into(pieces, folder)


def weights_fingerprint(model: Model, architecture: Architecture, topology: Topology) -> str:
    """Collective. From sums of bit patterns, which are the same in every layout."""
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
