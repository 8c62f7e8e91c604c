"""Records the experts that Megatron's routers choose, or has them take the generator's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends.reports import Report


@dataclass
class Routing:
    """Of one forward pass, for the tokens that this rank routes."""

    forced: Tensor | None = None  # [tokens, layers, top k]; -1 leaves the choice to the router.
    chosen: dict[int, Tensor] = field(default_factory=dict)  # The routers' own, by layer.

    def table(self) -> Tensor:
        """Returns what this stage chose, as [tokens, its layers, top k], in rising order."""
        chosen = torch.stack(list(self.chosen.values()), dim=1)
        return chosen.sort().values.to(torch.int16)

    def report(self) -> Report:
        """Counts the forced routes, one a token and layer, that the router would not take."""
        if self.forced is None:
            return Report()
        forced = self.forced[:, list(self.chosen)].cpu()
        is_known = forced[:, :, 0] >= 0
        differs = (forced.sort().values != self.table().cpu()).any(dim=2)
        name = "routing_disagreement"
        return Report({}, {name: float((differs & is_known).sum())}, {name: float(is_known.sum())})


class RouterHook:
    """Takes the place of Megatron's `RouterReplay`, whose queues are global and assume an order.

    Here the routes come with the layer's own arguments, so recompute and any schedule keep them.
    """

    def __init__(self, layer: Any) -> None:
        self._number = layer.layer_number - 1
        self._routing: Routing | None = None
        layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
        layer.mlp.router.router_replay = self

    def _before_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._routing = kwargs["packed_seq_params"].routing

    def get_replay_topk(
        self, scores: Tensor, count: int, groups: Any, group_count: Any, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        _, experts = choose(scores, count, groups, group_count)
        if routing := self._routing:
            routing.chosen[self._number] = experts
            if routing.forced is not None:
                forced = routing.forced[:, self._number].long()
                experts = torch.where(forced < 0, experts, forced)
        return scores.gather(1, experts), experts
