"""The trainer's experts as grouped products, where there is no Transformer Engine.

Megatron's own layer loops over the experts, reads their counts back, and sums a token's experts
in bf16 with atomics. Its router still chooses here, and its modules still own the parameters, so
checkpoints, exports and weight sync see no difference.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from megatron_rl.backends.megatron.model.topology import Model, chunks_of
from megatron_rl.models.layer_specs import CLAMPED_GATE_SLOPE, Experts
from megatron_rl.ops.grouped_linear import grouped_linear
from megatron_rl.ops.permute import permute, sort_by_group, unpermute
from megatron_rl.ops.rowwise import swiglu


def group_experts(model: Model) -> None:
    """Replaces the forward of each layer's mixture. An adapter may be added before or after."""
    for chunk in chunks_of(model):
        spec, group = chunk.architecture.experts, chunk.pg_collection.ep
        for layer in chunk.decoder.layers:
            if hasattr(layer.mlp, "router"):
                layer.mlp.forward = partial(_mixture, layer.mlp, spec, group)


def _mixture(mlp: Any, spec: Experts, group: Any, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
    all_shares, is_chosen = mlp.router(hidden)
    # Not by the shares, since that of a replayed choice may be 0.
    chosen = is_chosen.int().topk(spec.top_k, sorted=False).indices.sort().values
    by_expert, bounds = sort_by_group(chosen, spec.count)
    rows = permute(hidden.flatten(0, 1), by_expert)
    shares = permute(all_shares.gather(1, chosen).view(-1, 1), by_expert.of_copies())
    experts = mlp.experts.local_experts
    if group.size() == 1:
        rows = _run_experts(experts, spec, rows, shares, bounds)
    else:
        rows = _run_on_their_ranks(experts, spec, rows, shares, bounds, group)
    output = unpermute(rows, by_expert).view_as(hidden)
    return output + mlp.shared_experts(hidden) if mlp.use_shared_expert else output, None


def _run_on_their_ranks(
    experts: Sequence[Any], spec: Experts, rows: Tensor, shares: Tensor, bounds: Tensor, group: Any
) -> Tensor:
    """Collective over EP. Takes rows sorted by all the experts, and returns them in that order."""
    sent = bounds.diff()
    received = torch.empty_like(sent)  # For each rank, the rows for each of this rank's experts.
    dist.all_to_all_single(received, sent, group=group)
    # The layer's only host sync: the all-to-all takes its sizes as a list.
    sends, receives = torch.stack([sent, received]).view(2, group.size(), -1).sum(2).tolist()
    rows, shares = (all_to_all(group, own, receives, sends) for own in (rows, shares))

    numbers = torch.arange(len(rows), device=rows.device)
    own_experts = torch.searchsorted(received.cumsum(0), numbers, right=True) % len(experts)
    by_expert, bounds = sort_by_group(own_experts[:, None], len(experts))
    rows, shares = permute(rows, by_expert), permute(shares, by_expert)
    rows = unpermute(_run_experts(experts, spec, rows, shares, bounds), by_expert)
    return all_to_all(group, rows, sends, receives)


def _run_experts(
    experts: Sequence[Any], spec: Experts, rows: Tensor, shares: Tensor, bounds: Tensor
) -> Tensor:
    """The shares go in before the second product, so that backward need not keep its result."""
    firsts, seconds = [own.linear_fc1 for own in experts], [own.linear_fc2 for own in experts]
    inner = _project(firsts, rows, bounds, is_interleaved=spec.stored_transposed)
    if spec.bias:
        inner += grouped_linear(rows.new_ones(len(rows), 1), [own.bias for own in firsts], bounds)
    inner = _clamped_glu(inner, spec.clamp) if spec.clamp else swiglu(inner, spec.gelu)
    output = _project(seconds, (inner * shares).to(rows.dtype), bounds)
    if spec.bias:
        output += grouped_linear(shares.to(rows.dtype), [own.bias for own in seconds], bounds)
    return output


def _project(
    linears: Sequence[Any], rows: Tensor, bounds: Tensor, *, is_interleaved: bool = False
) -> Tensor:
    """`is_interleaved` says that an adapter has the gate's and the value's rows in turns."""
    _await_parameters(linears)
    output = grouped_linear(rows, [linear.weight for linear in linears], bounds)
    if linears[0].adapter is None:
        return output
    # transformers stacks a layer's experts in one tensor, so they all have one pair, and alike.
    adapters = [linear.adapter for linear in linears]
    (pair,) = adapters[0].pairs
    _await_parameters(adapters)
    low = grouped_linear(rows, [own.downs[0] for own in adapters], bounds)
    gain = grouped_linear(low, [own.ups[0] for own in adapters], bounds)
    if is_interleaved:
        gain = gain.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1)
    return output.add_(gain, alpha=pair.projection.scale)


def _await_parameters(modules: Sequence[torch.nn.Module]) -> None:
    """DDP waits for an overlapped gather in a module's pre-hook, and these are never called."""
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            hook(module, ())


def _clamped_glu(x: Tensor, limit: float) -> Tensor:
    gate, value = x.chunk(2, dim=1)
    gate = gate.clamp(max=limit)
    return gate * (gate * CLAMPED_GATE_SLOPE).sigmoid() * (value.clamp(-limit, limit) + 1)
