"""Turns messages into tokens, and keeps whatever came from outside as plain text."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.image_tokens import Images
from megatron_rl.models.chat import MARK, Options
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import MOST_CHARACTERS_A_TOKEN, check_characters, check_in_pieces
from megatron_rl.rows.image_marks import MARK as MARK_OF_IMAGE
from megatron_rl.rows.images import Image
from megatron_rl.rows.messages import REASONING_KEYS, SYSTEM_ROLES, Message, tool_calls_of
from megatron_rl.util.text import ends_of

# Goes inside a control token's text. The two sides are encoded apart, and so cannot join up.
# Unicode keeps this code point for such uses inside a program.
BREAK = "\ufdd0"
_CUT = "\n[...]\n"
_FIRST_CHARACTERS_A_TOKEN = 8  # Enough for most texts.


class Renderer:
    def __init__(self, codec: Codec) -> None:
        self._codec, self._chat = codec, codec.chat
        added, template = codec.added_tokens.values(), codec.chat.source({"tools": []})
        special = [token.content for token in added if token.special]
        self._special = _starts_of(special)
        self._control = _starts_of([*special, *(t.content for t in added if t.content in template)])
        self._shown: set[frozenset[object]] = set()

    def prompt(
        self,
        messages: Sequence[Message],
        options: Options,
        trusted: Collection[str],
        most: float = math.inf,
    ) -> str:
        """Returns the template's prompt for these messages, with a BREAK wherever one is needed.

        `trusted` are the texts of the row's own messages, which mean what they did in the data.
        Messages that have far more than `most` tokens raise `TooLongError`.
        """
        check_characters([messages, options], most)
        messages = [*messages[:1], *(self._placed(*pair) for pair in pairwise(messages))]
        kinds = [(message["role"], len(tool_calls_of(message))) for message in messages]
        if (neighbours := frozenset(pairwise([None, *kinds]))) not in self._shown:
            self._chat.check_shows(messages, options)
            self._shown.add(neighbours)
        asked = len(list(takewhile(lambda m: m["role"] not in ("assistant", "tool"), messages)))
        texts = [self._as_text(m, trusted, is_asked=n < asked) for n, m in enumerate(messages)]
        text = self._chat.render(texts, options, "new turn")
        check_in_pieces(self._codec.tokenizer, text.replace(BREAK, ""), most)
        return text

    def encode(self, text: str, before: str = "") -> list[int]:
        """Takes a prompt, or the part of one that follows the text `before`."""
        first, *rest = text.split(BREAK)
        tokens = self._codec.encode_after(before, first) + self._encode_pieces(rest)
        if tokens:
            self._codec.source.check_tokens(tokens, "a message")
        return tokens

    def encode_with_images(self, text: str, before: str, known: Images) -> tuple[list[int], Images]:
        """Also returns which of the episode's images the text shows."""
        text, shown = self._codec.images.expanded(text, known)
        tokens = self.encode(text, before)
        self._codec.images.check(tokens, shown)
        return tokens, shown

    def after_turn(
        self, messages: Sequence[Message], place: int, options: Options, trusted: Collection[str]
    ) -> list[int]:
        """Returns the tokens of the prompt that follow the assistant's turn before this place.

        They are for rewards, so an image stays a mark.
        """
        turn, reply = messages[place - 1 : place + 1]
        turn = turn if "tool_calls" in turn else turn | {"content": MARK + "0"}
        reply = reply | {"content": f"{MARK}1{reply['content']}"}
        marked = [*messages[: place - 1], turn, reply, *messages[place + 1 :]]
        before, _, rest = self.prompt(marked, options, trusted).partition(MARK + "1")
        ends = "|".join(map(re.escape, [MARK + "0", *self._codec.endings.values()]))
        *earlier, header = re.split(ends, before)
        return self.encode(header + rest if earlier and rest else rest)

    def shortened(self, text: str, limit: int) -> str:
        """Returns the text itself if it has at most so many tokens, and else its two ends.

        Only the first and the last `limit * MOST_CHARACTERS_A_TOKEN` characters play any part.
        """
        if len(pieces := MARK_OF_IMAGE.split(text)) > 1:  # Images stay, and do not count.
            share = max(limit // max(sum(map(bool, pieces[::2])), 1), 1)
            return "".join(
                Image(piece).mark if place % 2 else self.shortened(piece, share)
                for place, piece in enumerate(pieces)
            )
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

    def _placed(self, previous: Message, message: Message) -> Message:
        """The user reports a call that cannot be read, where a result needs a call before it."""
        is_alone = previous["role"] == "assistant" and "tool_calls" not in previous
        if is_alone and message.get("is_error") and not self._shows_lone_results:
            return {"role": "user", "content": message["content"], "is_error": True}
        return message

    @cached_property
    def _shows_lone_results(self) -> bool:
        try:
            roles = ("user", "assistant", "tool")
            self._chat.check_shows([{"role": role, "content": "."} for role in roles])
        except InputError:
            return False
        return True

    def _as_text(self, message: Message, trusted: Collection[str], *, is_asked: bool) -> Message:
        """Instructions and earlier turns may mention tags such as <think>. Observations may not."""
        content = message["content"]
        own = max((text for text in trusted if content.startswith(text)), key=len, default="")
        may_have_tags = is_asked or message["role"] in (*SYSTEM_ROLES, "assistant")
        pattern = self._special if may_have_tags else self._control
        if calls := tool_calls_of(message):
            message = message | {"tool_calls": calls}
        message = message | {"content": own + _with_breaks(content[len(own) :], pattern)}
        for key in message.keys() & {*REASONING_KEYS, "tool_calls"}:
            message[key] = self._nested_as_text(message[key], self._special)
        for key in message.keys() & {"name", "tool_call_id"}:
            message[key] = self._nested_as_text(message[key], self._control)
        return message

    def _nested_as_text(self, value: Any, pattern: re.Pattern[str] | None) -> Any:
        if isinstance(value, list):
            return [self._nested_as_text(item, pattern) for item in value]
        if not isinstance(value, dict):
            return _with_breaks(value, pattern) if isinstance(value, str) else value
        return {  # Some templates repeat a call's name above its result.
            self._nested_as_text(key, pattern): self._nested_as_text(
                item, self._control if key == "name" else pattern
            )
            for key, item in value.items()
        }

    def _encode_plain(self, text: str) -> list[int]:
        return self._encode_pieces(_with_breaks(text, self._control).split(BREAK))

    def _encode_pieces(self, pieces: Iterable[str]) -> list[int]:
        """Each is tokenized as if in the middle of a word."""
        return [token for text in pieces for token in self._codec.encode_after("0", text)]


def _starts_of(texts: Iterable[str]) -> re.Pattern[str] | None:
    """Matches the first character of any of these texts, even where they overlap."""
    if not (texts := sorted({text for text in texts if len(text.strip()) > 1})):
        return None
    firsts = re.escape("".join({text[0] for text in texts}))
    return re.compile(f"(?=[{firsts}])(?={'|'.join(map(re.escape, texts))}).", re.DOTALL)


def _with_breaks(text: str, pattern: re.Pattern[str] | None) -> str:
    text = text.encode(errors="replace").decode().replace(BREAK, "\ufffd")
    return pattern.sub(rf"\g<0>{BREAK}", text) if pattern else text
