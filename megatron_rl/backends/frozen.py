"""Where a run's other models come from, and those that never train: the reference and teacher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import LOG_PROB
from megatron_rl.backends.protocols import TokenScorer
from megatron_rl.batch.packing import MicroBatchPlan
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.source import ModelSource


@dataclass(frozen=True)
class ModelOrigin:
    """The weights are a torch_dist checkpoint's if there is one, and else the source's own."""

    source: ModelSource
    checkpoint: Path | None = None


@dataclass(frozen=True)
class CriticOrigin:
    """Without a `model`, it is the policy's initial one, whose weights an adapter then shares."""

    model: ModelOrigin | None
    adapter: Adapter | None
    first_step: int = 0  # It may join a run, and its schedule then spans the rest.

    @property
    def shares_base(self) -> bool:
        return self.model is None and self.adapter is not None


@dataclass(frozen=True)
class FrozenModel:
    """`model` scores only inside `in_use()`."""

    model: Any
    in_use: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of(cls, model: torch.nn.Module, *, offloaded: bool) -> "FrozenModel":
        return cls(model, _HostCopy(model).on_device) if offloaded else cls(model)


def score_ends_as_one(
    frozen: TokenScorer,
    policy: TokenScorer,
    plans: Sequence[MicroBatchPlan],
    end_ids: tuple[int, ...],
) -> Tensor | None:
    """Collective. Returns the frozen model's column, as if it chose among the ends as the policy.

    At an end token, the two log-probabilities then differ as the models' chances of ending do.
    """
    asked = [replace(plan, end_ids=end_ids) for plan in plans]
    theirs, ours = (scorer(asked, [LOG_PROB]).get(LOG_PROB) for scorer in (frozen, policy))
    if theirs is None or ours is None:
        return None
    tokens = torch.from_numpy(plans[0].batch.trained_ids()).to(theirs.device)
    which_end = tokens[:, None] == tokens.new_tensor(end_ids)
    is_end = which_end.any(dim=1)
    of_an_end = is_end.repeat_interleave(torch.where(is_end, len(end_ids), 1))
    their_ends, our_ends = (scores[of_an_end].view(-1, len(end_ids)) for scores in (theirs, ours))
    column = theirs.new_empty(len(tokens))
    column[~is_end] = theirs[~of_an_end]
    column[is_end] = their_ends.logsumexp(dim=1) + our_ends.log_softmax(dim=1)[which_end[is_end]]
    return column


class _HostCopy:
    """Keeps a model's weights in host memory. They never change, so nothing is copied back."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._copies = {
            weight: torch.empty_like(weight, device="cpu", pin_memory=weight.is_cuda).copy_(weight)
            for weight in model.requires_grad_(False).parameters()
        }
        self._free_device()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        for weight, copy in self._copies.items():
            weight.data = copy.to(weight.device, non_blocking=True)
        try:
            yield
        finally:
            self._free_device()

    def _free_device(self) -> None:
        for weight in self._copies:
            weight.data = weight.new_empty(0)
