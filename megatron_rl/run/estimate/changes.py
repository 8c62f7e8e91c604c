"""A change to a run's settings, as flags and as a new config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_rl.config import Config
from megatron_rl.config.settings import Section, flag_name


@dataclass(frozen=True)
class Change:
    """`cost` ranks changes by how much they intrude: 1 is next to free, and 10 is slow or dear."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    cost: float = 0
    ranks_factor: int = 1

    @property
    def flags(self) -> list[str]:
        words = []
        for name, value in self.settings.items():
            words += [flag_name(name)] if value is True else [flag_name(name), str(value)]
        return words

    def includes(self, other: "Change") -> bool:
        """Whether this changes every setting that the other does, and on as many ranks."""
        return other.settings.keys() <= self.settings.keys() and (
            other.ranks_factor <= self.ranks_factor and other.cost <= self.cost
        )

    def applied_to(self, config: Config) -> Config:
        left = dict(self.settings)
        sections: dict[str, Any] = {}
        for name, section in vars(config).items() if left else ():
            if isinstance(section, Section) and (own := left.keys() & set(section.names())):
                sections[name] = replace(section, **{key: left.pop(key) for key in own})
        return replace(config, **sections, megatron={**config.megatron, **left})


Ladder = Sequence[Change]  # Ever stronger values of one setting.


def joined(*changes: Change) -> Change:
    return Change(
        {name: value for change in changes for name, value in change.settings.items()},
        sum(change.cost for change in changes),
        math.prod(change.ranks_factor for change in changes),
    )
