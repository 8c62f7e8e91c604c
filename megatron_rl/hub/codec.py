"""Text to token ids and back."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from megatron_rl.data.rows import Prompt
from megatron_rl.errors import InputError
from megatron_rl.hub.source import ModelSource
from megatron_rl.samples import Completion, Sample, SamplingParams, as_messages
from megatron_rl.text import excerpt

_MARK = "\ue000answer\ue000"
_OPEN_TAG = re.compile(r"(<\w+>)\s*$")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime(2024, 7, 26)


class Codec:
    def __init__(
        self,
        source: ModelSource,
        *,
        apply_chat_template: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the tokenizer of {source.name}: {error}") from None
        # Given no files, transformers builds a tokenizer of special tokens alone.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise InputError(f"{source.name} has no tokenizer; add its tokenizer.json")
        self.source = source
        self._apply_chat_template = apply_chat_template
        self._template_kwargs = dict(template_kwargs or {})
        self.eos_ids = frozenset(source.eos_ids | {self.tokenizer.eos_token_id} - {None})

    def render(self, prompt: Prompt) -> str:
        if not self._apply_chat_template:
            if not isinstance(prompt, str):
                raise InputError("a prompt of messages cannot go with --no-apply-chat-template")
            return prompt
        if self.tokenizer.chat_template is None:
            raise InputError(
                f"{self.source.name} has no chat template; pass --no-apply-chat-template"
            )
        return self._apply_template(as_messages(prompt), add_generation_prompt=True)

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        return tuple(self._tokenize(self.render(prompt))["input_ids"])

    def encode_conversation(
        self, messages: list[dict[str, Any]]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens, and a mask of the assistant's turns, each with the EOS that ends it."""
        text, spans = self._render_conversation(messages)
        encoding = self._tokenize(text, return_offsets_mapping=True)
        mask = [
            int(any(start < last and first < end for start, end in spans))
            for first, last in encoding["offset_mapping"]
        ]
        return tuple(encoding["input_ids"]), tuple(mask)

    def tokenized(self, samples: Sequence[Sample]) -> list[Sample]:
        """Encodes the prompts that have no tokens yet, and checks those that have."""
        ready = []
        for sample in samples:
            tokens = tuple(sample.prompt_tokens) or self.encode(sample.prompt)
            self.source.check_tokens(tokens, f"the prompt of sample {sample.index}")
            ready.append(replace(sample, prompt_tokens=tokens))
        return ready

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        """Ids that the model has and the tokenizer lacks have no text."""
        known = [token for token in tokens if token < self._size]
        return self.tokenizer.decode(
            known, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def completion(
        self,
        tokens: Sequence[int],
        log_probs: Sequence[float],
        params: SamplingParams,
        version: int,
    ) -> Completion:
        return Completion(
            text=self.decode(tokens[:-1] if tokens[-1] in self.eos_ids else tokens),
            tokens=tuple(tokens),
            log_probs=tuple(log_probs),
            finish_reason="stop" if self.is_stop(tokens, params.stop) else "length",
            policy_version=version,
        )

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

    def _apply_template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            chosen = map(self._template_kwargs.get, ("chat_template", "tools"))
            options["chat_template"] = _with_fixed_date(self.tokenizer.get_chat_template(*chosen))
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, **self._template_kwargs | options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None

    def _tokenize(self, text: str, **options: Any) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"the text is not valid Unicode: {excerpt(text)}") from None
        # A template writes its own special tokens, and so does text that was rendered beforehand.
        bos = self.tokenizer.bos_token
        rendered = self._apply_chat_template or (bos is not None and text.startswith(bos))
        encoding = self.tokenizer(text, add_special_tokens=not rendered, **options)
        self.source.check_tokens(encoding["input_ids"], "the prompt")
        return encoding

    def _render_conversation(
        self, messages: list[dict[str, Any]]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where in it the assistant speaks."""
        eos = self.tokenizer.eos_token or ""
        if not self._apply_chat_template:
            if len(messages) != 2:
                raise InputError("more than a prompt and its answer needs the chat template")
            text = messages[0]["content"] + messages[1]["content"] + eos
            return text, [(len(messages[0]["content"]), len(text))]

        # Templates rewrite past turns, so each answer goes behind the very prompt that generation
        # would have had, and marks show what the template puts between the turns.
        turns = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
        marked = [
            {**turn, "content": _MARK} if place in turns else turn
            for place, turn in enumerate(messages[: turns[-1] + 1])
        ]
        around = self._apply_template(marked, add_generation_prompt=False).split(_MARK)
        if len(around) != len(turns) + 1:
            raise InputError("the chat template leaves out or repeats an assistant's turn")
        endings = [re.escape(self.decode([i], special_tokens=True)) for i in sorted(self.eos_ids)]
        ending = re.compile(rf"\s*(?:{'|'.join(filter(None, endings))})")
        text, spans = "", []
        for number, place in enumerate(turns):
            prompt = self.render(marked[:place]).rpartition(_MARK)[2]
            answer = messages[place]["content"]
            if (tag := _OPEN_TAG.search(prompt)) and answer.startswith(tag[1]):
                answer = answer.removeprefix(tag[1]).lstrip()  # Such as <think>, already opened.
            if around[number].endswith(" ") and not prompt.endswith(" "):
                answer = " " + answer.lstrip(" ")
            start = len(text) + len(prompt)
            text += prompt + answer
            closed = ending.match(around[number + 1])
            if place == turns[-1]:
                text += closed[0] if closed else eos
            spans.append(
                (start, len(text) + (len(closed[0]) if closed and place < turns[-1] else 0))
            )
        return text, spans

    @cached_property
    def _size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1


@lru_cache(maxsize=4)
def _with_fixed_date(template: str) -> str:
    """Llama 3.2's writes the date into every prompt, which would change the data each day."""
    return _DATE_CALL.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)
