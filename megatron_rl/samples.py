"""Samples, and the stateless helpers that every backend shares."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from megatron_rl.errors import InputError
from megatron_rl.rows.images import Image
from megatron_rl.rows.messages import SYSTEM_ROLES, Message
from megatron_rl.rows.reader import Prompt, PromptReader

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
FinishReason = Literal["stop", "length", "failed"]
Outcome = Literal["scored", "truncated", "failed", "unscorable"]
# Why an attempt has no score of its own: an error, a limit, or a fault that is not the model's.
Fault = Literal["error", "limit", "unscorable"]
# Each reward function's weight, and its score if it gave one.
RewardTerms = tuple[tuple[float, float | None], ...]
FAILURE_KEY = "episode_failure"  # Where a failed episode's metadata has the cause.
MAX_REWARD = 1e100  # Far enough below a float's limit that sums and squares stay finite.


@dataclass(frozen=True)
class Routes:
    """The experts that each token went to. Only `array` is public."""

    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, array: "NDArray[Any]") -> "Routes":
        return cls(tuple(array.shape), array.astype("<i2").tobytes())

    def array(self) -> "NDArray[Any]":
        """int16 [tokens, layers, experts a token], for every token but the response's last."""
        import numpy  # Not at the top, which --help would pay for.

        return numpy.frombuffer(self.data, "<i2").reshape(self.shape)


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A prompt and, once generated and scored, its response and reward.

    `index` keys the sampling noise. `loss_mask`, `rollout_log_probs` and `weight_versions` have one
    entry for each response token; no mask means that every token is trained on. A version counts
    the steps that the sampling weights had trained, and is -1 where the token was given.
    `policy_version` is the oldest. Only an episode has `messages`. If its history forked, it is
    several samples that share an `index` and differ in `segment`.
    `failure` is the cause, where the attempt got no score of its own. `task` is empty in a run
    without named tasks. `reward_terms` are there where several functions gave the reward.
    `images` are those that its tokens show, in order.
    """

    prompt: Prompt = ""
    label: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0
    group_index: int = 0
    prompt_tokens: tuple[int, ...] = ()
    response: str = ""
    response_tokens: tuple[int, ...] = ()
    rollout_log_probs: tuple[float, ...] | None = None
    loss_mask: tuple[int, ...] | None = None
    finish_reason: FinishReason | None = None
    policy_version: int | None = None
    reward: float | None = None
    routes: Routes | None = None
    messages: list[Message] | None = None
    segment: int = 0
    outcome: Outcome | None = None
    failure: str | None = None
    weight_versions: tuple[int, ...] | None = None
    task: str = ""
    reward_terms: RewardTerms | None = None
    images: tuple[Image, ...] = ()

    def __post_init__(self) -> None:
        inputs = len(self.prompt_tokens) + len(self.response_tokens) - 1
        if self.routes and self.routes.shape[0] != inputs:
            raise InputError(f"it has routes for {self.routes.shape[0]} tokens, not for {inputs}")
        for name in ("rollout_log_probs", "loss_mask", "weight_versions"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.response_tokens):
                raise InputError(
                    f"{name} has {len(values)} entries, "
                    f"but the response has {len(self.response_tokens)} tokens"
                )
        for version in () if self.weight_versions is None else set(self.weight_versions):
            if not (isinstance(version, Integral) and -1 <= int(version) < 2**31):
                raise InputError(
                    f"weight_versions holds {version!r}; a version is a count of steps, or -1 for "
                    "a token that was given"
                )


def is_unscorable(sample: Sample) -> bool:
    """An older recording has no outcomes, and there such a sample just has no reward."""
    return sample.outcome == "unscorable" or sample.reward is None


def has_failed(sample: Sample) -> bool:
    """Whether it got the failure reward, and counts against the model."""
    return bool(sample.failure) and not is_unscorable(sample)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What a generator made of one prompt."""

    text: str
    tokens: tuple[int, ...]
    log_probs: tuple[float, ...]
    finish_reason: FinishReason
    policy_version: int
    routes: Routes | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Temperature 0 is greedy. Top-p 0 and top-k -1 mean off."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 0.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        valid = {
            "max_new_tokens": self.max_new_tokens >= 1,
            "temperature": 0 <= self.temperature < math.inf,
            "top_p": 0 <= self.top_p <= 1,
            "top_k": self.top_k >= -1,
            "stop": not isinstance(self.stop, str) and all(self.stop),
        }
        for name, holds in valid.items():
            if not holds:
                raise InputError(f"{name}={getattr(self, name)!r} is not a valid sampling setting")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p narrows a choice that is still random."""
        return (self.top_k > 0 or 0 < self.top_p < 1) and not self.is_greedy

    @property
    def log_prob_temperature(self) -> float:
        """Greedy decoding has no distribution of its own, so it reports the model's."""
        return self.temperature or 1.0


