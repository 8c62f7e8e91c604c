"""The text of a sample as each kind of reward function expects it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from megatron_rl.errors import InputError
from megatron_rl.rewards.final_answer import ANSWER_TAGS, MARKS, THINKING, in_think_tags
from megatron_rl.rows.image_marks import ImagesForUsers
from megatron_rl.rows.messages import Message, is_trained
from megatron_rl.rows.reader import Prompt
from megatron_rl.samples import Sample

if TYPE_CHECKING:  # Workers import this module, and need neither transformers nor NumPy.
    from megatron_rl.models.codec import Codec
    from megatron_rl.record import EpisodeResult, Record

GRADER = "grader"  # The built-in graders' own dialect.

_OPENINGS = "|".join(map(re.escape, THINKING))
_OPEN_THINKING = re.compile(rf"(?:{_OPENINGS})\s*(?:</think>\s*)?\Z")
_OPENING_TOKENS = 32
_LABEL_AS_ANSWER = (
    "the agent returns its row's own label as 'answer', which --rm-type would grade as the "
    "model's; return the model's answer there, or use another key"
)


@dataclass(frozen=True)
class RewardInput:
    """A sample with its texts. `asked` is its prompt, less any turn that the response continues."""

    sample: Sample
    asked: Prompt
    response: str
    rendered_prompt: str = ""
    turns: list[Message] | None = None  # An episode's messages, from its first sampled turn on.
    environment: bytes | None = None
    sampled: list[int] | None = None  # An episode's tokens over all segments, less observations.
    # Those whose marks the texts and the columns have. A worker makes PIL images of them.
    images: tuple[Any, ...] = ()

    def with_pil_images(self, images: ImagesForUsers, *, as_parts: bool) -> "RewardInput":
        """TRL's messages have them as parts. The other trainers' have `<image>`, and a column."""
        form: Literal["trl", "slots"] = "trl" if as_parts else "slots"
        return replace(
            self,
            sample=replace(self.sample, metadata=images.in_columns(self.sample.metadata)),
            asked=images.in_prompt(self.asked, form),
            turns=images.in_prompt(self.turns, form),
            images=tuple(images.of(self.images)),
        )

    @property
    def replies(self) -> list[Message]:
        """The messages that follow `asked`."""
        return self.turns or [{"role": "assistant", "content": self.response}]

    @property
    def token_ids(self) -> list[int]:
        """Length penalties count these."""
        return list(self.sample.response_tokens) if self.sampled is None else self.sampled


@dataclass(frozen=True)
class RewardInputBuilder:
    """`skips_special_tokens` is the flag. With None, each dialect does as its own trainer does."""

    codec: "Codec"
    skips_special_tokens: bool | None = None

    def build(self, record: "Record", dialect: str) -> RewardInput:
        if record.episode:
            item = self._of_episode(record, record.episode, dialect)
        else:
            item = self._of_sample(record.sample(), dialect)
        return replace(item, images=images) if (images := record.all_images) else item

    def _of_sample(self, sample: Sample, dialect: str) -> RewardInput:
        asked, begun = sample.prompt, ""
        if not isinstance(asked, str) and self.codec.is_begun(asked):
            asked, begun = asked[:-1], asked[-1]["content"]
        response = self._response(sample, dialect)
        if dialect == "slime":  # Its functions join the prompt and the response themselves.
            rendered = self.codec.decode(sample.prompt_tokens, special_tokens=True)
            return RewardInput(sample, sample.prompt, response, rendered)
        if dialect == "trl":
            return RewardInput(sample, asked, self._for_trl(sample, begun, response))
        # ms-swift too puts back the <think> that its template wrote.
        opening = self._opening(sample, begun) if dialect in (GRADER, "swift") else ""
        return RewardInput(sample, asked, opening + begun + response)

    def _for_trl(self, sample: Sample, begun: str, response: str) -> str:
        """Its functions look for `<think>…</think>`, whoever opened it and in any spelling.

        Without a template, a function finds the opening in its own prompt, and may add it itself.
        """
        opening = self._opening(sample, begun) if self.codec.applies_chat_template else ""
        text = ("" if "</think>" in opening else opening) + begun + response
        has_special_marks = self._special_ids != self._ungraded_ids
        return in_think_tags(text) if has_special_marks and self._skips("trl") else text

    def _skips(self, dialect: str) -> bool:
        skips = self.skips_special_tokens
        return dialect in ("trl", "verl") if skips is None else skips

    def _of_episode(self, record: "Record", episode: "EpisodeResult", dialect: str) -> RewardInput:
        """Graders and ms-swift get the last turn alone, so a tool's result is never the answer."""
        segment = record.as_segment(episode.conversation or record).sample()
        messages = segment.messages or []
        first = next(place for place, message in enumerate(messages) if is_trained(message))
        if dialect not in (GRADER, "swift"):
            item = self._of_sample(segment, dialect)
        elif dialect == GRADER and episode.answer is not None:
            if episode.answers_with_label:
                raise InputError(_LABEL_AS_ANSWER)
            item = RewardInput(segment, "", episode.answer)
        elif "tool_calls" in messages[-1]:
            item = RewardInput(segment, "", messages[-1]["content"])
        elif messages[-1].get("is_error"):  # A number in a broken call is no answer either.
            item = RewardInput(segment, "", "")
        else:
            item = self._of_sample(self._last_turn(segment), dialect)
        return replace(
            item,
            sample=segment,
            asked=messages[:first],
            turns=messages[first:],
            environment=episode.environment if dialect == "trl" else None,
            sampled=[t for s in record.segments() for t in s.response[s.trained_mask()].tolist()],
        )

    def _last_turn(self, segment: Sample) -> Sample:
        mask, response = (0, *(segment.loss_mask or ())), segment.response_tokens
        start = len(response) - mask[::-1].index(0)
        tokens = response[start:]
        return Sample(
            prompt_tokens=segment.prompt_tokens + response[:start],
            response=self.codec.decode_response(tokens),
            response_tokens=tokens,
        )

    def _response(self, sample: Sample, dialect: str) -> str:
        tokens = self.codec.without_eos(sample.response_tokens)
        if self._special_ids.isdisjoint(tokens):
            return sample.response  # Every dialect then gets the text that is decoded already.
        if dialect == GRADER or (dialect == "trl" and self._skips(dialect)):
            tokens = tuple(token for token in tokens if token not in self._ungraded_ids)
        elif self._skips(dialect):
            return sample.response
        return self.codec.decode(tokens, special_tokens=True)

    def _opening(self, sample: Sample, begun: str) -> str:
        """Returns the thinking tag that the prompt ends in, if it does."""
        tokens = sample.prompt_tokens if begun else sample.prompt_tokens[-_OPENING_TOKENS:]
        text = self.codec.decode(tokens, special_tokens=True)
        found = _OPEN_THINKING.search(text.rstrip().removesuffix(begun.strip()) if begun else text)
        return found[0] if found else ""

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(token for token, added in self.codec.added_tokens.items() if added.special)

    @cached_property
    def _ungraded_ids(self) -> frozenset[int]:
        """The special tokens, but for those that tell the thinking from the answer."""
        return frozenset(
            token
            for token, added in self.codec.added_tokens.items()
            if added.special and not any(added.content in tag for tag in (*MARKS, *ANSWER_TAGS))
        )
