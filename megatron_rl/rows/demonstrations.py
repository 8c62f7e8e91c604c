"""Reads a row as a demonstration, so that none of its parts is mistaken or lost."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import Columns, as_text, column_name
from megatron_rl.rows.images import HERE, ImagePaths
from megatron_rl.rows.messages import (
    THINKING_TAGS,
    Message,
    as_turns,
    exchange,
    holds_messages,
    read_messages,
    reasoning_of,
)
from megatron_rl.rows.reader import INPUT_KEYS, Row, RowReader, check_asks
from megatron_rl.util.text import excerpt

# A demonstration's question, and the columns that may hold its answer.
_PAIRS = {
    "instruction": ("output",),
    "prompt": ("response", "completion"),
    "question": ("response", "answer"),
    "query": ("response",),
}
_CONVERSATION_KEYS = ("messages", "conversations")
_REPLY_KEYS = ("output", "response", "completion")
_ANSWER_KEYS = (*_REPLY_KEYS, "answer")

# Beside one of these, `answer` is usually the bare result. In some data sets it is the reverse.
_WORKED_KEYS = (
    *_REPLY_KEYS,
    *("solution", "solutions", "generated_solution", "responses", "generation", "generations"),
    *("rationale", "reasoning", "explanation", "cot", "chain_of_thought", "long_answer"),
)


class DemonstrationReader(RowReader):
    def __init__(
        self,
        input_key: str | None = None,
        *,
        response_key: str | None = None,
        template: str | None = None,
    ) -> None:
        super().__init__(input_key, template)
        self._response_key = response_key
        filled = self.template.columns if self.template else ()
        self._flagged = (*filter(None, (input_key, response_key)), *filled)  # Flags name these.

    @property
    def demonstration_columns(self) -> tuple[str, ...]:
        return (*_PAIRS, *_CONVERSATION_KEYS, *_ANSWER_KEYS, *self._flagged)

    def read_demonstration(self, row: Any, paths: ImagePaths = HERE) -> Row:
        """The row's prompt is then the whole conversation, answers included."""
        columns = Columns.of(row)
        if str(columns.value(row, "label")).lower() == "false":  # As in KTO's data.
            raise InputError(
                "'label' is false, which marks an answer to avoid; remove this row, or if the "
                "column means something else, rename it"
            )
        found = Row(self._conversation(row, columns), {})
        self._add_context(found, row, columns)
        self._add_images(found, row, columns, paths)
        messages = as_turns("user", found.prompt)
        self._count_odd_roles(messages)
        roles = [message["role"] for message in messages]
        if "assistant" not in roles:
            raise InputError("a demonstration needs an assistant's turn")
        if roles[-1] != "assistant":
            self.remarks["what follows the last assistant's turn is left out"] += 1
        check_asks(messages[: roles.index("assistant")], "a demonstration needs a prompt, and it")
        answer = next(turn for turn in reversed(messages) if turn["role"] == "assistant")
        for name, thinking in self._unused(row, columns, "reasoning_content", "thinking").items():
            _add_thinking(answer, name, thinking)
        if self._unused(row, columns, "reasoning"):  # It is as often a label, or a judge's.
            self.remarks["'reasoning' is left out; to train on it, rename it 'thinking'"] += 1
        found.prompt = messages
        return found

    def _conversation(self, row: Mapping[str, Any], columns: Columns) -> list[Message]:
        key, value = self._response_key, columns.value(row, *_CONVERSATION_KEYS)
        if key and (value is None or columns.find((key,))):
            return self._with_named_answer(key, row, columns)
        if value is not None:
            if not holds_messages(value):
                raise InputError(f"expected a list of messages, not {excerpt(value, 80)}")
            if key:
                self.remarks[f"there is no {key!r}, so the messages' own answers are used"] += 1
            return self._untemplated(_answered(read_messages(value), row, columns))
        if self.template and self.template.fits(columns):
            answer = _find_answer(row, columns, _ANSWER_KEYS, self.template.columns)
            if answer is not None:
                return exchange(self._filled(self.template, row, columns), answer)
        named = {self._input_key: _ANSWER_KEYS} if self._input_key else {}
        for ask_key, answer_keys in (*named.items(), *_PAIRS.items()):
            if (ask := _ask(row, columns, ask_key)) is not None:
                answer = _find_answer(row, columns, answer_keys, (ask_key,))
                if answer is not None:
                    self._check_whole(ask, ask_key, row, columns)
                    return self._untemplated(exchange(ask, answer))
        pairs = ", ".join(f"{ask} + {' or '.join(answers)}" for ask, answers in _PAIRS.items())
        filled = [name for name, value in row.items() if value is not None]
        raise InputError(
            f"no expert columns among {excerpt(filled)}; expected messages, conversations, "
            f"{pairs}; or name them with --input-key and --response-key"
        )

    def _with_named_answer(
        self, key: str, row: Mapping[str, Any], columns: Columns
    ) -> list[Message]:
        if not columns.find((key,)):
            raise InputError(f"no column {key!r} (--response-key) among {excerpt(list(row), 200)}")
        if (answer := columns.value(row, key)) is None:
            raise InputError(f"the answer in {key!r} (--response-key) is empty")
        if self.template and self.template.fits(columns):
            return exchange(self._filled(self.template, row, columns), answer)
        names = filter(None, (self._input_key, *_CONVERSATION_KEYS, *_PAIRS, *INPUT_KEYS))
        asks = ((n, _ask(row, columns, n)) for n in names if column_name(n) != column_name(key))
        name, ask = next((pair for pair in asks if pair[1] is not None), ("", None))
        if ask is None:
            raise InputError(
                f"no prompt column among {excerpt(list(row), 200)}; name it with --input-key"
            )
        self._check_whole(ask, name, row, columns)
        turns = as_turns("user", ask)
        if turns and turns[-1]["role"] == "assistant":
            turns.pop()
            self.remarks[f"{key!r} replaces the messages' final answer"] += 1
        return self._untemplated(exchange(turns, answer))

    def _untemplated(self, messages: list[Message]) -> list[Message]:
        if self.template:
            self.remarks["the row's own prompt is used, as --prompt-template does not fit it"] += 1
        return messages

    def _unused(self, row: Mapping[str, Any], columns: Columns, *wanted: str) -> dict[str, Any]:
        """Returns those of the columns that hold something, and that no flag names."""
        names = (name for name in columns.find(wanted) if row[name] not in (None, "", [], False))
        return {n: row[n] for n in names if column_name(n) not in map(column_name, self._flagged)}

    def _check_whole(self, ask: Any, key: str, row: Mapping[str, Any], columns: Columns) -> None:
        """Refuses a question of which another column holds a further part."""
        if self._input_key or key in _CONVERSATION_KEYS:
            return
        beside = self._unused(row, columns, "instruction", "input", "context")
        if key == "instruction":  # A question that quotes it is only a formatted copy.
            asks = self._unused(row, columns, "prompt", "question", "query").items()
            own = as_text(columns.value(row, key)).strip()
            beside |= {name: text for name, text in asks if own not in as_text(text)}
        for name, part in beside.items():
            text = as_text(part).strip()
            if part != ask and not any(text in turn["content"] for turn in as_turns("user", ask)):
                raise InputError(
                    f"the prompt is split over {key!r} and {name!r}; join them with "
                    f"--prompt-template '{{{key}}} {{{name}}}', or choose one with --input-key"
                )