class SampleMixin:
    """Helpers over samples. They hold no state, know no backend and never change an argument."""

    @staticmethod
    def to_samples(
        rows: Iterable[Sample | Mapping[str, Any]],
        *,
        input_key: str | None = None,
        label_key: str | None = None,
    ) -> list[Sample]:
        """Samples pass through. A row is numbered by its place; its other columns are metadata."""
        samples, reader = [], PromptReader(input_key, label_key)
        for place, row in enumerate(rows):
            if not isinstance(row, Sample):
                read = reader.read_prompt(row)
                prompt, label, used = read.prompt, read.label, (read.input_key, read.label_key)
                rest = {key: v for key, v in read.passed_on(row).items() if key not in used}
                row = Sample(prompt=prompt, label=label, metadata=rest, images=read.images)
                row = replace(row, index=place, group_index=place)
            samples.append(row)
        return samples

    @staticmethod
    def split_evenly(items: Sequence[T], parts: int) -> list[list[T]]:
        """Contiguous parts whose sizes differ by at most one, the longer ones first."""
        if parts < 1:
            raise InputError(f"cannot split into {parts} parts")
        size, remainder = divmod(len(items), parts)
        bounds = [part * size + min(part, remainder) for part in range(parts + 1)]
        return [list(items[start:stop]) for start, stop in pairwise(bounds)]

    @staticmethod
    def with_system_prompt(samples: Iterable[Sample], system_prompt: str | None) -> list[Sample]:
        """Puts a system message in front of each prompt that has none."""

        def amended(sample: Sample) -> Sample:
            messages = as_messages(sample.prompt)
            if system_prompt is None or any(m["role"] in SYSTEM_ROLES for m in messages):
                return sample
            system = {"role": "system", "content": system_prompt}
            return replace(sample, prompt=[system, *messages], prompt_tokens=(), routes=None)

        return [amended(sample) for sample in samples]

    @staticmethod
    def merge_outputs(samples: Sequence[Sample], outputs: Sequence[Completion]) -> list[Sample]:
        """Copies of the samples, each with the output in its place."""
        if len(samples) != len(outputs):
            raise InputError(
                f"got {len(outputs)} outputs for {len(samples)} samples; each sample needs one"
            )
        return [
            replace(
                sample,
                prompt=deepcopy(sample.prompt),
                metadata=deepcopy(sample.metadata),
                response=output.text,
                response_tokens=output.tokens,
                rollout_log_probs=output.log_probs,
                finish_reason=output.finish_reason,
                policy_version=output.policy_version,
                weight_versions=(output.policy_version,) * len(output.tokens),
                routes=output.routes,
                loss_mask=None,
                reward=None,
                messages=None,
                segment=0,
                outcome=None,
                failure=None,
            )
            for sample, output in zip(samples, outputs, strict=True)
        ]


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def make_groups(prompts: Iterable[Sample], group_size: int, first_group: int = 0) -> list[Sample]:
    """Repeats each prompt, numbering groups and samples on from `first_group`."""
    return [
        replace(prompt, group_index=group, index=group * group_size + member)
        for group, prompt in enumerate(prompts, first_group)
        for member in range(group_size)
    ]


def by_prompt(samples: Iterable[Sample]) -> list[list[int]]:
    """Returns the samples' places, with those of equal prompt tokens and images together."""
    places: dict[object, list[int]] = {}
    for place, sample in enumerate(samples):
        places.setdefault((sample.prompt_tokens, sample.images), []).append(place)
    return list(places.values())
