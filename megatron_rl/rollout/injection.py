"""Generates as usual, checks the result against a recording, and then trains on the recording."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batch.packing import Packing
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.stateful import PendingSave
from megatron_rl.config import ReplayConfig
from megatron_rl.errors import InputError, RunError
from megatron_rl.metrics.performance import Stopwatch
from megatron_rl.record import LOSS_MASK, ROLLOUT_LOG_PROBS, WEIGHT_VERSIONS, Record
from megatron_rl.replay.comparison import RolloutComparison, match_samples
from megatron_rl.replay.provenance import differing_settings
from megatron_rl.rollout.partial_pool import PartialPool
from megatron_rl.rollout.pool import RolloutPool
from megatron_rl.rollout.recordings import Recordings
from megatron_rl.rollout.sources import Rollouts, RolloutSource
from megatron_rl.rollout.tasks import joint_sampling
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample
from megatron_rl.util.files import fill_template

_NAMES = ("fresh", "recorded")
_WHY_OTHER_VERSIONS = (
    "--update-weights-interval, --rl-generation-lag and the settings of --partial-rollout must be "
    "the recording's."
)


@dataclass(frozen=True)
class InjectedRollouts(RolloutSource):
    fresh: RolloutPool
    recordings: Recordings
    config: ReplayConfig
    note: Callable[[str], None]

    def __copy__(self) -> "InjectedRollouts":
        """A copy keeps the batch that was generated ahead, which `fresh` holds."""
        return replace(self, fresh=copy(self.fresh))

    def meanwhile(self, state: RunState, watch: Stopwatch) -> AbstractContextManager[None]:
        return self.fresh.meanwhile(state, watch)

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        return self.fresh.prepare_save(state, folder, job, copy=copy)

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        self.fresh.load(checkpoint, note)

    def close(self) -> None:
        self.fresh.close()

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        if state.step < self.config.ci_inject_rollout_data_start_rollout_id:
            return self.fresh.collect(state, watch)
        recorded, metadata = self.recordings.load(state.step)
        fresh = self.fresh.collect(state, watch, scored=False)
        settings = list(differing_settings(fresh.metadata, metadata).values())
        comparison = _compare(fresh.samples, recorded, self.recordings.ranks)

        if mismatch := comparison.mismatch_of_inputs(_NAMES):
            suspect = "The data, its order, the chat template or the batch size has changed."
            raise self._out_of_step(state, recorded, mismatch, settings, suspect)
        if mismatch := _mismatch_of_versions(fresh.samples, recorded, self.recordings.ranks):
            raise self._out_of_step(state, recorded, mismatch, settings, _WHY_OTHER_VERSIONS)
        metrics = {"ci/token_match/mean": comparison.mean_match}
        metrics["ci/token_match/min"] = comparison.min_match
        difference = self._log_prob_difference(recorded, state)
        if difference is not None:
            metrics["ci/logprob_diff"] = difference
        if failed := list(self._failed_gates(comparison, difference)):
            cause = _cause(settings, _suspect_weights(fresh, metadata))
            raise self._failure(state, [*failed, cause, *comparison.worst_samples(_NAMES)])
        if settings:
            self.note(
                f"the gates passed, but settings differ from the recording's: {'; '.join(settings)}"
            )
        return Rollouts(recorded, metadata, fresh.metrics | metrics)

    def _out_of_step(
        self,
        state: RunState,
        recorded: SampleShare,
        mismatch: str,
        settings: Sequence[str],
        suspect: str,
    ) -> RunError:
        """Collective. In a partial run, wrong weights can show as other prompts or versions."""
        lines = [mismatch, _cause(settings, suspect)]
        if isinstance(self.fresh, PartialPool) and not settings:
            lines.append(
                "Or else responses of other lengths have changed where a step ends and which "
                "groups it takes; then suspect the generator's weights, or rounding."
            )
            if (difference := self._log_prob_difference(recorded, state)) is not None:
                lines.append(
                    f"The recorded tokens' log-probs differ by {difference:.3g} on average."
                )
        return self._failure(state, lines)

    def _log_prob_difference(self, recorded: SampleShare, state: RunState) -> float | None:
        """Returns the mean between the generator as it is and as it was, over the trained tokens
        that its present weights sampled. Under lag, those are of the newest step that waits.
        """
        newest = state.step + max(self.fresh.behaviour.config.rl_generation_lag - 1, 0)
        is_there = fill_template(self.recordings.template, newest).is_file()
        if newest > state.step and self.recordings.ranks.broadcast(is_there, 0):
            recorded = self.recordings.load(newest)[0]
        elif newest > state.step and not recorded.table.version_range():
            return None
        part = partial(_sampled_by, state.generator_version or 0)
        job, worker, own = self.fresh.behaviour.job, self.fresh.worker, range(0)
        if worker:
            replicas = worker.actor.generator.info.data_parallel
            own = Packing().share_out(recorded.table, replicas.size)[replicas.rank]
        fetched = recorded.fetch_as(part, own, job.everyone)

        def measure() -> float | None:
            assert worker
            batch = TokenBatch([segment for place in own for segment in fetched[place]])
            temperature = joint_sampling(worker.tasks.values()).log_prob_temperature
            now = worker.actor.generator.score(batch, temperature)
            then = batch.recorded(ROLLOUT_LOG_PROBS, range(len(batch)))
            total = float(abs(now.double().numpy() - then).sum())
            totals, counts = zip(*replicas.gather((total, len(now))), strict=True)
            return sum(totals) / sum(counts) if sum(counts) else None

        return job.on_generators(measure)

    def _failed_gates(
        self, comparison: RolloutComparison, difference: float | None
    ) -> Iterator[str]:
        least = self.config.ci_inject_rollout_data_min_match_ratio
        if not comparison.passes(least):
            yield (
                f"the mean token match is {comparison.mean_match:.4f}, against "
                f"--ci-inject-rollout-data-min-match-ratio {least}"
            )
        most = self.config.ci_inject_rollout_data_max_logprob_diff
        # Written so that a NaN fails.
        if most is not None and difference is not None and not difference <= most:
            yield (
                f"the recorded tokens' log-probs differ by {difference:.3g} on average, against "
                f"--ci-inject-rollout-data-max-logprob-diff {most}"
            )

    def _failure(self, state: RunState, lines: Sequence[str]) -> RunError:
        path = fill_template(self.recordings.template, state.step)
        return RunError("\n".join([f"step {state.step + 1} does not match {path}:", *lines]))


def require_log_probs(sample: Sample, flag: str) -> None:
    log_probs = sample.rollout_log_probs
    if sample.response_tokens and (log_probs is None or any(map(math.isnan, log_probs))):
        raise InputError(f"it has no rollout_log_probs, which {flag} needs")


def _compare(fresh: SampleShare, recorded: SampleShare, ranks: Ranks) -> RolloutComparison:
    """Collective. Each rank compares the recorded samples that it has read."""
    counts = len(fresh.table), len(recorded.table)
    if counts[0] != counts[1]:
        return RolloutComparison(counts, [])
    places = list(recorded.own)
    theirs = fresh.fetch_bare(places, ranks, with_pixels=False)
    sides = [theirs[p] for p in places], [recorded.own[p].bare_segments() for p in places]
    matches = ranks.concatenate(match_samples(places, *sides, current_device()))
    comparison = RolloutComparison(counts, sorted(matches, key=lambda match: match.place))
    a, b = (side.fetch(comparison.places_to_show, ranks) for side in (fresh, recorded))
    return replace(comparison, pairs={place: (a[place].sample(), b[place].sample()) for place in a})


def _token_versions(segment: Record) -> NDArray[np.int32]:
    """An older recording has one version for a sample, or none. -1 is not known."""
    if WEIGHT_VERSIONS in segment.columns:
        return segment.response_column(WEIGHT_VERSIONS)
    version = segment.info.policy_version
    return np.full(len(segment.response), -1 if version is None else version, np.int32)


def _sampled_by(version: int, record: Record) -> list[Record]:
    """Returns bare segments, whose masks leave out the tokens known to be of other weights."""
    kept = []
    for segment, bare in zip(record.segments(), record.bare_segments(), strict=True):
        mask = segment.trained_mask() & np.isin(_token_versions(segment), (version, -1))
        if mask.any() and ROLLOUT_LOG_PROBS in segment.columns:
            kept.append(bare.with_columns(**{LOSS_MASK: mask.astype(np.int8)}))
    return kept


def _mismatch_of_versions(fresh: SampleShare, recorded: SampleShare, ranks: Ranks) -> str | None:
    """Collective. It compares the places at which both responses have a sampled token."""

    def versions(record: Record) -> NDArray[np.int32]:
        return np.concatenate(list(map(_token_versions, record.segments())))

    found = []
    for place, ours in fresh.fetch_as(versions, recorded.own, ranks).items():
        theirs = versions(recorded.own[place])
        a, b = ours[: len(theirs)], theirs[: len(ours)]
        found += [
            (place, n, a[n], b[n]) for n in np.flatnonzero((a != b) & (a >= 0) & (b >= 0))[:1]
        ]
    if not (found := ranks.concatenate(found)):
        return None
    place, token, our_version, their_version = min(found)
    return (
        f"the weight versions differ in {len(found)} of {len(recorded.table)} samples, first at "
        f"response token {token} of sample {place}: {our_version} fresh, {their_version} recorded"
    )


def _cause(settings: Sequence[str], otherwise: str) -> str:
    if not settings:
        return otherwise
    return (
        f"This run's settings differ from the recording's: {'; '.join(settings)}. Match them first."
    )


def _suspect_weights(fresh: Rollouts, metadata: object) -> str:
    if not (isinstance(metadata, dict) and "sampling" in metadata):
        return "The recording does not say how it was sampled, so check those settings first."
    suspect = "The sampling settings and tokenizer are the same, so suspect the generator's weights"
    if metadata.get("layout") != fresh.metadata["layout"]:
        return f"{suspect}, or rounding, since the layout or precision differs."
    return f"{suspect}."
