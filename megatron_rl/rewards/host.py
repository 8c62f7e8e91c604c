"""Holds a user's reward function inside a worker, and calls it on the main thread."""

import inspect
from functools import partial

from megatron_rl.rewards.dialects import Call, call_function
from megatron_rl.rewards.functions import Description, RewardFunction, RewardSpec
from megatron_rl.rewards.scores import Score, read_batch, read_one
from megatron_rl.util.user_code import load_named
from megatron_rl.workers.calls import on_main_thread


class RewardHost:
    def __init__(self, spec: RewardSpec) -> None:
        self._reward = RewardFunction(load_named(spec.path, registry="orms"), spec)
        self._description = self._reward.description

    async def describe(self, session: int) -> Description:
        return self._description

    async def score(self, session: int, call: Call) -> list[Score] | Score:
        """A single score is the failure of the whole call."""
        if self._description.is_async:
            result = call_function(self._reward, call)
        else:
            result, error = await on_main_thread(partial(call_function, self._reward, call))
            if error:
                raise error
        result = await result if inspect.isawaitable(result) else result
        key = getattr(self._reward.args, "reward_key", None)
        if self._description.is_batched:
            return read_batch(result, len(call.shown), call.logged, key)
        return [read_one(result, key)]

    def leave(self, session: int) -> None:
        """A call leaves no state behind."""
