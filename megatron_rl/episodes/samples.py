"""Makes a sample of an episode that has ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from megatron_rl.episodes.history import Segment
from megatron_rl.episodes.transcript import Transcript
from megatron_rl.samples import FAILURE_KEY, Episode, EpisodeOutcome, Routes, Sample, as_messages


@dataclass(frozen=True)
class Played:
    """`row` is the sample that was drawn, without the run's system prompt."""

    row: Sample
    transcript: Transcript
    outcome: EpisodeOutcome
    failure: str | None = None

    def as_sample(self, version: int, routes: Mapping[int, Routes]) -> Episode:
        transcript, segments = self.transcript, self.transcript.segments
        # An episode that failed before its first turn still has its place in the step.
        unplayed = replace(self._blank(), messages=as_messages(transcript.prompt.prompt))
        first, *later = [self._segment(s, n, routes) for n, s in enumerate(segments)] or [unplayed]
        counts = {"episodes": 1, "segments": len(segments), "failures": int(bool(self.failure))}
        outcome = replace(
            self.outcome,
            metadata={FAILURE_KEY: self.failure} if self.failure else self.outcome.metadata,
            counts=counts | transcript.counts,
            last_segment=segments.index(transcript.latest) if transcript.latest else 0,
        )
        is_truncated = transcript.is_truncated or transcript.has_reached_limit
        return replace(
            Episode(**vars(first), later=tuple(later), outcome=outcome),
            label=self.row.label,
            metadata={**self.row.metadata, **outcome.metadata},
            finish_reason="failed" if self.failure else "length" if is_truncated else "stop",
            policy_version=version,
        )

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
