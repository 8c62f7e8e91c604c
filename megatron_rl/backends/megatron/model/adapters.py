"""Puts an adapter into a model's layers, and freezes all the rest but a critic's head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_rl.backends.frozen import FrozenModel
from megatron_rl.backends.megatron.adapter_places import AdapterPlaces
from megatron_rl.backends.megatron.model.low_rank import LowRank
from megatron_rl.backends.megatron.model.topology import Model, chunks_of
from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.backends.megatron.shards import Box
from megatron_rl.models import value_head
from megatron_rl.models.adapters.adapter import Adapter, Pair, Projection
from megatron_rl.ops.invariant_linear import project
from megatron_rl.ops.invariant_math import sigmoid


def add_adapter(model: Model, adapter: Adapter) -> None:
    """Adds the adapter's matrices, which are zeros until they are initialised or synced."""
    chunks = chunks_of(model)
    architecture, tp = chunks[0].architecture, chunks[0].pg_collection.tp
    specs, places = parameter_specs(architecture), AdapterPlaces(adapter, architecture)
    for chunk in chunks:
        chunk.requires_grad_(False)
        owners = {p: module for module in chunk.modules() for p in module.parameters(recurse=False)}
        for name, weight in local_parameters(chunk).items():
            if name.startswith(value_head.MODULE):
                _mark(weight.requires_grad_(), is_expert=False, is_split=False)
            if (spec := specs[name]).is_vocabulary or weight.requires_grad:
                continue
            boxes = list(spec.boxes(tp.rank(), tp.size(), len(weight)))
            # Every rank has all the pairs, even one of which its own rows need nothing.
            pairs = list(dict.fromkeys(p.pair for p in map(places.of, spec.parts) if p))
            if not pairs:
                continue
            columns = slice(boxes[0].left, boxes[0].left + boxes[0].columns)
            module = LowRank(pairs, _rows(boxes, pairs, places), columns, weight)
            is_split = spec.axis is not None or chunk.config.sequence_parallel
            for parameter in module.parameters():
                _mark(parameter, is_expert=spec.is_expert, is_split=is_split)
            _install(owners[weight], module)
        _add_to_vocabulary(chunk, adapter)
        chunk.adapter = adapter
        chunk.adapters = [module for module in chunk.modules() if isinstance(module, LowRank)]


@torch.no_grad()
def initialise_adapter(model: Model, adapter: Adapter) -> None:
    for module in _modules(model):
        for pair, down, up in zip(module.pairs, module.downs, module.ups, strict=True):
            for parameter, values in zip((down, up), adapter.initial(pair), strict=True):
                parameter.copy_(values)


def adapter_parameters(model: Model) -> dict[str, Tensor]:
    """Returns this rank's adapter matrices, and any value head. Without an adapter, nothing."""
    pairs: dict[str, Tensor] = {
        name: p for module in _modules(model) for name, p in module.named_pairs().items()
    }
    head = getattr(chunks_of(model)[-1], value_head.MODULE, None)
    return pairs | dict(head.named_parameters(value_head.MODULE)) if pairs and head else pairs


def trained_parameters(model: Model) -> dict[str, Tensor]:
    return adapter_parameters(model) or local_parameters(chunks_of(model))


def starting_model(model: Model, adapter: Adapter) -> FrozenModel:
    """Returns the model with its adapter as it is now. Call it before any update."""
    starts = {module: module.copy_pairs() if adapter.stored else None for module in _modules(model)}

    @contextmanager
    def in_use() -> Iterator[None]:
        with ExitStack() as stack:
            for module, pairs in starts.items():
                stack.enter_context(module.using(pairs))
            yield

    return FrozenModel(model, in_use)


def sum_adapter_gradients(model: Model) -> None:
    """Collective over TP. Each rank has the part that its own rows, columns or tokens gave."""
    group = chunks_of(model)[0].pg_collection.tp
    own: list[Any] = list(adapter_parameters(model).values())
    parts = [parameter.main_grad for parameter in own if parameter.has_partial_gradient]
    if parts and group.size() > 1:
        flat = torch.cat([part.flatten() for part in parts])
        dist.all_reduce(flat, group=group)
        for part, total in zip(parts, flat.split([p.numel() for p in parts]), strict=True):
            part.copy_(total.view_as(part))


def take_over_gate(shared: SharedExpertMLP) -> None:
    """Has the shared experts' gate, if there is one, computed with our product and any adapter."""
    if shared.use_shared_expert_gate:
        shared.use_shared_expert_gate = False
        shared.register_forward_hook(_apply_gate)


def _modules(model: Model) -> list[LowRank]:
    return [module for chunk in chunks_of(model) for module in getattr(chunk, "adapters", ())]


def _add_to_vocabulary(chunk: Any, adapter: Adapter) -> None:
    """Tied or not, the embedding and the output layer each have a pair of their own."""
    embedding, head, _ = adapter.vocabulary
    like = next(chunk.decoder.parameters()).new_empty(0, dtype=chunk.config.params_dtype)

    def add(owner: Any, own: Projection, rows: Tensor, *, is_split: bool) -> None:
        owner.lora = LowRank(own.pairs, rows, slice(None), like)
        for parameter in owner.lora.parameters():
            _mark(parameter, is_expert=False, is_split=is_split)

    if chunk.pre_process and (own := adapter.projections.get(embedding)):
        is_split = chunk.config.sequence_parallel
        add(chunk.embedding, own, torch.arange(own.outputs), is_split=is_split)
    if chunk.post_process and (own := adapter.projections.get(head)):
        layer = chunk.output_layer
        rows = layer.shard.first_id + torch.arange(layer.output_size_per_partition)
        add(layer, own, rows.clamp(max=own.outputs), is_split=True)


def _rows(boxes: list[Box], pairs: list[Pair], places: AdapterPlaces) -> Tensor:
    starts, total = {}, 0
    for pair in pairs:
        starts[pair], total = total, total + pair.projection.outputs
    runs = [
        starts[place.pair] + place.rows[box.top : box.top + box.rows]
        if (place := places.of(box.part))
        else torch.full((box.rows,), total)
        for box in boxes
    ]
    return torch.cat(runs)


def _mark(parameter: Any, *, is_expert: bool, is_split: bool) -> None:
    # Megatron sums an expert's gradient over all ranks that hold it, and those include TP's.
    parameter.allreduce, parameter.tensor_model_parallel = not is_expert, is_expert
    parameter.has_partial_gradient = is_split and not is_expert


def _install(owner: Any, module: LowRank) -> None:
    """Our linear layers apply their `lora` themselves. Others do not."""
    owner.lora = module
    if isinstance(owner, Router):
        owner.gating = partial(_adapted_gating, owner.gating, module)
    elif isinstance(owner, SharedExpertMLP):
        take_over_gate(owner)
    elif type(owner) is torch.nn.Linear:  # The vision tower's.
        owner.register_forward_hook(lambda _, inputs, output: module.added_to(output, inputs[0]))


def _adapted_gating(gating: Callable[[Tensor], Tensor], module: LowRank, hidden: Tensor) -> Tensor:
    return module.added_to(gating(hidden), hidden)


def _apply_gate(shared: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    (hidden,) = inputs
    logits = project(hidden, shared.gate_weight)
    if hasattr(shared, "lora"):
        logits = shared.lora.added_to(logits, hidden)
    return output * sigmoid(logits)
