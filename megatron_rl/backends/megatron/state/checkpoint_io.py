"""Writes and reads pieces through Megatron's `dist_checkpointing`, in its torch_dist format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies import torch as torch_dist

from megatron_rl.checkpoint.dcp_io import plain_errors, read_metadata, write_tensors
from megatron_rl.errors import InputError
from megatron_rl.runtime.ranks import Ranks


class _DeferredSave(torch_dist.TorchDistSaveShardedStrategy):
    """Leaves the writing to its caller, on torch's own writer.

    Megatron's forks processes in 0.16, which outlive a kill with the run's lock, and needs
    nvidia-resiliency-ext for a background save in later releases.
    """

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> SimpleNamespace:
        by_key, _, _ = torch_dist._replace_state_dict_keys_with_sharded_keys(
            sharded_state_dict, True
        )
        state = torch_dist.mcore_to_pyt_state_dict(by_key, False)
        return SimpleNamespace(state=state, finalize_fns=[])


def prepare_write(
    pieces: Sequence[ShardedTensor], common: dict[str, Any], folder: Path, ranks: Ranks, copy: bool
) -> Callable[[], None]:
    """Collective, as is the call returned. With `copy`, that call may run during training."""
    own = [piece for piece in pieces if is_main_replica(piece.replica_id)]
    if copy:
        own = [replace(piece, data=piece.data.to("cpu", copy=True)) for piece in own]
    strategy = _DeferredSave("torch_dist", 1)
    request = dist_checkpointing.save(
        {**common, "pieces": dict(enumerate(own))},
        str(folder),
        strategy,
        # torch checks that the pieces tile each tensor; Megatron's check is for regular grids only.
        validate_access_integrity=False,
        async_sharded_save=True,
    )
    # The request's finalizer would write this too, but then wait in a barrier of the default
    # group, which the main thread may be stuck in while another saves.
    if ranks.rank == 0:
        save_config(CheckpointingConfig(strategy.backend, strategy.version), str(folder))

    planner = torch_dist.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    return lambda: write_tensors(request.state, folder, ranks, planner)


def read_into(pieces: Sequence[ShardedTensor], folder: Path) -> None:
    """Collective. Reads tensors alone, since the rest of a checkpoint is pickles."""
    stored = read_metadata(folder).state_dict_metadata  # Megatron unpickles it again, unguarded.
    for piece in pieces:
        if not isinstance(entry := stored.get(piece.key), dcp.TensorStorageMetadata):
            raise InputError(f"{folder} lacks the tensor {piece.key}")
        found, wanted = tuple(entry.size), piece.global_shape
        is_padded = piece.allow_shape_mismatch and found[1:] == wanted[1:] and found[0] > wanted[0]
        if found != wanted and not is_padded:
            raise InputError(
                f"{folder}: {piece.key} has the shape {found}, not the model's {wanted}"
            )
    try:
        with plain_errors():
            torch_dist.TorchDistLoadShardedStrategy().load(dict(enumerate(pieces)), folder)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot read the tensors in {folder}: {cause}") from None
