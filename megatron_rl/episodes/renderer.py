"""Turns messages into tokens, and keeps whatever came from outside as plain text."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from megatron_rl.errors import InputError
from megatron_rl.models.chat import MARK, Options
from megatron_rl.models.codec import Codec
from megatron_rl.models.conversation import outline_of
from megatron_rl.models.limits import MOST_CHARACTERS_A_TOKEN, check_characters, check_in_pieces
from megatron_rl.rows.messages import Message
from megatron_rl.util.text import ends_of

# Goes inside a control token's text. The two sides are encoded apart, and so cannot join up.
# Unicode keeps this code point for such uses inside a program.
_BREAK = "\ufdd0"
_ASK = {"role": "user", "content": "."}
_UNREAD_CALL = {"id": "call00000", "function": {"name": "unknown", "arguments": {}}}
_CUT = "\n[...]\n"
_FIRST_CHARACTERS_A_TOKEN = 8  # Enough for most texts.


class Renderer:
    """`trusted` are the texts of the row's own messages, which mean what they did in the data.

    Messages that have far more than `most` tokens raise `TooLongError`, and are not tokenized.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec, self._chat = codec, codec.chat
        added, template = codec.added_tokens.values(), codec.chat.source({"tools": []})
        special = [token.content for token in added if token.special]
        self._special = _starts_of(special)
        self._control = _starts_of([*special, *(t.content for t in added if t.content in template)])
        self._endings = {i: codec.decode([i], special_tokens=True) for i in codec.eos_ids}
        self._anchor = codec.tokenizer.eos_token or ""
        self._shown: set[tuple[str, ...]] = set()

    def prompt(
        self,
        messages: Sequence[Message],
        options: Options,
        trusted: Collection[str],
        most: float = math.inf,
    ) -> list[int]:
        first, *rest = self._render(messages, options, trusted, most).split(_BREAK)
        return self._encode(first) + self._encode_pieces(rest)

    def continuation(
        self,
        history: Sequence[Message],
        last_token: int,
        new: Sequence[Message],
        options: Options,
        trusted: Collection[str],
        most: float = math.inf,
    ) -> list[int]:
        """Returns what stands between a sampled turn, the last of `history`, and the next one.

        The template renders an outline of that turn, so what it would do to earlier turns, such as
        dropping their thinking, never reaches tokens that were sampled.
        """
        turn = history[-1]
        if new and new[0]["role"] == "tool" and "tool_calls" not in turn:
            turn = turn | {"tool_calls": [_UNREAD_CALL]}  # Some templates insist on a call.
        before = [*(message for message in history[:1] if message["role"] == "system"), _ASK]
        outline = self._as_text(outline_of(turn), ())
        whole = self._render([*before, outline, *new], options, trusted, most)
        _, mark, text = whole.partition(MARK)
        if not mark:
            raise InputError("the chat template leaves out an assistant's turn, or a tool call")
        if "tool_calls" in outline:
            text = text[self._rest_of_call(before, outline, options) :]
        # After any other ending, or none, the template's own closing still has to follow.
        if (ending := self._endings.get(last_token)) and text.lstrip().startswith(ending):
            text = text.lstrip().removeprefix(ending)
        return self._encode_pieces(text.split(_BREAK))

    def shortened(self, text: str, limit: int) -> str:
        """Returns the text itself if it has at most so many tokens, and else its two ends.

        Only the first and the last `limit * MOST_CHARACTERS_A_TOKEN` characters play any part.
        """
        text = ends_of(text, limit * MOST_CHARACTERS_A_TOKEN)
        width = limit * _FIRST_CHARACTERS_A_TOKEN
        while 2 * width < len(text):
            head, tail = self._encode_plain(text[:width]), self._encode_plain(text[-width:])
            if min(len(head), len(tail)) > limit:
                break
            width *= 2
        else:
            head = tail = self._encode_plain(text)
            if len(head) <= limit:
                return text
        kept = max(limit - len(self._encode_pieces([_CUT])), 0)
        head, tail = head[: kept - kept // 2], tail[len(tail) - kept // 2 :]
        # A token may end inside a character, and that character is left out.
        head_text, tail_text = (self._codec.decode(part).strip("\ufffd") for part in (head, tail))
        return head_text + _CUT + tail_text

    def _render(
        self, messages: Sequence[Message], options: Options, trusted: Collection[str], most: float
    ) -> str:
        check_characters([messages, options], most)
        if (roles := tuple(message["role"] for message in messages)) not in self._shown:
            self._chat.check_shows(messages, options)
            self._shown.add(roles)
        asked = len(list(takewhile(lambda role: role in ("system", "user"), roles)))
        texts = [self._as_text(m, trusted, is_asked=n < asked) for n, m in enumerate(messages)]
        text = self._chat.render(texts, options, "new turn")
        check_in_pieces(self._codec.tokenizer, text.replace(_BREAK, ""), most)
        return text

    def _rest_of_call(self, before: list[Message], outline: Message, options: Options) -> int:
        """Returns how much of what follows the mark still belongs to the call."""

        def after_mark(turn: Message) -> str:
            return self._chat.render([*before, turn], options).partition(MARK)[2]

        rest = after_mark(outline)
        if places := [rest.index(end) for end in self._endings.values() if end and end in rest]:
            return min(places)
        return len(rest.removesuffix(after_mark({"role": "assistant", "content": MARK})))

    def _as_text(
        self, message: Message, trusted: Collection[str], *, is_asked: bool = False
    ) -> Message:
        """Instructions and earlier turns may mention tags such as <think>. Observations may not."""
        content = message["content"]
        own = max((text for text in trusted if content.startswith(text)), key=len, default="")
        may_have_tags = is_asked or message["role"] in ("system", "assistant")
        pattern = self._special if may_have_tags else self._control
        message = message | {"content": own + _with_breaks(content[len(own) :], pattern)}
        if "tool_calls" in message:  # Some templates repeat a call's name above its result.
            calls = [c | {"function": self._named(c["function"])} for c in message["tool_calls"]]
            message |= {"tool_calls": calls}
        return self._named(message)

    def _named(self, item: Message) -> Message:
        if not isinstance(name := item.get("name"), str):
            return item
        return item | {"name": _with_breaks(name, self._control)}

    def _encode_plain(self, text: str) -> list[int]:
        return self._encode_pieces(_with_breaks(text, self._control).split(_BREAK))

    def _encode_pieces(self, pieces: Iterable[str]) -> list[int]:
        """Each goes after a special token, as some tokenizers put a space before a text's start."""
        skipped = len(self._anchor) > 0
        return [token for text in pieces for token in self._encode(self._anchor + text)[skipped:]]

    def _encode(self, text: str) -> list[int]:
        tokens = self._codec.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if tokens:
            self._codec.source.check_tokens(tokens, "a message")
        return tokens


def _starts_of(texts: Iterable[str]) -> re.Pattern[str] | None:
    """Matches the first character of any of these texts, even where they overlap."""
    if not (texts := sorted({text for text in texts if len(text.strip()) > 1})):
        return None
    firsts = re.escape("".join({text[0] for text in texts}))
    return re.compile(f"(?=[{firsts}])(?={'|'.join(map(re.escape, texts))}).", re.DOTALL)


def _with_breaks(text: str, pattern: re.Pattern[str] | None) -> str:
    text = text.encode(errors="replace").decode().replace(_BREAK, "\ufffd")
    return pattern.sub(rf"\g<0>{_BREAK}", text) if pattern else text
