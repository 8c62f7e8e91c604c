"""A set of prompts, checked once and then kept on disk, and tokenized as they are drawn."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import xxhash

from megatron_rl.config import ARITHMETIC, DataConfig
from megatron_rl.data.image_checks import ImageChecks
from megatron_rl.data.sources import RowSource, open_sources
from megatron_rl.data.stream import Spool
from megatron_rl.errors import InputError, SharedInputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit, TooLongError
from megatron_rl.rows.images import Image
from megatron_rl.rows.reader import EpisodeAbilities, Prompt, PromptReader, Row
from megatron_rl.runtime.ranks import THIS_PROCESS, Node
from megatron_rl.samples import Sample, SampleMixin, as_messages
from megatron_rl.util.text import counted

_SPARE_TOKENS = 16  # For tokens that merge otherwise at the template's seams.
_TEMPLATED_TWICE = (
    "the prompt starts with the chat template's special tokens, and would get the template again; "
    "pass --no-apply-chat-template to use it as it is, or else give it as a user's message"
)


class RowNeeds(Protocol):
    """What the rewards need of the data. Both methods refuse by raising InputError."""

    @property
    def label_keys(self) -> tuple[str, ...]:
        """The columns that may hold the label, without --label-key."""

    def check_label(self, label: Any, row: Mapping[str, Any]) -> None: ...

    def check_columns(self, columns: set[str]) -> None: ...


@dataclass(frozen=True)
class PromptSummary:
    """What a run knows of a set of prompts without having them."""

    count: int
    description: str
    notes: list[str]
    longest: int  # In tokens, of the prompt with the most bytes and of any that was counted.
    example: str
    fingerprint: str
    image_tokens: int = 0  # Of the largest image.


class PromptSet:
    """A sample's metadata has the row's columns, as reward functions ask by name."""

    def __init__(
        self,
        sources: Sequence[str],
        config: DataConfig,
        codec: Codec,
        needs: RowNeeds,
        limit: LengthLimit,
        response_tokens: int,
        *,
        held_out: bool = False,
        node: Node = THIS_PROCESS,
        abilities: EpisodeAbilities | None = None,
        counts_above: float = math.inf,
    ) -> None:
        """Collective. One rank of the node reads and checks the files.

        If any prompt has over `counts_above` tokens, the summary's `longest` is exact.
        """
        self._config, self._codec, self._needs = config, codec, needs
        self._abilities = abilities
        self._limit, self._response_tokens = limit, response_tokens
        self._most = config.rollout_max_prompt_len or limit.tokens
        self._surely_fits = min(self._most, limit.tokens - response_tokens, counts_above)
        self._spool = Spool(node)
        self._digest = xxhash.xxh3_64()
        self._columns: dict[tuple[str | None, str | None], None] = {}
        self._too_long: list[float] = []  # Infinite where the tokens were not all counted.
        self._most_counted = 0
        self._widest = (0, 0)  # The most bytes in a prompt, and its place.
        self._overheads: dict[tuple[str, ...], int] = {}  # The template's tokens, by roles.
        self._plain_bytes = 0.0  # A text prompt of so many bytes surely fits.
        self._notes: list[str] = []
        self._images = ImageChecks()
        self._sources: list[tuple[RowSource, PromptReader]] = []
        self.summary, self._sources = self._spool.fill(lambda: self._read_all(sources, held_out))

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, place: int) -> Sample:
        stored, origin, number, images = self._spool[place]
        source, reader = self._sources[origin]
        try:
            row = reader.read_prompt(stored, source.image_paths)
            row.images = tuple(map(_as_checked, row.images, images))
            tokens = self._encode(row)
        except InputError as error:
            raise SharedInputError(str(source.refusal(number, error))) from None
        return Sample(
            prompt=row.prompt,
            label=row.label,
            metadata=row.passed_on(stored),
            prompt_tokens=tokens,
            images=row.images,
        )

    def stored_row(self, place: int) -> Mapping[str, Any]:
        return self._spool[place][0]

    def _read_all(
        self, sources: Sequence[str], held_out: bool
    ) -> tuple[PromptSummary, list[tuple[RowSource, PromptReader]]]:
        config = self._config
        check_system_prompt(config, self._codec, self._limit)
        for name in sources:
            reader = PromptReader(
                *((None, None) if name == ARITHMETIC else config.keys),
                label_keys=self._needs.label_keys,
                template=config.prompt_template,
                keeps_final_answer=config.continue_final_message,
                abilities=self._abilities,
            )
            reader.image_keys = config.image_keys
            reader.model_sees = bool(self._codec.source.vision)
            for source in self._open(name, reader, held_out):
                self._sources.append((replace(source, rows=()), reader))
                self._read(source, reader)
            self._notes += reader.notes(name)
        return self._summarise(", ".join(sources)), self._sources

    def _summarise(self, names: str) -> PromptSummary:
        most = self._config.rollout_max_prompt_len
        if not len(self):
            least = min(self._too_long)
            raise InputError(
                f"every prompt in {names} is longer than --rollout-max-prompt-len {most}; "
                f"the shortest has {least if least < math.inf else 'many more'} tokens"
            )
        unnamed = "by --prompt-template" if self._config.prompt_template else "None"
        found = "; ".join(
            f"prompt {repr(prompt) if prompt else unnamed}, label {label!r}"
            for prompt, label in self._columns
        )
        description = f"{counted(len(self), 'prompt')} from {names} ({found})"
        if self._images.most_tokens:
            description += f", with {self._images}"
        if self._too_long:
            description += f"; left out {len(self._too_long):,} of over {most} tokens"
        longest, first = len(self[self._widest[1]].prompt_tokens), self[0].prompt_tokens
        # One prompt's tokens stand for the template and the system prompt.
        self._digest.update(repr(first).encode())
        return PromptSummary(
            count=len(self),
            description=description,
            notes=self._notes,
            longest=max(longest, self._most_counted),
            example=self._codec.decode(self._codec.images.shortened(first), special_tokens=True),
            fingerprint=f"{len(self)} rows, {self._digest.hexdigest()}",
            image_tokens=self._images.most_tokens,
        )

    def _open(self, name: str, reader: PromptReader, held_out: bool) -> Iterator[RowSource]:
        if name.startswith("builtin:") and name != ARITHMETIC:
            raise InputError(f"unknown data set {name}; the built-in one is {ARITHMETIC}")
        known, encoding = reader.prompt_columns, self._config.data_encoding
        return open_sources(name, known, self._notes.append, held_out=held_out, encoding=encoding)

    def _read(self, source: RowSource, reader: PromptReader) -> None:
        columns: set[str] = set()
        for number, stored in source.rows:
            try:
                row = reader.read_prompt(stored, source.image_paths)
                row.images = self._codec.images.placed(row.images)
                self._add(row, stored, number, reader)
            except InputError as error:
                raise source.refusal(number, error) from None
            if row.images:
                self._images.add(row.images, source, number)
            columns.update(stored)
        self._images.wait()
        if not columns:
            raise InputError(f"{source.name} has no rows")
        try:
            self._needs.check_columns(columns)
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from None

    def _add(self, row: Row, stored: Any, number: int, reader: PromptReader) -> None:
        self._needs.check_label(row.label, stored)
        options = {name: value for name, value in row.options.items() if value is not None}
        text = _as_bytes(row.prompt) + (repr(options).encode() if options else b"")
        size = len(text)
        is_plainly_short = type(row.prompt) is str and size <= self._plain_bytes and not row.options
        is_counted = bool(row.images) or self._codec.images.has_placeholder(text)
        if (is_counted or not is_plainly_short) and self._is_too_long(row, size, is_counted):
            return
        if self._template_tokens and self._template_tokens.search(text):
            if isinstance(row.prompt, str) and self._template_tokens.match(text.lstrip()):
                raise InputError(_TEMPLATED_TWICE)
            reader.remarks["the prompt has the chat template's special tokens inside it"] += 1
        self._columns[row.input_key, row.label_key] = None
        if size > self._widest[0]:
            self._widest = (size, len(self))
        self._digest.update(b"%b\0%b\0" % (text, str(row.label).encode("utf-8", "replace")))
        images = [image.without_data() for image in row.images]
        self._spool.append((stored, len(self._sources) - 1, number, images))

    def _is_too_long(self, row: Row, size: int, is_counted: bool) -> bool:
        """A token takes at least a byte, so few prompts have to be tokenized to know."""
        leaves_out_above = self._config.rollout_max_prompt_len
        with self._limit.named("shorten it, or leave such out with --rollout-max-prompt-len"):
            try:
                if size > self._surely_fits:  # Before the overhead, which renders the row.
                    self._codec.check_size(self._whole(row), row.options, self._most)
                if size + self._overhead(row) <= self._surely_fits and not is_counted:
                    return False
                tokens = len(self._encode(row))
            except TooLongError:
                if not leaves_out_above:
                    raise
                self._too_long.append(math.inf)
                return True
        if tokens > (leaves_out_above or math.inf):
            self._too_long.append(tokens)
            return True
        self._limit.check(tokens, self._response_tokens)
        self._most_counted = max(self._most_counted, tokens)
        return False

    def _overhead(self, row: Row) -> float:
        """Returns the most tokens that the template adds, and checks that it shows every turn."""
        messages = [] if isinstance(row.prompt, str) else row.prompt
        if row.options or any(len(message) > 2 for message in messages):
            self._check_shown(row)
            return math.inf  # Tool calls and the like can become text of any length.
        roles = tuple([message["role"] for message in messages])
        if roles not in self._overheads:
            blank = Row([{"role": role, "content": "."} for role in roles] or ".", {})
            self._overheads[roles] = len(self._encode(blank)) + _SPARE_TOKENS
            self._check_shown(blank)
            if not roles:
                self._plain_bytes = self._surely_fits - self._overheads[roles]
        return self._overheads[roles]

    def _check_shown(self, row: Row) -> None:
        if row.options.get("tools") and not self._codec.chat.shows_tools:
            raise InputError(
                "the column 'tools' would not reach the prompt, as the chat template has no place "
                "for it; remove it, or see --chat-template"
            )
        if self._codec.applies_chat_template:
            self._codec.chat.check_shows(as_messages(self._whole(row)), row.options)

    @cached_property
    def _template_tokens(self) -> re.Pattern[bytes] | None:
        """Prompts often mention the thinking tags, so those do not count."""
        if not self._codec.applies_chat_template:
            return None
        added, blank = self._codec.added_tokens, self._codec.encode(".")
        texts = {added[token].content.strip() for token in blank if token in added}
        texts = {text for text in texts if len(text) > 2 and "think" not in text}
        return re.compile("|".join(map(re.escape, sorted(texts))).encode()) if texts else None

    def _whole(self, row: Row) -> Prompt:
        sample = Sample(prompt=row.prompt)
        return SampleMixin.with_system_prompt([sample], self._config.system_prompt)[0].prompt

    def _encode(self, row: Row) -> tuple[int, ...]:
        return self._codec.encode(self._whole(row), row.options, self._most, row.images)


def _as_checked(image: Image, checked: Image) -> Image:
    if image.digest != checked.digest:
        raise InputError(f"the image {image.path or 'in it'} has changed since the run started")
    return replace(checked, data=image.data)


def check_system_prompt(config: DataConfig, codec: Codec, limit: LengthLimit) -> None:
    """Names what all rows share, where that alone is too long."""
    with limit.named("shorten --system-prompt, the tools' schemas or the template's arguments"):
        codec.check_size(config.system_prompt or "", None, limit.tokens)


def _as_bytes(prompt: Prompt) -> bytes:
    text = (
        prompt
        if isinstance(prompt, str)
        else "\0".join([str(v) for m in prompt for v in m.values()])
    )
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode") from None
