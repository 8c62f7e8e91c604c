"""A rank's live tensors, described as pieces of whole tensors for Megatron's checkpointing.

Keys and offsets are the model's own. The pieces are views, so nothing is gathered to save them,
and loading fills them in place. (Megatron's reshardable format gathers the distributed
optimizer's whole state over DP, and its restore shares one step counter among all parameters.)
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor

from megatron_rl.backends.megatron.model.adapters import trained_parameters
from megatron_rl.backends.megatron.model.topology import Model, chunks_of
from megatron_rl.backends.megatron.parameters import EMBEDDING, OUTPUT, local_parameters
from megatron_rl.backends.megatron.weights.blocks import adapter_pieces
from megatron_rl.config import OptimizerSettings
from megatron_rl.runtime.ranks import Ranks

VOCABULARY_KEYS = (EMBEDDING, OUTPUT)
_GROUP_SETTINGS = ("betas", "eps", "momentum", "weight_decay", "wd_mult", "max_lr", "min_lr")


def model_pieces(model: Model) -> list[ShardedTensor]:
    return [
        piece
        for parameter, blocks in _blocks(model).items()
        for piece in _pieces(blocks, parameter.detach().view(-1), 0, model)
    ]


def optimizer_pieces(model: Model, optimizer: MegatronOptimizer) -> list[ShardedTensor]:
    blocks, pieces = _blocks(model), []
    for part in optimizer.chained_optimizers:
        is_sharded = isinstance(part, DistributedOptimizer)
        states = {p: inner.state[p] for inner in _updaters(part) for p in _updated_by(inner)}
        for parameter, start, master in _masters(part, model):
            tensors = {} if parameter.dtype == torch.float32 else {"fp32_param": master}
            tensors |= {name: states[master][name] for name in _moments(part)}
            for name, tensor in tensors.items():
                for piece in _pieces(blocks[parameter], tensor.detach().view(-1), start, model):
                    # Where DP ranks hold different parts, none is another's replica.
                    replica = (*piece.replica_id[:-1], 0) if is_sharded else piece.replica_id
                    key = f"optimizer.state.{name}.{piece.key}"
                    pieces.append(replace(piece, key=key, replica_id=replica))
    return pieces


def set_optimizer_step(optimizer: MegatronOptimizer, step: int) -> None:
    """Also creates the moments, which an optimizer has only after its first update."""
    for part in optimizer.chained_optimizers:
        if part.config.use_precision_aware_optimizer and not part.config.optimizer_cpu_offload:
            continue  # It lays out its state itself, and is refused where there are checkpoints.
        for group in part.optimizer.param_groups:
            group.pop("step", None)  # The hybrid optimizer would impose it on those within.
        for inner in _updaters(part):
            for master in _updated_by(inner):
                state = inner.state[master]
                state |= {n: torch.zeros_like(master) for n in _moments(part) if n not in state}
                if isinstance(inner, torch.optim.AdamW):
                    state["step"] = torch.tensor(float(step), device=master.device)
            if part.config.optimizer == "adam" and not isinstance(inner, torch.optim.AdamW):
                for group in inner.param_groups:  # Transformer Engine and Apex count by group.
                    group["step"] = step


def read_optimizer_step(optimizer: MegatronOptimizer) -> int | None:
    """None for an optimizer that counts nothing."""
    counters = (
        counter
        for part in optimizer.chained_optimizers
        for inner in _updaters(part)
        for counter in (*inner.state.values(), *(g for g in inner.param_groups if g["params"]))
    )
    return next((int(counter["step"]) for counter in counters if "step" in counter), None)


def refresh_fp32_copies(model: Model, optimizer: MegatronOptimizer) -> None:
    """An fp32 parameter has no stored master, but the offload updates a host copy of it."""
    for part in optimizer.chained_optimizers:
        for parameter, start, master in _masters(part, model):
            if part.config.optimizer_cpu_offload and parameter.dtype == torch.float32:
                master.data.copy_(parameter.data.view(-1)[start : start + master.numel()])


def describe_optimizer(model: Model, optimizer: MegatronOptimizer, ranks: Ranks) -> dict[str, Any]:
    """Collective. From the live object, not from the flags that were meant to build it."""
    blocks, own = _blocks(model), set()
    for part in optimizer.chained_optimizers:
        groups = {_master_of(p, part): g for g in part.optimizer.param_groups for p in g["params"]}
        for parameter, _, master in _masters(part, model):
            settings = {k: groups[master][k] for k in _GROUP_SETTINGS if k in groups[master]}
            own.add((json.dumps(settings), blocks[parameter][0].key))
    # Groups with equal settings count as one, since layouts cut them up differently.
    members: dict[str, list[str]] = {}
    for settings_text, key in sorted(set(ranks.concatenate(list(own)))):
        members.setdefault(settings_text, []).append(key)
    outer = optimizer.chained_optimizers[0].optimizer
    updaters = [inner for part in optimizer.chained_optimizers for inner in _updaters(part)]
    return {
        "kind": optimizer.config.optimizer,
        "class": f"{type(outer).__module__}.{type(outer).__name__}",
        "decoupled_weight_decay": all(
            isinstance(inner, torch.optim.AdamW) or getattr(inner, "adam_w_mode", False)
            for inner in updaters
        ),
        "amsgrad": any(group.get("amsgrad") for inner in updaters for group in inner.param_groups),
        "step": read_optimizer_step(optimizer),
        "groups": [json.loads(text) | {"keys": keys} for text, keys in reversed(members.items())],
    }


def rng_states() -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state(), **get_cuda_rng_tracker().get_states()}
    if torch.cuda.is_available():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def rng_pieces(states: dict[str, Tensor], rank: int, world_size: int) -> list[ShardedTensor]:
    """Returns copies of the random states, with a row for each rank."""
    return [
        ShardedTensor.from_rank_offsets(
            f"rng_state.{name}", state[None].clone(), (0, rank, world_size)
        )
        for name, state in states.items()
    ]


def set_rng_states(pieces: list[ShardedTensor]) -> None:
    states = {piece.key.removeprefix("rng_state."): piece.data[0].clone() for piece in pieces}
    torch.set_rng_state(states.pop("cpu"))
    if "cuda" in states:
        torch.cuda.set_rng_state(states.pop("cuda"))
    get_cuda_rng_tracker().set_states(states)


def flat_to_boxes(start: int, stop: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """Cuts a flat range of a matrix into at most three boxes: row, column, rows, columns."""
    while start < stop:
        row, column = divmod(start, width)
        rows = 1 if column else max((stop - start) // width, 1)
        columns = min(width - column, stop - start)
        yield row, column, rows, columns
        start += rows * columns


def _moments(part: MegatronOptimizer) -> tuple[str, ...]:
    config = part.config
    return OptimizerSettings(optimizer=config.optimizer, sgd_momentum=config.sgd_momentum).moments


def _updaters(part: MegatronOptimizer) -> list[torch.optim.Optimizer]:
    """The hybrid optimizer delegates its updates to optimizers on the host and on the device."""
    outer = part.optimizer
    return outer.sub_optimizers if isinstance(outer, HybridDeviceOptimizer) else [outer]


def _updated_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _master_of(listed: Tensor, part: MegatronOptimizer) -> Tensor:
    """The hybrid optimizer's groups list the model's shards. Other optimizers' list masters."""
    is_hybrid = isinstance(part.optimizer, HybridDeviceOptimizer)
    return part.optimizer.param_to_inner_param[listed] if is_hybrid else listed


