"""Continuous batching over a fixed number of pages.

The scheduler is deterministic, so each rank of a replica runs its own copy and no rank has to
tell another what comes next.
"""

from collections import deque
from collections.abc import Callable, Sequence

from megatron_rl.engine.sequences import Prefix, Request, Rollout

PREFILL_TOKENS = 4096


class Scheduler:
    """Admits a request once the pages for its longest response are free, so none is evicted."""

    def __init__(
        self,
        requests: Sequence[Request],
        *,
        pages: int,
        max_running: int,
        lanes: int,
        is_stop: Callable[[Sequence[int]], bool],
    ) -> None:
        groups: dict[tuple[int, ...], list[Rollout]] = {}
        self.rollouts: list[Rollout] = []
        for request in requests:
            if request.prefix_pages + request.own_pages > pages:
                raise ValueError(f"sample {request.sample_id} can never fit in {pages} pages")
            group = groups.setdefault(request.prompt, [])
            prefix = group[0].prefix if group else Prefix(request.prompt[:-1])
            prefix.unfinished += 1
            group.append(Rollout(request, prefix))
            self.rollouts.append(group[-1])

        self._waiting = deque(rollout for group in groups.values() for rollout in group)
        self._ready: deque[Rollout] = deque()
        self._running = 0
        self._free_pages = list(range(pages))
        self._max_running = max_running
        self._lanes = lanes
        self._is_stop = is_stop
        # A pipeline overlaps prefills only if there are several.
        self._prefill_tokens = min(PREFILL_TOKENS, sum(map(len, groups)) // (4 * lanes - 3) + 1)

    @property
    def done(self) -> bool:
        return not (self._waiting or self._running)

    def admit(self) -> list[Prefix]:
        """Starts what fits, and returns the prefixes to compute before the next decode."""
        fresh: list[Prefix] = []
        budget = self._prefill_tokens
        while self._waiting and self._running < self._max_running:
            rollout = self._waiting[0]
            request, prefix = rollout.request, rollout.prefix
            is_new = prefix.pages is None
            needed = request.own_pages + (request.prefix_pages if is_new else 0)
            if needed > len(self._free_pages) or (is_new and budget <= 0):
                break
            if is_new:
                prefix.pages = self._take_pages(request.prefix_pages)
                budget -= len(prefix.tokens)
                fresh.append(prefix)
            rollout.pages = self._take_pages(request.own_pages)
            self._ready.append(self._waiting.popleft())
            self._running += 1
        return [prefix for prefix in fresh if prefix.tokens]

    def next_decode(self) -> list[Rollout]:
        """One lane's share of the running sequences, so that every pipeline stage has work."""
        share = -(-self._running // self._lanes)
        return [self._ready.popleft() for _ in range(min(share, len(self._ready)))]

    def commit(self, rollout: Rollout, token: int, log_prob: float) -> None:
        rollout.tokens.append(token)
        rollout.log_probs.append(log_prob)
        if self._is_stop(rollout.tokens):
            rollout.finish_reason = "stop"
        elif len(rollout.tokens) == rollout.request.max_new_tokens:
            rollout.finish_reason = "length"
        else:
            self._ready.append(rollout)
            return
        self._running -= 1
        self._free_pages += rollout.pages
        rollout.prefix.unfinished -= 1
        if not rollout.prefix.unfinished:
            self._free_pages += rollout.prefix.pages or ()

    def _take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]


def pages_to_run(requests: Sequence[Request], max_running: int) -> int:
    """So many pages never make a request wait."""
    own = sorted((request.own_pages for request in requests), reverse=True)
    shared = sorted({r.prompt: r.prefix_pages for r in requests}.values(), reverse=True)
    return sum(own[:max_running]) + sum(shared[: max_running + 1])
