"""Records the experts that Megatron's routers choose, or has them take the generator's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import LossReport
from megatron_rl.models.layer_specs import Experts


@dataclass
class Routing:
    """The experts that this rank's tokens take in one forward pass. A dense layer's are -1."""

    forced: Tensor | None = None  # [tokens, layers, top k]; -1 leaves the choice to the router.
    chosen: dict[int, Tensor] = field(default_factory=dict)  # The routers' own, by layer.

    def table(self) -> Tensor:
        """Returns what this stage chose, as [tokens, its layers, top k], in rising order."""
        chosen = torch.stack(list(self.chosen.values()), dim=1)
        return chosen.sort().values.to(torch.int16)

    def report(self) -> LossReport:
        """Counts the forced routes, one a token and layer, that the router would not take."""
        if self.forced is None:
            return LossReport()
        forced, chosen = self.forced[:, list(self.chosen)].cpu(), self.table().cpu()
        is_known = (forced[:, :, 0] >= 0) & (chosen[:, :, 0] >= 0)
        differs = (forced.sort().values != chosen).any(dim=2)
        name = "routing_disagreement"
        return LossReport(
            {}, {name: float((differs & is_known).sum())}, {name: float(is_known.sum())}
        )


class RouterHook:
    """Takes the place of Megatron's `RouterReplay`, whose queues are global and assume an order.

    Here the routes come with the layer's own arguments, so recompute and any schedule keep them.
    """

    def __init__(self, layer: Any, experts: Experts, *, is_dense: bool) -> None:
        self._number, self._experts = layer.layer_number - 1, experts
        self._routing: Routing | None = None
        if is_dense:
            layer.register_forward_hook(self._after_dense_layer, with_kwargs=True)
        else:
            layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
            layer.mlp.router.router_replay = self

    def _before_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._routing = kwargs["packed_seq_params"].routing

    def _after_dense_layer(self, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        if routing := kwargs["packed_seq_params"].routing:
            shape = len(output[0]), self._experts.top_k
            routing.chosen[self._number] = output[0].new_full(shape, -1, dtype=torch.int64)

    def get_replay_topk(
        self, scores: Tensor, count: int, groups: Any, group_count: Any, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        limits = self._experts.groups
        _, experts = choose(_within_best_groups(scores, *limits) if limits else scores, count)
        if routing := self._routing:
            routing.chosen[self._number] = experts
            if routing.forced is not None:
                forced = routing.forced[:, self._number].long()
                experts = torch.where(forced < 0, experts, forced)
        return scores.gather(1, experts), experts


def _within_best_groups(scores: Tensor, groups: int, used: int) -> Tensor:
    """A group counts by its two best scores. Megatron takes `top_k // used` of them instead."""
    by_group = scores.detach().view(len(scores), groups, -1)
    worth = by_group.topk(2, dim=2).values.sum(dim=2)
    penalty = torch.full_like(worth, -torch.inf).scatter(1, worth.topk(used, dim=1).indices, 0.0)
    return (by_group + penalty[:, :, None]).view_as(scores)
