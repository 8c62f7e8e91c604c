"""Runs the pool's groups for one step of partial rollouts, and keeps those that are left."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_rl.algorithms.advantages import rewards_vary
from megatron_rl.engine.turns import SampleLog
from megatron_rl.episodes.feed import EpisodeFeed
from megatron_rl.errors import SharedInputError
from megatron_rl.metrics.performance import Stopwatch
from megatron_rl.rewards.background import BackgroundScorer, ScoredGroup
from megatron_rl.rewards.scorer import is_outage
from megatron_rl.rollout.feed import Feed, SingleTurnFeed
from megatron_rl.rollout.policies import Partial
from megatron_rl.rollout.prompt_stream import Draw
from megatron_rl.rollout.slicer import Slicer
from megatron_rl.rollout.tasks import RolloutTask, joint_feed, joint_sampling
from megatron_rl.rollout.worker import Moment, RolloutWorker, Round
from megatron_rl.runtime.ranks import Relay
from megatron_rl.samples import Fault, Sample, make_groups
from megatron_rl.util.text import counted

_UNFINISHED, _FINISHED, _CONSTANT = range(3)  # What a group's owner says of it.
_PASSES_BETWEEN_VOTES = 8  # On the wall clock.
_IDLE_SECONDS = 0.0005


@dataclass(frozen=True)
class Carried:
    """The pool between two steps, by the prompts' numbers in the stream.

    Each group is in the `logs` or the `finished` of one rank. All ranks have the rest alike.
    """

    born: Mapping[int, int] = field(default_factory=dict)  # The step of its oldest weights.
    replicas: Mapping[int, int] = field(default_factory=dict)  # Where its episodes live.
    returned: tuple[int, ...] = ()  # Prompts that start again, before any new one is drawn.
    logs: Mapping[int, Sequence[SampleLog]] = field(default_factory=dict)
    finished: Mapping[int, ScoredGroup] = field(default_factory=dict)
    # The faults of the groups that came from a checkpoint without any reward.
    unscored: Mapping[int, Sequence[Fault]] = field(default_factory=dict)

    @property
    def own_tokens(self) -> int:
        records = (record for group in self.finished.values() for record in group.records)
        logs = (log for group in self.logs.values() for log in group)
        return sum(one.sampled_length for one in records) + sum(x.sampled_length for x in logs)


@dataclass(eq=False)
class PartialWorker:
    """Only generating ranks have one. Its episodes stay alive from one step to the next."""

    worker: RolloutWorker
    policy: Partial
    row: Callable[[int], Sample]
    group_size: int
    _episodes: dict[str, EpisodeFeed] = field(default_factory=dict, init=False)  # By task.

    def __post_init__(self) -> None:
        tasks = {  # An evaluation must not wait for what their workers hold.
            name: replace(task, episodes=task.episodes and task.episodes.with_own_workers())
            for name, task in self.worker.tasks.items()
        }
        self.worker = replace(self.worker, tasks=tasks)

    def run(self, carried: Carried, draw: Draw, moment: Moment) -> tuple[Round, Carried]:
        """Collective. The round has the step's groups, and then any that it discards."""
        alive = set(self._episodes)
        feeds = {name: self._feed(name) for name in self.worker.tasks}
        feed = joint_feed(feeds, self.policy.shares.task_at)
        return _Step(self, feed, carried, draw, moment).run(alive)

    def task_of(self, number: int) -> RolloutTask:
        return self.worker.tasks[self.policy.shares.task_at(number)]

    def group(self, number: int) -> list[Sample]:
        return make_groups([self.row(number)], self.group_size, number)

    def unscored(self, finished: Mapping[int, ScoredGroup]) -> dict[int, list[Fault]]:
        """Collective. Returns the faults of each rank's groups in which no sample has a reward."""
        totals = {number: self.worker.scorer.totals(*group) for number, group in finished.items()}
        own = [
            (number, [one.fault for one in group])
            for number, group in totals.items()
            if all(one.reward is None for one in group)
        ]
        return dict(self.worker.actor.generator.info.ranks.concatenate(own))

    def close(self) -> None:
        opened, self._episodes = self._episodes, {}
        for runner in filter(None, (self.worker.tasks[name].episodes for name in opened)):
            runner.close()

    def _feed(self, name: str) -> Feed:
        info, task = self.worker.actor.generator.info, self.worker.tasks[name]
        if task.episodes is None:
            return SingleTurnFeed(task.sampling, task.codec, info.replica)
        self._episodes[name] = self._episodes.get(name) or task.episodes.open_feed(
            task.sampling,
            task.codec,
            info.replica,
            2**30,  # An episode that waited for another to end would miss its ticks.
            info.length_limit,
            in_step=bool(info.lockstep_reason) and self.policy.counts_ticks,
            counts_ticks=self.policy.counts_ticks,
        )
        return self._episodes[name]


