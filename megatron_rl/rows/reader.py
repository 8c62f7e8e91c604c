"""Reads a row as a prompt with its label, for training or for evaluation.

A column that changes what the model should see is honoured or refused. Any other is passed on to
the reward functions.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import Columns, column_name
from megatron_rl.rows.image_marks import holds_image, images_of_cell, is_one_image, with_marks
from megatron_rl.rows.images import HERE, Image, ImagePaths, read_image
from megatron_rl.rows.messages import (
    IMAGES,
    KNOWN_ROLES,
    Message,
    as_turn,
    as_turns,
    holds_messages,
    read_history,
    read_messages,
    tool_names,
)
from megatron_rl.rows.prompt_template import PromptTemplate
from megatron_rl.rows.template_options import template_options
from megatron_rl.util.text import counted, excerpt

Prompt = str | list[Message]

INPUT_KEYS = ("prompt", "messages", "question", "problem", "input", "query", "conversations")
LABEL_KEYS = ("reward_model", "label", "answer", "solution", "ground_truth")
SYSTEM_KEYS = ("system", "system_prompt")

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_MISSPELLING = 0.75  # How alike difflib finds "user" and "usre".
IMAGE_KEYS = ("images", "image", "image_url")
_OTHER_MEDIA_KEYS = ("videos", "video", "audios", "audio")
_AGENT_KEYS = ("tools_kwargs", "interaction_kwargs")
_SINGLE_TURN_AGENTS = (None, "", "single_turn_agent")
_CONTEXT_KEYS = (
    *SYSTEM_KEYS,
    *_OTHER_MEDIA_KEYS,
    *_AGENT_KEYS,
    *("history", "tools", "agent_name", "extra_info", "chat_template_kwargs", "enable_thinking"),
    "functions",
)


@dataclass(slots=True)
class Row:
    """`options` are this row's own arguments to the chat template."""

    prompt: Prompt
    options: dict[str, Any]
    label: Any = None
    input_key: str | None = None
    label_key: str | None = None
    images: tuple[Image, ...] = ()  # In the order of their marks in the prompt.
    marked: Mapping[str, Any] | None = None  # The columns that held those, with marks instead.

    def passed_on(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the columns for the user's code, less a prompt that every dialect passes."""
        is_passed = column_name(self.input_key) in ("prompt", "messages")
        stored = {**stored, **self.marked} if self.marked else stored
        return {k: v for k, v in stored.items() if not (is_passed and k == self.input_key)}


@dataclass(frozen=True)
class EpisodeAbilities:
    """What a run's tools, environment or agent can do with a row. A single turn has none."""

    tools: tuple[str, ...] = ()  # The names of the run's tools.
    has_code: bool = False  # An environment or an agent gets the whole row, and may write a prompt.


class RowReader:
    """What prompts and demonstrations share. `remarks` counts what was left out of rows."""

    def __init__(
        self, input_key: str | None, template: str | None, abilities: EpisodeAbilities | None = None
    ) -> None:
        self._input_key, self._abilities = input_key, abilities or EpisodeAbilities()
        self.template = PromptTemplate(template) if template else None
        self.remarks: Counter[str] = Counter()
        self.filled_rows = 0  # Those whose prompt came from the template.
        self.image_keys: tuple[str, ...] | None = None  # Those of --multimodal-keys.
        self.model_sees = False

    def notes(self, source: str) -> Iterator[str]:
        for remark, count in self.remarks.items():
            yield f"in {counted(count, 'row')} of {source}, {remark}"

    def _filled(self, template: PromptTemplate, row: Mapping[str, Any], columns: Columns) -> str:
        text = template.fill(row, columns)
        self.filled_rows += 1
        for name in dict.fromkeys(template.columns):
            if columns.value(row, name) is None:
                self.remarks[f"{name!r} is empty, and leaves a gap in --prompt-template"] += 1
        return text

    def _add_images(
        self, found: Row, row: Mapping[str, Any], columns: Columns, paths: ImagePaths
    ) -> None:
        keys = self.image_keys
        names = columns.find(IMAGE_KEYS if keys is None else keys)
        prompt = found.prompt
        has_parts = not isinstance(prompt, str) and any(IMAGES in message for message in prompt)
        if not (names or has_parts) and (keys or (keys is None and self.model_sees)):
            self._refuse_unread_images(found, row, columns)
        if not (has_column := bool(names or keys)) and not has_parts:
            return
        read = partial(read_image, paths=paths)
        cells = {name: own for name in names if (own := images_of_cell(row[name], read))}
        if len(cells) > 1 and keys is None:
            raise InputError(
                f"both {' and '.join(map(repr, cells))} have images; choose with --multimodal-keys"
            )
        given = [image for own in cells.values() for image in own] if has_column else None
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, images = with_marks(asked, read, given)
        found.prompt = messages[0]["content"] if isinstance(prompt, str) else messages
        found.images = tuple(images)
        found.marked = {
            name: own[0].mark if is_one_image(row[name]) else [image.mark for image in own]
            for name, own in cells.items()
        } | ({found.input_key: messages} if has_parts and found.input_key else {})

    def _refuse_unread_images(self, found: Row, row: Mapping[str, Any], columns: Columns) -> None:
        """The model would otherwise be asked about a picture that it is not shown."""
        filled = columns.find(tuple(self.template.columns)) if self.template else ()
        for name, cell in row.items():
            if name not in (found.input_key, found.label_key, *filled) and holds_image(cell):
                raise InputError(
                    f"the model would not see the image in {excerpt(repr(name), 60)}; name that "
                    """column in --multimodal-keys, or give '{"image": []}' to show none"""
                )

    def _count_odd_roles(self, messages: list[Message]) -> None:
        """Some templates write any role, so a misspelled one would pass unseen."""
        odd = {message["role"] for message in messages}.difference(KNOWN_ROLES)
        for role in sorted(filter(str.isalpha, odd)):  # A number tells speakers apart.
            for meant in get_close_matches(role, _USUAL_ROLES, 1, _MISSPELLING):
                raise InputError(
                    f"the role {role!r} would not count as {meant!r}; correct it, or if it is a "
                    "role of its own, give it a name less like that"
                )
        if odd:
            self.remarks[f"a message's role is none of {', '.join(KNOWN_ROLES)}"] += 1

    def _add_context(self, found: Row, row: Mapping[str, Any], columns: Columns) -> None:
        _refuse_unsupported(row, columns, self._abilities)
        found.options = template_options(row)
        history = read_history(columns.value(row, "history"))
        if history is None:
            self.remarks["'history' holds no turns, so the model does not see it"] += 1
        system = next((row[name] for name in columns.find(SYSTEM_KEYS) if row[name]), None)
        if not (history or system):
            return
        messages = as_turns("user", found.prompt)
        own = messages[:1] if messages and messages[0]["role"] == "system" else []
        given = [as_turn("system", system)] if system else []
        if own and given and own[0]["content"] != given[0]["content"]:
            self.remarks["the system column is left out, as the messages have their own"] += 1
        found.prompt = [*(own or given), *(history or []), *messages[len(own) :]]


class PromptReader(RowReader):
    def __init__(
        self,
        input_key: str | None = None,
        label_key: str | None = None,
        *,
        label_keys: tuple[str, ...] = LABEL_KEYS,
        template: str | None = None,
        keeps_final_answer: bool = False,
        abilities: EpisodeAbilities | None = None,
    ) -> None:
        super().__init__(input_key, template, abilities)
        self._label_key, self._keeps_final_answer = label_key, keeps_final_answer
        self._label_keys = label_keys

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        if self.template:
            return self.template.columns
        return (self._input_key,) if self._input_key else INPUT_KEYS

    def read_prompt(self, row: Any, paths: ImagePaths = HERE) -> Row:
        columns = Columns.of(row)
        key, prompt = self._prompt(row, columns)
        found = Row(prompt, {}, None, key, self._find_label(row, columns))
        if found.label_key:
            label = row[found.label_key]
            is_wrapped = isinstance(label, dict) and "ground_truth" in label
            found.label = label["ground_truth"] if is_wrapped else label
        if columns.find(_CONTEXT_KEYS):
            self._add_context(found, row, columns)
            self._check_tools(found.options.get("tools") or [])
        self._add_images(found, row, columns, paths)
        return found

    def _prompt(self, row: Mapping[str, Any], columns: Columns) -> tuple[str | None, Prompt]:
        """Returns the prompt's column, if it has one, and the prompt."""
        if self.template:
            return None, self._as_prompt(self._filled(self.template, row, columns), None)
        may_lack = self._abilities.has_code and not self._input_key
        if may_lack and columns.value(row, *INPUT_KEYS) in (None, ""):
            self.remarks["there is no prompt, so the environment or agent has to write it"] += 1
            return None, ""
        key = self._find_input(row, columns)
        return key, self._as_prompt(row[key], key)

    def _check_tools(self, schemas: list[dict[str, Any]]) -> None:
        known = self._abilities.tools
        for name in tool_names(schemas) if known else ():
            if name not in known:
                raise InputError(
                    f"the column 'tools' offers {excerpt(repr(name), 60)}, and the run's tools are "
                    f"{', '.join(known)}"
                )

    def _find_input(self, row: Mapping[str, Any], columns: Columns) -> str:
        names, given = columns.find(self.prompt_columns), self._input_key
        if not names:
            wanted = f"no prompt column ({', '.join(INPUT_KEYS)})"
            wanted = f"no column {given!r} (--input-key)" if given else wanted
            raise InputError(
                f"{wanted} among {excerpt(list(row), 200)}; name it with --input-key, or build "
                "the prompt with --prompt-template"
            )
        name = next((name for name in names if row[name] is not None), names[0])
        if not given and column_name(name) == "input" and columns.value(row, "instruction"):
            raise InputError(
                "the prompt is split over 'instruction' and 'input'; join them with "
                "--prompt-template '{instruction} {input}', or choose one with --input-key"
            )
        return name

    def _find_label(self, row: Mapping[str, Any], columns: Columns) -> str | None:
        given = self._label_key
        names = columns.find((given,) if given else self._label_keys)
        if given and not names:
            raise InputError(f"no column {given!r} (--label-key) among {excerpt(list(row), 200)}")
        for place, name in enumerate(names):
            if row[name] is not None:
                # A worked solution is no stand-in for a missing answer: its last number may be any.
                follows_answer = place and column_name(names[place - 1]) in ("label", "answer")
                return None if follows_answer and column_name(name) == "solution" else name
        return None

    def _as_prompt(self, value: Any, key: str | None) -> Prompt:
        if type(value) is str and value and "[" not in value[:8] and not value.isspace():
            return value
        what = f"the prompt in {key!r}" if key else "the prompt"
        if not holds_messages(value):
            if not isinstance(value, str | None):
                raise InputError(f"{key!r} must be text or messages, not {excerpt(value, 80)}")
            if not (value and value.strip()):
                raise InputError(f"{what} is empty")
            return value
        messages = read_messages(value)
        self._count_odd_roles(messages)
        if messages and messages[-1]["role"] == "assistant" and not self._keeps_final_answer:
            messages.pop()  # Usually a worked answer, which the policy must not see.
            self.remarks[
                "the prompt's final assistant turn is dropped; with --continue-final-message, "
                "it would start the response"
            ] += 1
        check_asks(messages, what)
        return messages


def _refuse_unsupported(
    row: Mapping[str, Any], columns: Columns, abilities: EpisodeAbilities
) -> None:
    for name in columns.find(_OTHER_MEDIA_KEYS):
        if row[name] and row[name] != "[]":
            raise InputError(
                f"the column {name!r} would not reach the prompt, as a model takes only text and "
                "images, and no video or audio; remove it"
            )
    if abilities.has_code:
        return
    extra = columns.value(row, "extra_info")
    asked = [
        name
        for name in _AGENT_KEYS
        if _is_set(columns.value(row, name))
        or (isinstance(extra, Mapping) and _is_set(extra.get(name)))
    ]
    if asked and abilities.tools:
        raise InputError(
            f"{asked[0]!r} would not reach the functions of --tools; an --environment gets it in "
            "reset()"
        )
    if not abilities.tools and columns.value(row, "agent_name") not in _SINGLE_TURN_AGENTS:
        asked.insert(0, "agent_name")
    if asked:
        raise InputError(
            f"{asked[0]!r} asks for an episode of several turns, and this run has no tools; give "
            "it --tools or --environment, or to train on one turn, remove "
            f"{' and '.join(map(repr, asked))}"
        )


def _is_set(value: Any) -> bool:
    """Parquet fills in a None for each key that only other rows have."""
    if isinstance(value, Mapping):
        return any(member is not None for member in value.values())
    return bool(value)


def check_asks(messages: list[Message], what: str) -> None:
    """A system message alone can ask something, but not beside a user's turn that is blank."""
    asks = [m for m in messages if m["role"] not in ("system", "assistant")]
    asks = asks or [m for m in messages if m["role"] == "system"]
    if not any(message["content"].strip() for message in asks):
        raise InputError(f"{what} is empty")
