"""Which adapter belongs to which rows of the model's plain tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from megatron_rl.backends.megatron.parameters import parameter_specs
from megatron_rl.config import LayoutConfig
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter, Pair
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import IN_TRANSFORMERS


class Place(NamedTuple):
    pair: Pair
    rows: Tensor  # Of the pair's B: one for each row of the plain tensor.


class AdapterPlaces:
    def __init__(self, adapter: Adapter, architecture: Architecture) -> None:
        specs = parameter_specs(architecture).values()
        plain = {name: shape for spec in specs for name, shape in spec.parts.items()}
        self._adapter, self._form = adapter, StoredForm(architecture, plain, IN_TRANSFORMERS)

    def of(self, part: str) -> Place | None:
        weight, block, rows = self._form.place_of(part)
        if (projection := self._adapter.projections.get(weight)) is None:
            return None
        return Place(Pair(projection, block if projection.experts else None), rows)

    def merged(
        self, plain: Iterable[tuple[str, Tensor]], tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Adds the adapter's `tensors` to the weights in fp32, and rounds once."""
        for part, weight in plain:
            if place := self.of(part):
                a, b = (tensors[name].float() for name in place.pair.names)
                scale = place.pair.projection.scale
                weight = weight.float().addmm(b[place.rows], a, alpha=scale).to(weight.dtype)
            yield part, weight


def check_adapter(adapter: Adapter, architecture: Architecture, layout: LayoutConfig) -> None:
    for name in adapter.projections:
        if not name.startswith("model.layers.") or "conv1d" in name:
            raise InputError(f"{name} cannot have an adapter; only the layers' projections can")
    adapted = {int(name.split(".")[2]) for name in adapter.projections}
    for run in (run for runs in layout.stages(architecture.layers) for run in runs):
        if run and adapted.isdisjoint(run):  # The layout's own check refuses an empty stage.
            raise InputError(
                f"the pipeline stage of layers {run[0]} to {run[-1]} has no adapter, and Megatron "
                "needs something to train in each; add --target-modules, or use fewer stages"
            )