def _masters(part: MegatronOptimizer, model: Model) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Yields each parameter that this rank updates, its part's start, and that part in fp32."""
    if not isinstance(part, DistributedOptimizer):
        updated = set(_updated_by(part.optimizer))
        masters = ((p, 0, getattr(p, "main_param", p)) for p in trained_parameters(model).values())
        yield from (entry for entry in masters if entry[2] in updated)
        return
    # A group lists its fp32 parameters first, which Megatron's own index map overlooks.
    groups = zip(part.model_fp32_groups, part.model_float16_groups, strict=True)
    parameters = [parameter for wide, narrow in groups for parameter in (*wide, *narrow)]
    for parameter, listed in zip(parameters, _updated_by(part.optimizer), strict=True):
        start = part._get_model_param_range_map(parameter)["param"].start
        yield parameter, start, _master_of(listed, part)


def _blocks(model: Model) -> dict[Tensor, list[ShardedTensor]]:
    """Each parameter as runs of rows: one, or two for the MLP's gate and up.

    Of a model with an adapter, only the adapter is state.
    """
    if pairs := adapter_pieces(model):
        return {parameter: [piece] for parameter, piece in pairs.items()}
    parameters = {p.data_ptr(): p for p in local_parameters(model).values()}
    entries = [
        entry
        for chunk in chunks_of(model)
        for entry in chunk.sharded_state_dict(
            metadata={"dp_cp_group": chunk.pg_collection.dp_cp}
        ).values()
    ]
    blocks: dict[Tensor, list[ShardedTensor]] = {
        parameters[entry.data.data_ptr()]: (
            entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        )
        for entry in entries
        if isinstance(entry, ShardedTensor | ShardedTensorFactory) and entry.data.numel()
    }
    if len(blocks) != len(parameters):
        raise RuntimeError("Megatron's sharded state dict leaves out a parameter")
    return blocks


def _pieces(
    blocks: list[ShardedTensor], flat: Tensor, start: int, model: Model
) -> Iterator[ShardedTensor]:
    """`flat` holds a parameter's elements from `start` on. Padding rows are left out."""
    first = 0
    for block in blocks:
        lead, whole = block.prepend_axis_num, list(block.global_shape)
        rows, width = block.local_shape[0], block.data[0].numel()
        if block.key in VOCABULARY_KEYS:
            whole[0] = chunks_of(model)[0].architecture.vocab_size
            rows = min(rows, whole[0] - block.global_offset[0])
        at, stop = max(start, first), min(start + len(flat), first + rows * width)
        for row, column, height, columns in flat_to_boxes(at - first, stop - first, width):
            shape = (*[1] * lead, height, columns)[: len(whole)]
            shift = (*[0] * lead, row, column)
            yield ShardedTensor(
                key=block.key,
                data=flat[at - start : at - start + height * columns].view(shape),
                dtype=flat.dtype,
                local_shape=shape,
                global_shape=tuple(whole),
                global_offset=tuple(
                    a + b for a, b in zip(block.global_offset, shift, strict=False)
                ),
                axis_fragmentations=None,
                replica_id=block.replica_id,
                allow_shape_mismatch=block.key in VOCABULARY_KEYS,
            )
            at += height * columns
        first += block.data.numel()
