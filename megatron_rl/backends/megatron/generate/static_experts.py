"""The generator's experts as one grouped product with static shapes, which a graph can hold.

Megatron's router still chooses. Its dispatcher is passed over, since that reads each expert's count
of tokens back to the host. Under EP, every rank sees all the tokens and adds its own experts' part.
"""

from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.parameters import local_parameters
from megatron_rl.ops.selector import kernels_for
from megatron_rl.runtime.ranks import ordered_reduce_scatter


class StaticExperts:
    def __init__(self, model: PolicyModel, topology: Topology, kernels: Any) -> None:
        self.rows = 0  # The most tokens that any rank has in this pass.
        self._model, self._group, self._kernels = model, topology.groups.ep, kernels
        self._weights: dict[Any, Any] = {}
        self._layers = [layer for layer in model.decoder.layers if hasattr(layer.mlp, "router")]
        for layer in self._layers:
            layer.mlp.forward = partial(self._forward, layer.mlp)

    @classmethod
    def where_possible(cls, model: PolicyModel, topology: Topology) -> "StaticExperts | None":
        kernels = kernels_for("experts", next(model.parameters()))
        return cls(model, topology, kernels) if kernels and model.architecture.experts else None

    def find_weights(self) -> None:
        """Call it before the first pass, and whenever the weights have moved."""
        parameters, spec = local_parameters(self._model), self._model.architecture.experts
        assert spec
        names = ["linear_fc1.weight", "linear_fc2.weight"]
        names += ["linear_fc1.bias", "linear_fc2.bias"] * spec.bias
        for layer in self._layers:
            prefix = f"decoder.layers.{layer.layer_number - 1}.mlp.experts"
            own = layer.mlp.local_expert_indices
            tensors = ([parameters[f"{prefix}.{n}.{name}"].data for n in own] for name in names)
            factors = {}
            for kind, name in (("gate_up", "linear_fc1"), ("down", "linear_fc2")):
                linears = (getattr(expert, name) for expert in layer.mlp.experts.local_experts)
                lasting = [own.adapter.lasting for own in linears if own.adapter is not None]
                factors[f"{kind}_factors"] = lasting or None
            weights = self._kernels.ExpertWeights(
                *tensors, clamp=spec.clamp, gelu=spec.gelu, **factors
            )
            self._weights[layer.mlp] = weights

    def _forward(self, mlp: Any, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        shares, is_chosen = mlp.router(hidden)
        if hasattr(mlp.router, "expert_scales"):  # One below 0 would rank its expert last.
            shares = shares.where(is_chosen, -torch.inf)
        shares, experts = shares.float().topk(mlp.config.moe_router_topk)
        tokens = hidden[:, 0]
        if self._group.size() > 1:
            # Counted from 1, so that the zeros of the padding choose no expert.
            choices = torch.stack([shares, experts + 1.0], dim=1)
            tokens, choices = self._from_all_ranks(tokens), self._from_all_ranks(choices)
            shares, experts = choices[:, 0].contiguous(), choices[:, 1].long() - 1
        first = mlp.local_expert_indices[0]
        output = self._kernels.grouped_experts(tokens, experts, shares, self._weights[mlp], first)
        if self._group.size() > 1:
            output = ordered_reduce_scatter(self._group, output.unflatten(0, (-1, self.rows)))
        output = output[: len(hidden), None].to(hidden.dtype)
        return output + mlp.shared_experts(hidden) if mlp.use_shared_expert else output, None

    def _from_all_ranks(self, tensor: Tensor) -> Tensor:
        padded = pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, self.rows - len(tensor)))
        return gather_from_sequence_parallel_region(padded, group=self._group)
