"""Episodes for a user's own trainer."""

import weakref
from collections.abc import Callable, Sequence
from pickle import PicklingError
from typing import Any

import cloudpickle

from megatron_rl.config import EpisodeConfig
from megatron_rl.config.settings import check_values
from megatron_rl.episodes.host import UserCode
from megatron_rl.episodes.runner import EpisodeRunner
from megatron_rl.errors import InputError

Code = Callable[..., Any] | str


class Episodes:
    """Tells a mixin's `run_episodes` how to play. Only its constructor and `close` are public.

    Code is given as it is, or by a path such as "tools.py:calculator". It runs in worker processes,
    which are kept between calls. The other arguments are the flags of the same names.
    """

    def __init__(
        self,
        *,
        tools: Sequence[Code] = (),
        environment: Code | None = None,
        agent: Code | None = None,
        max_turns: int | None = None,
        rollout_max_context_len: int | None = None,
        max_tool_response_len: int | None = None,
        tool_timeout: float = EpisodeConfig.tool_timeout,
        episode_timeout: float = EpisodeConfig.episode_timeout,
        tool_call_parser: str | None = None,
        episode_workers: int = EpisodeConfig.episode_workers,
        lockstep_episodes: bool = False,
    ) -> None:
        if bool(agent) == bool(tools or environment):
            raise InputError("give Episodes an agent, or else tools, an environment or both")
        if isinstance(tools, str) or callable(tools):
            raise InputError("tools must be a list")
        config = EpisodeConfig(
            max_turns=max_turns,
            rollout_max_context_len=rollout_max_context_len,
            max_tool_response_len=max_tool_response_len,
            tool_timeout=tool_timeout,
            episode_timeout=episode_timeout,
            tool_call_parser=tool_call_parser,
            episode_workers=episode_workers,
            lockstep_episodes=lockstep_episodes,
        )
        check_values(config)
        code = UserCode(tuple(tools), environment, agent)
        try:
            cloudpickle.dumps(code)
        except (TypeError, PicklingError) as error:
            raise InputError(
                f'the code cannot be sent to a worker ({error}); give it as "FILE.py:NAME"'
            ) from None
        self.runner = EpisodeRunner(code, config)
        weakref.finalize(self, self.runner.close)

    def close(self) -> None:
        """Ends the workers now. They also end with this object, and with the process."""
        self.runner.close()
