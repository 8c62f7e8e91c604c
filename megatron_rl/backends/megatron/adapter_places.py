"""Which adapter belongs to which rows of the model's plain tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.backends.megatron.parameters import plain_shapes
from megatron_rl.config import LayoutConfig
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter, Pair
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.export import NamedTensors
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import HEAD, IN_TRANSFORMERS
from megatron_rl.models.stored.precision import Precision


class AdapterPlace(NamedTuple):
    pair: Pair
    rows: Tensor  # Of the pair's B: one for each row of the plain tensor.


class AdapterPlaces:
    def __init__(self, adapter: Adapter, architecture: Architecture) -> None:
        self._adapter, self._architecture = adapter, architecture
        self._form = StoredForm(architecture, plain_shapes(architecture), IN_TRANSFORMERS)

    def of(self, part: str) -> AdapterPlace | None:
        if part == HEAD:  # A tied one is no plain tensor.
            weight, block, rows = HEAD, 0, torch.arange(self._architecture.vocab_size)
        else:
            weight, block, rows = self._form.place_of(part)
        if (projection := self._adapter.projections.get(weight)) is None:
            return None
        return AdapterPlace(Pair(projection, block if projection.experts else None), rows)

    def merged(
        self,
        read_plain: Callable[[], NamedTensors],
        pairs: Mapping[str, Tensor],
        trained: torch.dtype,
        precision: Precision,
    ) -> tuple[NamedTensors, torch.dtype]:
        """Returns the weights with the pairs added in fp32, and the precision to round them to."""
        adapted = self.with_pairs(read_plain, pairs)
        dtype = precision.choose(trained, ((old, new) for n, old, new in adapted if self.of(n)))
        return ((part, new) for part, _, new in self.with_pairs(read_plain, pairs)), dtype

    def with_pairs(
        self, read_plain: Callable[[], NamedTensors], pairs: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yields each weight's name, the weight, and the same with its pair added in fp32."""
        for part, base in read_plain():
            yield part, base, self._added(part, base, pairs)
            if self._adapter.unties and part == self._adapter.vocabulary.embedding:
                yield HEAD, base, self._added(HEAD, base.clone(), pairs)

    def _added(self, part: str, base: Tensor, pairs: Mapping[str, Tensor]) -> Tensor:
        if (place := self.of(part)) is None:
            return base
        own = place.pair.projection
        a, b = (pairs[name].to(base.device, torch.float32) for name in place.pair.names)
        factors = (a.t(), b.t()) if own.is_embedding else (b[place.rows], a)
        return base.float().addmm(*factors, alpha=own.scale)


def adapted_layer(weight: str, architecture: Architecture) -> int:
    """The embedding goes with the first layer, and the output layer with the last."""
    if weight.startswith("model.layers."):
        return int(weight.split(".")[2])
    return architecture.layers - 1 if weight == HEAD else 0


def check_adapter(adapter: Adapter, architecture: Architecture, layout: LayoutConfig) -> None:
    for name, own in adapter.projections.items():
        is_end = name in (adapter.vocabulary.embedding, HEAD) and not own.is_parameter
        in_tower = len(architecture.trained_tower.get(name, ())) == 2 and not own.is_embedding
        if not (name.startswith("model.layers.") or is_end or in_tower) or "conv1d" in name:
            raise InputError(
                f"{name} cannot have an adapter; only the layers' projections can, and as "
                "modules the embedding and the output layer"
            )
    adapted = {adapted_layer(name, architecture) for name in adapter.projections}
    for run in (run for runs in layout.stages(architecture.layers) for run in runs):
        if run and adapted.isdisjoint(run):  # The layout's own check refuses an empty stage.
            raise InputError(
                f"the pipeline stage of layers {run[0]} to {run[-1]} has no adapter, and Megatron "
                "needs something to train in each; add --target-modules, or use fewer stages"
            )
