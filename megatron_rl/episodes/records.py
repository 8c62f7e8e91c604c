"""Makes the record of an episode that has ended."""

from dataclasses import replace

import numpy as np

from megatron_rl.episodes.history import Segment
from megatron_rl.episodes.transcript import EpisodeFailure, Overrun, Transcript
from megatron_rl.record import LOSS_MASK, ROLLOUT_LOG_PROBS, EpisodeResult, Record
from megatron_rl.rewards.outcomes import outcome_of
from megatron_rl.samples import FAILURE_KEY, Sample, as_messages


def episode_record(
    row: Sample, transcript: Transcript, result: EpisodeResult, failure: EpisodeFailure | None
) -> Record:
    """`row` is the sample that was drawn, without the run's system prompt."""
    info = Sample(prompt=row.prompt, index=row.index, group_index=row.group_index)

    def record_of(segment: Segment, number: int) -> Record:
        text = transcript.rules.codec.decode_response(segment.record.response.tolist())
        own = replace(info, response=text, messages=segment.messages, segment=number)
        return replace(segment.record, info=own)

    segments = [record_of(segment, number) for number, segment in enumerate(transcript.segments)]
    has_failed = failure is not None and not isinstance(failure, Overrun)
    counts = {"episodes": 1, "segments": len(segments), "failures": int(has_failed)}
    result = replace(
        result,
        metadata={FAILURE_KEY: str(failure)} if has_failed else result.metadata,
        counts=counts | transcript.counts,
        fault=failure.fault if failure else "error",
    )
    if len(segments) > 1 and (last := transcript.latest):
        conversation = record_of(_conversation(transcript, last), transcript.segments.index(last))
        result = replace(result, conversation=conversation)
    if not segments:  # It failed before its first turn, and still has its place in the step.
        messages = as_messages(transcript.prompt.prompt)
        segments = [Record.of(replace(info, prompt_tokens=row.prompt_tokens, messages=messages))]
    is_truncated = transcript.is_truncated or transcript.limit_reached
    record = replace(Record.of_segments(segments), episode=result).with_info(
        label=row.label,
        metadata={**row.metadata, **result.metadata},
        finish_reason="failed" if has_failed else "length" if is_truncated else "stop",
        failure=None if failure is None else str(failure),
    )
    return record.with_info(outcome=outcome_of(record.info, failure.fault if failure else None))


def _conversation(transcript: Transcript, last: Segment) -> Segment:
    """Joins the last segment to the sampled turns that its prompt has in a rewritten form."""
    parts = [last]
    while earlier := transcript.history.last_in(parts[-1].asked):
        parts.append(earlier.segment.up_to(earlier.tokens, earlier.messages))
    whole = parts.pop()
    for part in reversed(parts):
        between = transcript.rules.renderer.after_turn(
            part.asked, len(whole.messages), part.options, transcript.trusted
        )
        tokens = np.concatenate([np.array(between, np.int32), part.record.response])
        columns = {name: part.record.columns[name] for name in (LOSS_MASK, ROLLOUT_LOG_PROBS)}
        record = whole.record.followed_by(Record(tokens, len(between), columns))
        messages = whole.messages + part.messages[len(whole.messages) :]
        whole = replace(whole, record=record, messages=messages)
    return whole
