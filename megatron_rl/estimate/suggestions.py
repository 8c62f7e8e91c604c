"""Searches for the least intrusive settings with which a run fits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from megatron_rl.config import Config
from megatron_rl.estimate.changes import Change, Ladder, combined, is_valid, other_layouts, savings
from megatron_rl.estimate.estimator import Estimator
from megatron_rl.estimate.parts import Estimate, Hardware

_MOST_SUGGESTIONS = 3
_COST = attrgetter("cost")


@dataclass(frozen=True)
class Suggestion:
    flags: list[str]  # To add to those that were given.
    world_size: int
    estimate: Estimate


@dataclass(frozen=True)
class Search:
    """`is_accepted` says whether `train` would take these further flags, on so many ranks."""

    estimator: Estimator
    world_size: int
    hardware: Hardware
    is_accepted: Callable[[list[str], int], bool]

    def suggestions(self) -> list[Suggestion]:
        """Returns the cheapest few, leaving out any that only adds flags to another."""
        found: list[Change] = []
        for layout in sorted(self._layouts(), key=_COST):
            if len(found) == _MOST_SUGGESTIONS and layout.cost >= found[-1].cost:
                break
            if any(layout.includes(other) for other in found):
                continue
            for change in self._fitting(layout):
                if self._is_worth_adding(change, found):
                    found = [other for other in found if not other.includes(change)]
                    found = sorted([*found, change], key=_COST)[:_MOST_SUGGESTIONS]
        return [Suggestion(c.flags, self._ranks(c), self._estimate(c)) for c in found]

    def _is_worth_adding(self, change: Change, found: list[Change]) -> bool:
        if len(found) == _MOST_SUGGESTIONS and change.cost >= found[-1].cost:
            return False
        is_new = not any(change.includes(other) for other in found)
        return is_new and self.is_accepted(change.flags, self._ranks(change))

    def _layouts(self) -> Iterator[Change]:
        yield Change()
        if not self.hardware.is_cpu:  # On a CPU, more ranks share the same memory.
            yield from other_layouts(self.estimator, self.world_size)

    def _fitting(self, layout: Change) -> Iterator[Change]:
        """Yields the savings that make this layout fit. For the user's layout, also single ones."""
        config, ranks = self._config(layout), self._ranks(layout)
        ladders = savings(self.estimator, config, ranks, self.hardware)
        utmost = combined(layout, *(ladder[-1] for ladder in ladders))
        if self._is_hopeless(utmost) or not is_valid(self.estimator, config.spec, ranks):
            return
        if self._fits(utmost):
            alone = [self._mildest(ladder, layout) for ladder in ladders if not layout.cost]
            yield from sorted((rung for rung in alone if rung), key=_COST)
            yield self._trimmed(layout, ladders)

    def _trimmed(self, layout: Change, ladders: list[Ladder]) -> Change:
        """Starts with every saving, and gives up what it can of each, the dearest first."""
        ladders = sorted(ladders, key=lambda ladder: -ladder[0].cost)
        chosen = [ladder[-1] for ladder in ladders]
        for place, ladder in enumerate(ladders):
            others = combined(layout, *chosen[:place], *chosen[place + 1 :])
            chosen[place] = self._mildest([Change(), *ladder], others) or chosen[place]
        return combined(layout, *reversed(chosen))

    def _mildest(self, ladder: Ladder, others: Change) -> Change | None:
        return next((rung for rung in ladder if self._fits(combined(others, rung))), None)

    def _fits(self, change: Change) -> bool:
        return not self._is_hopeless(change) and self._estimate(change).fits

    def _is_hopeless(self, change: Change) -> bool:
        spec = self._config(change).spec
        return self.estimator.least_bytes(spec, self._ranks(change)) > self.hardware.usable

    def _estimate(self, change: Change) -> Estimate:
        return self.estimator.estimate(self._config(change), self._ranks(change), self.hardware)

    def _config(self, change: Change) -> Config:
        return self.estimator.plan.config.changed(**change.settings)

    def _ranks(self, change: Change) -> int:
        return self.world_size * change.ranks_factor
