"""Text to token ids and back."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, TokenizersBackend

from megatron_rl.errors import InputError
from megatron_rl.image_tokens import Images
from megatron_rl.models.chat import ChatTemplate, Options, PromptEnding
from megatron_rl.models.conversation import (
    FEW_TURNS,
    AssistantTurn,
    ConversationRenderer,
    text_of,
    trained_turns,
)
from megatron_rl.models.limits import LengthLimit, TooLongError, check_characters, check_in_pieces
from megatron_rl.models.source import ModelSource
from megatron_rl.models.vision.image_codec import ImageCodec, processors_template
from megatron_rl.rows.messages import Message, is_trained, reasoning_of, tool_calls_of
from megatron_rl.rows.reader import Prompt
from megatron_rl.rows.template_options import template_options
from megatron_rl.samples import Sample, as_messages
from megatron_rl.util.text import excerpt

_SEAM_CHARACTERS = 64  # So much of a text decides how the next one's start is tokenized.

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.*", "*.tiktoken")
# It has what the rules for splitting text differ in.
_PROBE = " How many APPLES, we'll ask:\n\n1. x =  1234567;\tcafe\u0301 camelCase 苹果!\r\n"


class Codec:
    """`chat_template`, which is a template's text, and `eos_token` replace the model's."""

    def __init__(
        self,
        source: ModelSource,
        *,
        apply_chat_template: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        continues_final_message: bool = False,
        more_eos_ids: frozenset[int] = frozenset(),
        eos_token: str | None = None,
    ) -> None:
        self.tokenizer, self.mended_tokenizer_config = load_tokenizer(source)
        self.source = source
        self.own_chat_template = chat_template
        self.tokenizer.chat_template = (
            chat_template or processors_template(source) or self.tokenizer.chat_template
        )
        self.images = ImageCodec(source, self.tokenizer)
        self.chat = ChatTemplate(
            self.tokenizer, source.name, template_kwargs or {}, self.images.placeholder
        )
        self.applies_chat_template = apply_chat_template
        self._continues_final_message = continues_final_message
        # A checkpoint knows its run by these, which leave out a nested config's.
        self.listed_eos_ids = frozenset(source.eos_ids | {self.tokenizer.eos_token_id} - {None})
        self.eos_ids = self.listed_eos_ids | source.text_model_eos_ids
        self.more_eos_ids = more_eos_ids - self.eos_ids
        self.eos_ids |= more_eos_ids
        self.own_eos_token = eos_token if eos_token != self.tokenizer.eos_token else None
        self.tokenizer.eos_token = eos_token or self.tokenizer.eos_token

    def render(self, prompt: Prompt, options: Options | None = None) -> str:
        if not self.applies_chat_template:
            if not isinstance(prompt, str) or options or self.images.are_in(prompt):
                raise InputError(
                    "messages, images, a system column and chat_template_kwargs cannot go with "
                    "--no-apply-chat-template"
                )
            return prompt
        messages = as_messages(prompt)
        ending: PromptEnding = "open turn" if self.is_begun(messages) else "new turn"
        return self.chat.render(messages, options, ending)

    def is_begun(self, messages: list[Message]) -> bool:
        """Whether the response goes on from the prompt's last message."""
        return self._continues_final_message and messages[-1]["role"] == "assistant"

    def encode(
        self,
        prompt: Prompt,
        options: Options | None = None,
        most: float = math.inf,
        images: Images = (),
    ) -> tuple[int, ...]:
        """Raises `TooLongError` if it would cost much to find that it has over `most` tokens."""
        self.check_size(prompt, options, most)
        text, shown = self.images.expanded(self.render(prompt, options), images)
        tokens = self._tokenize(text, most)
        self.images.check(tokens, shown)
        return tuple(tokens)

    def encode_conversation(
        self, messages: list[Message], options: Options, most: float = math.inf, images: Images = ()
    ) -> list[Sample]:
        """Returns the segments. Each turn that is trained on includes the EOS that ends it."""
        places = trained_turns(messages)
        self.check_size(messages[: places[-1] + 1], options, most, keeps_trained=True)
        if len(places) > FEW_TURNS:  # The segments could cost the square of a length past `most`.
            last_prompt = self.chat.render(messages[: places[-1]], options, "new turn")
            if len(self._tokenize(last_prompt, most)) > most:
                raise TooLongError(len(last_prompt))
        return [self._segment(turns, most, images) for turns in self._segments(messages, options)]

    def encode_after(self, before: str, text: str) -> list[int]:
        """Returns the tokens of a text that continues another, whose tokens stay as they are.

        Where the two would merge, it follows a stand-in, as some tokenizers put a space before a
        text's start, and some also after a special token.
        """
        for start in (before[-_SEAM_CHARACTERS:], "0", self.tokenizer.eos_token or ""):
            fixed, both = self._ids(start), self._ids(start + text)
            if both[: len(fixed)] == fixed:
                break
        return both[len(fixed) :]

    def check_size(
        self, prompt: Prompt, options: Options | None, most: float, *, keeps_trained: bool = False
    ) -> None:
        """Raises `TooLongError` for messages that are too long under any template. Renders nothing.

        A template may trim a message, and drop the thinking in an assistant's earlier turn.
        """
        check_characters([prompt, {**self.chat.defaults, **(options or {})}], most)
        shown = []
        for message in as_messages(prompt):
            if message["role"] != "assistant":
                shown.append(message.get("content"))
            elif keeps_trained and is_trained(message):
                shown += [reasoning_of(message), message["content"]]
        texts = (text.strip() for text in shown if isinstance(text, str))
        check_in_pieces(self.tokenizer, "\n".join(texts), most)

    def tokenized(
        self, samples: Sequence[Sample], limit: LengthLimit | None = None
    ) -> list[Sample]:
        """Encodes the prompts that have no tokens yet, and checks those that have."""
        ready, limit = [], limit or self.source.length_limit
        for sample in samples:
            sample = self.images.of_sample(sample)
            with limit.named(f"shorten the prompt of sample {sample.index}"):
                tokens = tuple(sample.prompt_tokens) or self.encode(
                    sample.prompt, template_options(sample.metadata), limit.tokens, sample.images
                )
            self.images.check(tokens, sample.images)
            self.source.check_tokens(tokens, f"the prompt of sample {sample.index}")
            ready.append(replace(sample, prompt_tokens=tokens))
        return ready

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        """Ids that the model has and the tokenizer lacks have no text."""
        ids = np.array(tokens, np.int64)  # transformers would check a list's items one by one.
        known = ids[ids < self._size]
        return self.tokenizer.decode(
            known, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def decode_response(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.decode(self.without_eos(tokens), special_tokens=special_tokens)

    def without_eos(self, tokens: Sequence[int]) -> Sequence[int]:
        """Leaves out the token that ended a response."""
        return tokens[:-1] if len(tokens) and tokens[-1] in self.eos_ids else tokens

    def is_stop(self, tokens: Sequence[int], stop: Sequence[str]) -> bool:
        """Whether the newest token is an EOS, or completes a stop string."""
        if tokens[-1] in self.eos_ids or not stop:
            return tokens[-1] in self.eos_ids
        # A token is at least a byte; the extra one keeps a leading space from being stripped.
        window = max(len(text.encode()) for text in stop) + 1
        tail = self.decode(tokens[-window:], special_tokens=True)
        return any(text in tail for text in stop)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give every id the same meaning."""
        vocabulary = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    @cached_property
    def endings(self) -> dict[int, str]:
        """The text of each token that ends a response."""
        texts = {token: self.decode([token], special_tokens=True) for token in sorted(self.eos_ids)}
        return {token: text for token, text in texts.items() if text}

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        return self.tokenizer.added_tokens_decoder

    def _tokenize(self, text: str, most: float) -> list[int]:
        check_in_pieces(self.tokenizer, text, most)
        # A template writes its own special tokens, and so does text that was rendered beforehand.
        bos = self.tokenizer.bos_token
        rendered = self.applies_chat_template or (bos is not None and text.startswith(bos))
        tokens = self._ids(text, add_special_tokens=not rendered)
        self.source.check_tokens(tokens, "the prompt")
        return tokens

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"the text is not valid Unicode: {excerpt(text)}") from None
        encoding = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return encoding["input_ids"]

    def _segment(self, turns: list[AssistantTurn], most: float, images: Images) -> Sample:
        """A prompt is tokenized without its answer, as it is when the model is served."""
        check_in_pieces(self.tokenizer, text_of(turns), most)
        pieces = [self.images.expanded(text, images) for turn in turns for text in turn]
        texts, shown = [text for text, _ in pieces], tuple(i for _, own in pieces for i in own)
        prompt, tokens, mask = self._tokenize(texts[0], most), [], []
        for place, (before, text) in enumerate(pairwise(texts)):
            tokens += (added := self.encode_after(before, text))
            mask += [1 - place % 2] * len(added)
        self.source.check_tokens(tokens, "the answer")
        self.images.check(prompt + tokens, shown)
        return Sample(
            prompt_tokens=tuple(prompt),
            response_tokens=tuple(tokens),
            loss_mask=tuple(mask),
            images=shown,
        )

    def _segments(self, messages: list[Message], options: Options) -> list[list[AssistantTurn]]:
        eos = self.tokenizer.eos_token or ""
        if self.applies_chat_template:
            renderer = ConversationRenderer(self.chat, options, self.endings.values(), eos)
            return renderer.render(messages)
        answer = messages[-1]
        if len(messages) != 2 or options or reasoning_of(answer) or tool_calls_of(answer):
            raise InputError("more than a prompt and its answer needs the chat template")
        return [[AssistantTurn(messages[0]["content"], answer["content"] + eos)]]

    @cached_property
    def _size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1


def load_tokenizer(source: ModelSource) -> tuple[Any, dict[str, Any]]:
    """Also returns another tokenizer_config.json, if transformers needs one to give these ids.

    The ids are those of tokenizer.json. A class of transformers 5 keeps that file's vocabulary, but
    splits text by rules of its own, and which class a folder gets depends on the release and on
    what else is installed.
    """
    # Given none, transformers may build a tokenizer of the added tokens alone.
    if not any(fnmatch(file, name) for file in source.small_files for name in _VOCABULARIES):
        raise InputError(f"{source.name} has no tokenizer; add its tokenizer.json")
    try:
        return _load(source)
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception.
        cause = excerpt(f"{type(error).__name__}: {error}", 400)
        raise InputError(f"cannot load the tokenizer of {source.name} ({cause})") from None


def _load(source: ModelSource) -> tuple[Any, dict[str, Any]]:
    files, folder = source.small_files, source.folder
    settings = source.read_json("tokenizer_config.json") if "tokenizer_config.json" in files else {}
    if "tokenizer.json" not in files:
        if "tekken.json" in files and not settings:
            return _of_tekken(folder / "tekken.json"), {}
        return _of_its_class(source), {}
    if "auto_map" in settings:  # Its class is code that comes with the model.
        return TokenizersBackend.from_pretrained(folder), {}
    named = _of_its_class(source)
    if type(named) is TokenizersBackend:
        return named, {}
    defaults = {"padding_side": named.padding_side, **named.special_tokens_map}
    tokenizer = TokenizersBackend.from_pretrained(folder, **defaults)
    probe = f"{_PROBE}{tokenizer.eos_token or ''}How"
    with suppress(Exception):  # The class's rules may not even work on this vocabulary.
        if tokenizer.encode(probe) == named.encode(probe):
            return tokenizer, {}
    return tokenizer, defaults | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _of_tekken(file: Path) -> Any:
    """It has a chat template only where mistral-common is installed to write one."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(file))
    tokenizer.add_bos_token = True  # As mistral-common does, and the conversion leaves out.
    return tokenizer


def _of_its_class(source: ModelSource) -> Any:
    # transformers cannot read Kimi K2's config itself. mistral-common's tokenizer, which it would
    # prefer where that is installed, has no chat template and takes special tokens for plain text.
    return AutoTokenizer.from_pretrained(
        source.folder, config=source.config, mistral_format=False, trust_remote_code=False
    )