def _ask(row: Mapping[str, Any], columns: Columns, key: str) -> Any:
    instruction = columns.value(row, "instruction")
    if instruction is None or column_name(key) not in ("instruction", "input"):
        return columns.value(row, key)
    parts = (instruction, columns.value(row, "input"))  # Alpaca has its data in a second column.
    return "\n\n".join(as_text(part) for part in parts if part not in (None, ""))


def _answered(messages: list[Message], row: Mapping[str, Any], columns: Columns) -> list[Message]:
    """Messages that end in a question may have their answer in a column."""
    if messages and messages[-1]["role"] != "assistant":
        if reply := columns.value(row, *_REPLY_KEYS):
            return exchange(messages, reply)
        if columns.value(row, "chosen"):
            raise InputError("this row is a preference; to train on 'chosen', rename it 'response'")
    return messages


def _find_answer(
    row: Mapping[str, Any], columns: Columns, keys: tuple[str, ...], asks: tuple[str, ...]
) -> Any:
    """Returns the first of `keys` that is not null, or None. `asks` are the prompt's columns."""
    in_prompt = columns.find(asks)
    names = [name for name in columns.find(keys) if name not in in_prompt]
    name = next((name for name in names if row[name] is not None), None)
    if name is None or column_name(name) != "answer":
        return name and row[name]
    for other in columns.find(_WORKED_KEYS):
        if other not in in_prompt and row[other] not in (None, "", [], row[name]):
            raise InputError(
                f"both {name!r} and {other!r} could be the answer to train on; choose one with "
                "--response-key"
            )
    # In a table of several data sets, a row has nulls for all the others' columns.
    is_padded = any(row[ask] is None for ask in columns.find((*_PAIRS, "messages")))
    if name != names[0] and not is_padded:
        raise InputError(
            f"{names[0]!r} is empty, and {name!r} may be only its result; remove this row, or "
            "choose the column with --response-key"
        )
    return row[name]


def _add_thinking(turn: Message, name: str, thinking: Any) -> None:
    """Gives an answer the thinking that has a column of its own."""
    mend = "if the model is not to learn it, rename the column"
    if not isinstance(thinking, str) or thinking.lower() in ("true", "false", "on", "off"):
        raise InputError(f"{name!r} must be the text of the answer's thinking; {mend}")
    is_inline = turn["content"].lstrip().startswith(tuple(THINKING_TAGS))
    if not (own := turn["content"] if is_inline else reasoning_of(turn)):
        turn["reasoning_content"] = thinking
    elif thinking.strip() not in own:
        raise InputError(f"the answer has other thinking than {name!r}; {mend}")
