"""Loads demonstrations: conversations, of which the assistant's turns are trained on."""

from collections.abc import Callable

from megatron_rl.config import DataConfig
from megatron_rl.data.sources import open_sources
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.rows.reader import ANSWER_KEYS, CONVERSATION_KEYS, PAIRS, Row, RowReader
from megatron_rl.samples import Sample, SampleMixin, as_messages


def load_demonstrations(
    path: str, config: DataConfig, codec: Codec, limit: LengthLimit, note: Callable[[str], None]
) -> list[Sample]:
    reader, samples = RowReader(template=config.prompt_template), []
    known = (*PAIRS, *CONVERSATION_KEYS, *ANSWER_KEYS)
    known += reader.template.columns if reader.template else ()
    for source in open_sources(path, known, note):
        for number, stored in source.rows:
            try:
                row = reader.read_demonstration(stored)
                sample = _to_sample(row, config.system_prompt, codec)
                sizes = (len(sample.prompt_tokens), len(sample.response_tokens))
                limit.check(*sizes, mend="shorten or remove this row")
            except InputError as error:
                raise source.refusal(number, error) from None
            samples.append(sample)
            if "tools" in row.options and not codec.chat.shows_tools:
                reader.remarks["'tools' is left out, as the chat template has no place for it"] += 1
    if not samples:
        raise InputError(f"{path} has no rows")
    for remark in reader.notes(path):
        note(remark)
    return samples


def _to_sample(row: Row, system_prompt: str | None, codec: Codec) -> Sample:
    (whole,) = SampleMixin.with_system_prompt([Sample(prompt=row.prompt)], system_prompt)
    tokens, mask = codec.encode_conversation(as_messages(whole.prompt), row.options)
    first, end = mask.index(1), len(mask) - mask[::-1].index(1)
    codec.source.check_tokens(tokens[:first], "the prompt")
    return Sample(
        prompt=whole.prompt,
        prompt_tokens=tokens[:first],
        response_tokens=tokens[first:end],
        loss_mask=mask[first:end],
    )
