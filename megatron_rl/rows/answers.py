"""Finds a demonstration's parts among its columns, so that none is mistaken or lost."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import Columns, as_text, column_name
from megatron_rl.rows.messages import THINKING_TAGS, Message, as_turns, reasoning_of

# A demonstration's question, and the columns that may hold its answer.
PAIRS = {
    "instruction": ("output",),
    "prompt": ("response", "completion"),
    "question": ("response", "answer"),
    "query": ("response",),
}
REPLY_KEYS = ("output", "response", "completion")
ANSWER_KEYS = (*REPLY_KEYS, "answer")

# Beside one of these, `answer` is usually the bare result. In some data sets it is the reverse.
_WORKED_KEYS = (
    *REPLY_KEYS,
    *("solution", "solutions", "generated_solution", "responses", "generation", "generations"),
    *("rationale", "reasoning", "explanation", "cot", "chain_of_thought", "long_answer"),
)


def find_answer(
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
    is_padded = any(row[ask] is None for ask in columns.find((*PAIRS, "messages")))
    if name != names[0] and not is_padded:
        raise InputError(
            f"{names[0]!r} is empty, and {name!r} may be only its result; remove this row, or "
            "choose the column with --response-key"
        )
    return row[name]


def check_whole(ask: Any, key: str, beside: Mapping[str, Any]) -> None:
    """Refuses a question of which another column holds a further part."""
    for name, part in beside.items():
        text = as_text(part).strip()
        if part != ask and not any(text in turn["content"] for turn in as_turns("user", ask)):
            raise InputError(
                f"the prompt is split over {key!r} and {name!r}; join them with --prompt-template "
                f"'{{{key}}} {{{name}}}', or choose one with --input-key"
            )


def add_thinking(turn: Message, name: str, thinking: Any) -> None:
    """Gives an answer the thinking that has a column of its own."""
    mend = "if the model is not to learn it, rename the column"
    if not isinstance(thinking, str) or thinking.lower() in ("true", "false", "on", "off"):
        raise InputError(f"{name!r} must be the text of the answer's thinking; {mend}")
    is_inline = turn["content"].lstrip().startswith(tuple(THINKING_TAGS))
    if not (own := turn["content"] if is_inline else reasoning_of(turn)):
        turn["reasoning_content"] = thinking
    elif thinking.strip() not in own:
        raise InputError(f"the answer has other thinking than {name!r}; {mend}")
