"""Loads demonstrations: conversations, of which the assistant's turns are trained on."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import xxhash

from megatron_rl.config import ARITHMETIC, DataConfig
from megatron_rl.data.image_checks import ImageChecks
from megatron_rl.data.prompts import check_system_prompt
from megatron_rl.data.sources import open_sources
from megatron_rl.data.stream import Spool
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.record import Record
from megatron_rl.rows.demonstrations import DemonstrationReader
from megatron_rl.rows.images import Image
from megatron_rl.rows.reader import Row
from megatron_rl.runtime.ranks import THIS_PROCESS, Node
from megatron_rl.samples import Sample, SampleMixin, as_messages
from megatron_rl.util.text import excerpt

_MEND = "shorten or remove this row"


class Demonstrations:
    """Construction is collective. One rank of the node reads them, and they wait on disk."""

    def __init__(
        self,
        path: str,
        config: DataConfig,
        codec: Codec,
        limit: LengthLimit,
        node: Node = THIS_PROCESS,
        *,
        held_out: bool = False,
        needs_template: bool = False,
    ) -> None:
        self._spool = Spool(node)

        def write() -> tuple[list[str], str, bool]:
            notes: list[str] = []
            digest, has_images = xxhash.xxh3_64(), False
            records = read_demonstrations(
                path, config, codec, limit, notes.append, held_out, needs_template
            )
            for record in records:
                self._spool.append(record.with_each_image(_left_in_its_file))
                has_images |= bool(record.all_images)
                for one in record.samples():
                    tokens = (one.prompt_tokens, one.response_tokens)
                    digest.update(json.dumps((*tokens, one.loss_mask, one.label)).encode())
                    digest.update("".join(image.digest for image in one.images).encode())
            if not len(self):
                raise InputError(f"{path} has no rows")
            return notes, f"{len(self)} rows, {digest.hexdigest()}", has_images

        self.notes, self.fingerprint, self.has_images = self._spool.fill(write)

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, place: int) -> Record:
        return self._spool[place].with_each_image(Image.with_data)


def _left_in_its_file(image: Image) -> Image:
    return image.without_data() if image.path else image


def read_demonstrations(
    path: str,
    config: DataConfig,
    codec: Codec,
    limit: LengthLimit,
    note: Callable[[str], None],
    held_out: bool = False,
    needs_template: bool = False,
) -> Iterator[Record]:
    """With `needs_template`, a --prompt-template that no row uses is refused."""
    check_system_prompt(config, codec, limit)
    reader = DemonstrationReader(
        config.input_key,
        response_key=None if path == ARITHMETIC else config.response_key,
        template=config.prompt_template,
    )
    reader.image_keys, reader.model_sees = config.image_keys, bool(codec.source.vision)
    images = ImageChecks()
    sources = open_sources(
        path, reader.demonstration_columns, note, held_out=held_out, encoding=config.data_encoding
    )
    for source in sources:
        for number, stored in source.rows:
            try:
                row = reader.read_demonstration(stored, source.image_paths)
                row.images = codec.images.placed(row.images)
                segments = _to_segments(row, config.system_prompt, codec, limit)
            except InputError as error:
                raise source.refusal(number, error) from None
            images.add(row.images, source, number)
            yield Record.of_segments(list(map(Record.of, segments)))
            if len(segments) > 1:
                reader.remarks["the chat template rewrites earlier turns, so they train apart"] += 1
            if row.options.get("tools") and not codec.chat.shows_tools:
                reader.remarks["'tools' is left out, as the chat template has no place for it"] += 1
    images.wait()
    if needs_template and reader.template and not reader.filled_rows:
        raise InputError(
            f"--prompt-template fits no row of {path}, as none has an answer beside "
            f"{excerpt(', '.join(map(repr, reader.template.columns)))}; correct it, or leave it out"
        )
    for remark in reader.notes(path):
        note(remark)


def with_trained_marked(record: Record, codec: Codec) -> str:
    """Returns the text of a demonstration's first segment, with the trained parts in brackets."""
    mask = [False] * record.prompt_length + record.trained_mask().tolist()
    pairs = zip(mask, record.tokens.tolist(), strict=True)
    texts = [
        (is_trained, codec.decode(codec.images.shortened([t for _, t in run]), special_tokens=True))
        for is_trained, run in groupby(pairs, lambda pair: pair[0])
    ]
    return "".join(f"[{text}]" if is_trained else text for is_trained, text in texts)


def _to_segments(
    row: Row, system_prompt: str | None, codec: Codec, limit: LengthLimit
) -> list[Sample]:
    (whole,) = SampleMixin.with_system_prompt([Sample(prompt=row.prompt)], system_prompt)
    with limit.named(_MEND):
        messages = as_messages(whole.prompt)
        segments = codec.encode_conversation(messages, row.options, limit.tokens, row.images)
    for segment in segments:
        limit.check(len(segment.prompt_tokens), len(segment.response_tokens), mend=_MEND)
    return [replace(one, prompt=whole.prompt, segment=n) for n, one in enumerate(segments)]
