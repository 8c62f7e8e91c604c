"""A set of prompts, checked once and then kept on disk, and tokenized as they are drawn."""

import marshal
import math
import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import xxhash

from megatron_rl.config import ARITHMETIC, DataConfig
from megatron_rl.data.arithmetic import arithmetic_rows
from megatron_rl.data.rows import INPUT_KEYS, Prompt, column_name, find_keys, read_columns
from megatron_rl.data.sources import RowSource, open_sources
from megatron_rl.errors import InputError
from megatron_rl.hub.codec import Codec
from megatron_rl.hub.limits import LengthLimit
from megatron_rl.samples import Sample, SampleMixin
from megatron_rl.text import counted

_SPARE_TOKENS = 16  # For tokens that merge otherwise at the template's seams.


class RowNeeds(Protocol):
    """What the rewards need of the data. Both methods refuse by raising InputError."""

    def check_label(self, label: Any) -> None: ...

    def check_columns(self, columns: set[str]) -> None: ...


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
    ) -> None:
        self._config, self._codec, self._needs = config, codec, needs
        self._limit, self._response_tokens = limit, response_tokens
        self._surely_fits = min(
            config.rollout_max_prompt_len or math.inf, limit.tokens - response_tokens
        )
        self._spool = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        self._ends = array("q", [0])
        self._digest = xxhash.xxh3_64()
        self._columns: dict[tuple[str, str | None], None] = {}
        self._too_long: list[int] = []
        self._widest = (0, 0)  # The most bytes in a prompt, and its place.
        self._overheads: dict[tuple[str, ...], int] = {}  # The template's tokens, by roles.
        self._plain_bytes = 0.0  # A text prompt of so many bytes surely fits.
        self.notes: list[str] = []
        for name in sources:
            for source in self._open(name, held_out):
                self._read(source, (None, None) if name == ARITHMETIC else config.keys)
        self._spool.flush()

        names, most = ", ".join(sources), config.rollout_max_prompt_len
        if not len(self):
            raise InputError(
                f"every prompt in {names} is longer than --rollout-max-prompt-len {most}; "
                f"the shortest has {min(self._too_long)} tokens"
            )
        found = "; ".join(f"prompt {keys[0]!r}, label {keys[1]!r}" for keys in self._columns)
        self.description = f"{counted(len(self), 'prompt')} from {names} ({found})"
        if self._too_long:
            self.description += f"; left out {len(self._too_long):,} of over {most} tokens"
        self.longest = len(self[self._widest[1]].prompt_tokens)
        # One prompt's tokens stand for the template and the system prompt.
        self._digest.update(repr(self[0].prompt_tokens).encode())
        self.fingerprint = f"{len(self)} rows, {self._digest.hexdigest()}"

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, place: int) -> Sample:
        start, end = self._ends[place], self._ends[place + 1]
        row, *keys = marshal.loads(os.pread(self._spool.fileno(), end - start, start))
        prompt, label = read_columns(row, *keys)
        if column_name(keys[0]) in ("prompt", "messages"):
            del row[keys[0]]  # Every dialect passes it already.
        return Sample(prompt=prompt, label=label, metadata=row, prompt_tokens=self._encode(prompt))

    def _open(self, name: str, held_out: bool) -> Iterator[RowSource]:
        if name == ARITHMETIC:
            return iter([RowSource(name, "row", enumerate(arithmetic_rows(held_out=held_out), 1))])
        if name.startswith("builtin:"):
            raise InputError(f"unknown data set {name}; the built-in one is {ARITHMETIC}")
        key = self._config.input_key
        return open_sources(name, [column_name(key)] if key else INPUT_KEYS, self.notes.append)

    def _read(self, source: RowSource, given: tuple[str | None, str | None]) -> None:
        columns: set[str] = set()
        for number, row in source.rows:
            try:
                self._add(row, find_keys(row, *given))
            except InputError as error:
                raise source.refusal(number, error) from None
            columns.update(row)
        if not columns:
            raise InputError(f"{source.name} has no rows")
        try:
            self._needs.check_columns(columns)
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from None

    def _add(self, row: Any, keys: tuple[str, str | None]) -> None:
        prompt, label = read_columns(row, *keys)
        self._needs.check_label(label)
        text = _as_bytes(prompt)
        size = len(text)
        is_plainly_short = type(prompt) is str and size <= self._plain_bytes
        if not is_plainly_short and self._is_too_long(prompt, size):
            return
        self._columns[keys] = None
        if size > self._widest[0]:
            self._widest = (size, len(self))
        self._digest.update(b"%b\0%b\0" % (text, str(label).encode("utf-8", "replace")))
        self._ends.append(self._ends[-1] + self._spool.write(marshal.dumps((row, *keys), 2)))

    def _is_too_long(self, prompt: Prompt, size: int) -> bool:
        """A token takes at least a byte, so few prompts have to be tokenized to know."""
        roles = () if isinstance(prompt, str) else tuple([turn["role"] for turn in prompt])
        if roles not in self._overheads:
            # This also shows, before the run starts, whether the template takes these roles.
            blank = [{"role": role, "content": "."} for role in roles] or "."
            self._overheads[roles] = len(self._encode(blank)) + _SPARE_TOKENS
            if not roles:
                self._plain_bytes = self._surely_fits - self._overheads[roles]
        if size + self._overheads[roles] <= self._surely_fits:
            return False
        tokens = len(self._encode(prompt))
        if tokens > (self._config.rollout_max_prompt_len or math.inf):
            self._too_long.append(tokens)
            return True
        self._limit.check(tokens, self._response_tokens)
        return False

    def _encode(self, prompt: Prompt) -> tuple[int, ...]:
        (sample,) = SampleMixin.with_system_prompt(
            [Sample(prompt=prompt)], self._config.system_prompt
        )
        return self._codec.encode(sample.prompt)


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