class _Step:
    def __init__(
        self, owner: PartialWorker, feed: Feed, carried: Carried, draw: Draw, moment: Moment
    ) -> None:
        self._owner, self._feed, self._carried, self._moment = owner, feed, carried, moment
        self._policy, self._generator = owner.policy, owner.worker.actor.generator
        self._info = self._generator.info
        self._slicer = Slicer(
            self._generator, feed, self._policy.slice_len, counts_ticks=self._policy.counts_ticks
        )
        self._scorer = BackgroundScorer(owner.worker.scorer, moment.steps_done)
        self._relay = Relay(self._info.replica)
        self._born = dict(carried.born)  # The pool, with its oldest group first.
        self._replicas, self._returned = dict(carried.replicas), list(carried.returned)
        self._own_finished, self._unscored = set(carried.finished), dict(carried.unscored)
        self._finished_before = dict(carried.finished)
        self._varies: dict[int, bool] = {}
        self._discarded: list[int] = []
        self._draw, self._task_at = draw, self._policy.shares.task_at
        self._refusals: list[tuple[int, str]] = []

    def run(self, alive: Collection[str]) -> tuple[Round, Carried]:
        """The episodes of the `alive` tasks have gone on from the last step."""
        watch = Stopwatch("rollout", "reward")
        with watch("rollout"):
            numbers, logs = self._share_out(alive)
            with self._generator.generating(joint_sampling(self._owner.worker.tasks.values())):
                self._generator.submit([])
                self._start(numbers, logs)
                while (taken := self._run_slice()) is None:
                    pass
                self._slicer.cut()
            self._relay.flush()
            self._score_finished()
        with watch("reward"):
            if refusals := self._info.ranks.concatenate(self._refusals):
                raise SharedInputError(min(refusals)[1])
            finished = self._scored()
        return self._finish(taken, finished, watch)

    def _share_out(self, alive: Collection[str]) -> tuple[list[int], dict[int, SampleLog]]:
        """Fills the pool and deals it. Returns the groups to start here, and the samples' logs."""
        ranks, carried, size = self._info.ranks, self._carried, self._owner.group_size
        held = ranks.gather({n: self._cost(n, logs) for n, logs in carried.logs.items()})
        holders = {number: rank for rank, costs in enumerate(held) for number in costs}
        costs = {number: cost for part in held for number, cost in part.items()}
        own = self._deal(costs | self._fill())
        own = [n for n in own if not (n in holders and self._task_at(n) in alive)]
        if len(alive) == len(self._policy.shares.names):
            return own, {}

        def logs_of(asked: tuple[int, bool]) -> Sequence[SampleLog]:
            logs = carried.logs[asked[0]]
            return logs if asked[1] else [log.bare() for log in logs]

        owned = set(self._feed.will_own(own))
        asked = ((number, number in owned) for number in own)
        found = ranks.fetch({one: holders[one[0]] for one in asked if one[0] in holders}, logs_of)
        return own, {
            index: log
            for (number, _), logs in found.items()
            for index, log in enumerate(logs, number * size)
        }

    def _fill(self) -> dict[int, int]:
        """Returns the cost of each group that it adds."""
        room, numbers, waiting = self._room(), list[int](), list[int]()
        for number in self._returned:
            room[task := self._task_at(number)] -= 1
            (numbers if room[task] >= 0 else waiting).append(number)
        numbers, self._returned = numbers + self._draw.take(+room), waiting
        self._born |= dict.fromkeys(numbers, self._moment.weights_after)
        self._list_groups()
        return {n: self._cost(n, [SampleLog()] * self._owner.group_size) for n in numbers}

    def _room(self) -> Counter[str]:
        wanted = self._policy.prompts_wanted((), self._moment.trains_after)
        return wanted - Counter(map(self._task_at, self._born))

    def _may_discard(self) -> Counter[str]:
        most = self._policy.most_discards(self._moment.trains_after)
        return most - Counter(map(self._task_at, self._discarded))

    def _list_groups(self) -> None:
        """Every slice's end reads these, and few change them."""
        self._places = {number: place for place, number in enumerate(self._born)}
        self._ages = self._moment.trains_after - np.fromiter(self._born.values(), np.int64)
        self._tasks = np.array(list(map(self._task_at, self._born)), np.str_)
        self._is_full = not self._room()

    def _cost(self, number: int, logs: Iterable[SampleLog]) -> int:
        """A pass reads each unfinished sample's tokens: those it has, and those it will get."""
        task = self._owner.task_of(number)
        growth = 1 + task.sampling.max_new_tokens // 4
        is_over = (lambda log: log.ended) if task.episodes else _has_whole_turn
        return sum(log.length + growth for log in logs if not is_over(log))

    def _deal(self, costs: Mapping[int, int]) -> list[int]:
        """Gives each group without a replica to the one with least work. Returns this one's."""
        replicas = self._info.data_parallel
        self._replicas = deal(costs, self._replicas, replicas.size)
        return [number for number in sorted(costs) if self._replicas[number] == replicas.rank]

    def _start(self, numbers: Sequence[int], logs: Mapping[int, SampleLog]) -> None:
        """Collective over the replica. Only a group's owner reads and tokenizes its row."""
        own = {}
        for number in self._feed.will_own(numbers):
            try:
                own[number] = self._owner.group(number)
            except SharedInputError as refusal:  # It waits until all ranks can refuse the row.
                self._refusals.append((number, str(refusal)))
        told = [
            (number, Sample(prompt_tokens=group[0].prompt_tokens, images=group[0].images))
            for number, group in own.items()
        ]
        prompts = dict(self._info.replica.concatenate(told))

        def as_told(number: int) -> list[Sample]:
            rows = [prompts[number]] if number in prompts else []
            return make_groups(rows, self._owner.group_size, number)

        self._slicer.take({n: own.get(n) or as_told(n) for n in numbers}, logs)

    def _run_slice(self) -> list[int] | None:
        """Returns the step's groups if it ends here."""
        policy, slicer = self._policy, self._slicer
        if policy.counts_ticks:
            while not slicer.is_at_slice_end:
                self._advance()
        else:
            all(self._advance() for _ in range(_PASSES_BETWEEN_VOTES))
        states = self._vote()
        if states is not None and np.count_nonzero(states) >= policy.groups and self._may_discard():
            states = self._discard_constant()
        if states is None:
            return []
        numbers = list(self._born)
        places = policy.choose(
            self._ages, self._tasks, states != _UNFINISHED, self._moment.trains_after
        )
        if places is not None:
            taken = [numbers[place] for place in places]
            if not self._repeats_an_outage([*taken, *self._discarded]):
                return taken
            states = self._start_unscored_again(states)
            numbers = list(self._born)
        slicer.next_slice()
        if not self._is_full:
            new = self._fill()
            busy = (n for n, state in zip(numbers, states, strict=True) if state == _UNFINISHED)
            own = self._deal(dict.fromkeys([*busy, *new], 1))
            self._start([number for number in own if number in new], {})
        return None

    def _repeats_an_outage(self, leaving: Sequence[int]) -> bool:
        """A step of these groups would end every resume, although the cause may be gone.

        An unbroken run ends here too, so one that goes on differs from none.
        """
        if not all(number in self._unscored for number in leaving):
            return False
        return is_outage([fault for number in leaving for fault in self._unscored[number]])

    def _start_unscored_again(self, states: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns the states of the groups that are left."""
        again, self._unscored = sorted(self._unscored), {}
        self._owner.worker.scorer.note(
            f"{counted(len(again), 'group')} in the saved pool got no reward, and will start again"
        )
        states = np.delete(states, [self._places[n] for n in again if n in self._places])
        for number in again:
            for known in (self._born, self._finished_before, self._varies):
                known.pop(number, None)
        self._own_finished -= set(again)
        self._returned, self._discarded = [*again, *self._returned], []
        self._list_groups()
        return states

    def _advance(self) -> bool:
        is_busy = self._slicer.advance()
        self._score_finished()
        return is_busy

    def _score_finished(self) -> None:
        if groups := self._feed.own_groups(self._generator.version):
            self._own_finished.update(groups)
            self._scorer.add(groups)

    def _scored(self) -> dict[int, ScoredGroup]:
        return {**self._finished_before, **self._scorer.wait()}

    def _discard_constant(self) -> NDArray[np.int32] | None:
        """Returns the states of the groups that are left. Only a scored one counts as finished."""
        self._score_finished()
        for number, group in self._scored().items():
            if number not in self._varies:
                records = self._owner.worker.scorer.settle_alone(*group)
                self._varies[number] = rewards_vary([one.info.reward for one in records])
        if (states := self._vote(self._varies)) is None:
            return None
        numbers, is_constant = list(self._born), states == _CONSTANT
        places = sorted(
            place
            for task, room in self._may_discard().items()
            for place in np.flatnonzero(is_constant & (self._tasks == task))[:room].tolist()
        )
        for place in places:
            self._discarded.append(numbers[place])
            del self._born[numbers[place]]
        self._list_groups()
        return np.delete(states, places)

    def _vote(self, varies: Mapping[int, bool] | None = None) -> NDArray[np.int32] | None:
        """Collective. Returns each group's state, or None if a rank has refused a row."""
        self._score_finished()
        known = dict.fromkeys(self._own_finished, True) if varies is None else varies
        states = np.full(len(self._places) + 1, _UNFINISHED, np.int32)
        for number in known.keys() & self._places.keys():
            states[self._places[number]] = _FINISHED if known[number] else _CONSTANT
        states[-1] = len(self._refusals)
        self._sum_over_ranks(torch.from_numpy(states))
        return None if states[-1] else states[:-1]

    def _sum_over_ranks(self, states: torch.Tensor) -> None:
        """A replica decodes on meanwhile, unless its batches must not depend on timing."""
        info = self._info
        waits = self._policy.counts_ticks and (info.lockstep_reason or info.data_parallel.size == 1)
        if waits:
            self._generator.wait_for_peers()
        if (work := info.ranks.start_sum(states)) is None:
            return
        while not (waits or self._relay.share(work.is_completed(), False)):
            if not self._advance():
                time.sleep(_IDLE_SECONDS)
        work.wait()

    def _finish(
        self, taken: list[int], finished: dict[int, ScoredGroup], watch: Stopwatch
    ) -> tuple[Round, Carried]:
        worker, size = self._owner.worker, self._owner.group_size
        leaving = enumerate([*taken, *self._discarded])
        own = {place: finished.pop(number) for place, number in leaving if number in finished}
        places = [first * size + member for first in own for member in range(size)]
        with watch("reward"):
            records, means = worker.scorer.settle(
                [record for group in own.values() for record in group.records],
                [row for group in own.values() for row in group.scores],
            )
        for number in taken:
            del self._born[number]
        live = (n for n in self._replicas if n in self._born and self._owner.task_of(n).episodes)
        stay = {number: self._replicas[number] for number in live}
        unscored = {n: faults for n, faults in self._unscored.items() if n in self._born}
        returned = tuple(self._returned)
        carried = Carried(self._born, stay, returned, self._feed.logs(), finished, unscored)
        sampled = self._slicer.sampled * (self._info.replica.rank == 0)
        totals = np.sum(self._info.ranks.gather((carried.own_tokens, sampled)), axis=0).tolist()
        whole = worker.round_of(dict(zip(places, records, strict=True)), means, watch)
        return replace(whole, carried_tokens=totals[0], sampled_tokens=totals[1]), carried


def _has_whole_turn(log: SampleLog) -> bool:
    return bool(log.turns) and not log.is_mid_turn


def deal(costs: Mapping[int, int], placed: Mapping[int, int], replicas: int) -> dict[int, int]:
    """Returns each group's replica. The costliest go first, and `placed` ones stay."""
    dealt, loads = {n: placed[n] for n in costs if n in placed}, [0] * replicas
    for number, replica in dealt.items():
        loads[replica] += costs[number]
    emptiest_first = sorted((load, replica) for replica, load in enumerate(loads))
    for number in sorted(costs.keys() - dealt.keys(), key=lambda n: (-costs[n], n)):
        load, dealt[number] = emptiest_first[0]
        heapq.heapreplace(emptiest_first, (load + costs[number], dealt[number]))
    return dealt
