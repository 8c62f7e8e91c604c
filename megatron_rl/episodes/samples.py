"""Makes a sample of an episode that has ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from megatron_rl.episodes.history import Segment
from megatron_rl.episodes.transcript import EpisodeFailure, Overrun, Transcript
from megatron_rl.rewards.outcomes import outcome_of
from megatron_rl.samples import FAILURE_KEY, Episode, EpisodeResult, Routes, Sample, as_messages


@dataclass(frozen=True)
class Played:
    """`row` is the sample that was drawn, without the run's system prompt."""

    row: Sample
    transcript: Transcript
    result: EpisodeResult
    failure: EpisodeFailure | None = None

    def as_sample(self, version: int, routes: Mapping[int, Routes]) -> Episode:
        transcript, segments = self.transcript, self.transcript.segments
        # An episode that failed before its first turn still has its place in the step.
        unplayed = replace(self._blank(), messages=as_messages(transcript.prompt.prompt))
        first, *later = [self._segment(s, n, routes) for n, s in enumerate(segments)] or [unplayed]
        failure = None if self.failure is None else str(self.failure)
        has_failed = failure is not None and not isinstance(self.failure, Overrun)
        counts = {"episodes": 1, "segments": len(segments), "failures": int(has_failed)}
        result = replace(
            self.result,
            metadata={FAILURE_KEY: failure} if has_failed else self.result.metadata,
            counts=counts | transcript.counts,
            last_segment=segments.index(transcript.latest) if transcript.latest else 0,
            fault=self.failure.fault if self.failure else "error",
        )
        is_truncated = transcript.is_truncated or transcript.limit_reached
        episode = replace(
            Episode(**vars(first), later=tuple(later), result=result),
            label=self.row.label,
            metadata={**self.row.metadata, **result.metadata},
            finish_reason="failed" if has_failed else "length" if is_truncated else "stop",
            policy_version=version,
            failure=failure,
        )
        return replace(episode, outcome=outcome_of(episode, result.fault if failure else None))

    def _blank(self) -> Sample:
        row = self.row
        return Sample(
            prompt=row.prompt,
            prompt_tokens=row.prompt_tokens,
            index=row.index,
            group_index=row.group_index,
        )

    def _segment(self, segment: Segment, number: int, routes: Mapping[int, Routes]) -> Sample:
        codec, response = self.transcript.rules.codec, segment.tokens[segment.prompt_length :]
        return replace(
            self._blank(),
            prompt_tokens=tuple(segment.tokens[: segment.prompt_length]),
            response=codec.decode(response[:-1] if response[-1] in codec.eos_ids else response),
            response_tokens=tuple(response),
            rollout_log_probs=tuple(segment.log_probs),
            loss_mask=tuple(segment.loss_mask),
            routes=routes.get(segment.key),
            messages=segment.messages,
            segment=number,
        )
