"""How long a run's prompts and demonstrations are: from its data, or else by an assumption."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from megatron_rl.config import ARITHMETIC, Config, Mode
from megatron_rl.config.tasks import UNNAMED
from megatron_rl.data.data_sets import HUB_PREFIX
from megatron_rl.data.demonstrations import read_demonstrations
from megatron_rl.data.folders import matches_of
from megatron_rl.data.prompts import PromptSet, PromptSummary
from megatron_rl.errors import InputError
from megatron_rl.image_tokens import layout_of
from megatron_rl.models.limits import LengthLimit
from megatron_rl.planning.chat_format import plan_codec
from megatron_rl.planning.inputs import AnyRow
from megatron_rl.planning.plan import Plan
from megatron_rl.record import Record
from megatron_rl.samples import SamplingParams

_ASSUMED_PROMPT, _ASSUMED_DEMONSTRATION, _ASSUMED_EVAL_PROMPTS = 1024, 2048, 1000
# So much is read in a few seconds. Every demonstration has to be tokenized, but few prompts.
_MOST_PROMPT_BYTES, _MOST_DEMONSTRATION_BYTES = 16 * 2**20, 4 * 2**20
_COMPRESSION = 4  # About so many bytes of text are in a byte of a Parquet or gzip file.
_FIRST_ROWS, _MOST_SCANNED_ROWS = 1000, 50_000
_ROWS_FOR_A_MEAN = 100
_ASSUMED_IMAGE = 1024


@dataclass(frozen=True)
class Longest:
    """The tokens of a set's longest row. `basis` says how they are known."""

    tokens: int
    basis: str
    rows: int = _ASSUMED_EVAL_PROMPTS
    mean: int | None = None  # Of some rows, where they were read for the estimate.
    image_tokens: int | None = None  # Of the largest image, where the rows were read.


@dataclass(frozen=True)
class Lengths:
    prompts: Longest | None
    eval_sets: dict[str, Longest]
    demonstrations: Longest | None
    task: str = UNNAMED
    other_tasks: tuple["Lengths", ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> "Lengths":
        """Takes them from the plan if it has read the data, and else reads small local files.

        They are those of the task with the longest samples.
        """
        path, configs = plan.config.mix.expert_data, plan.config.by_task
        longest, *others = sorted(
            (cls._of_task(plan, name) for name in configs),
            key=lambda own: -own._sample_tokens(configs[own.task], plan.limit),
        )
        shown = _demonstrations(plan, path) if path else None
        return replace(longest, demonstrations=shown, other_tasks=tuple(others))

    @classmethod
    def _of_task(cls, plan: Plan, task: str) -> "Lengths":
        config, planned = plan.config.by_task[task], plan.tasks.get(task)
        summary = planned.summary if planned else None
        if plan.config.tasks and not summary and config.spec.generates:
            plan = replace(plan, codec=plan_codec(config, plan.source, []))
        plan, prompts = replace(plan, config=config), None
        if config.spec.mode is not Mode.SUPERVISED:
            known = summary.prompts if summary else None
            prompts = _prompts(plan, config.data.prompt_data, known, held_out=False)
        eval_sets = {
            name: _prompts(plan, [path], summary.eval_sets[name] if summary else None, True)
            for name, path in (config.evaluation.eval_prompt_data if config.spec.generates else ())
        }
        return cls(prompts, eval_sets, None, task)

    def _sample_tokens(self, config: Config, limit: LengthLimit) -> float:
        if config.episodes.is_on:
            return config.episodes.rollout_max_context_len or limit.tokens
        return (self.prompts.tokens if self.prompts else 0) + self.response(
            config, config.train_sampling
        )

    @property
    def image_tokens(self) -> int:
        """Those of the largest image, if the model takes any. Unread rows may have one."""
        sets = (self.prompts, self.demonstrations, *self.eval_sets.values())
        own = (
            _ASSUMED_IMAGE if one.image_tokens is None else one.image_tokens for one in sets if one
        )
        return max([0, *own, *(task.image_tokens for task in self.other_tasks)])

    @property
    def all_image_tokens(self) -> float:
        """At most those of all the prompts, where the run has only prompts that have been read."""
        sets = [own for own in (self.prompts, *self.eval_sets.values()) if own]
        if self.demonstrations or self.other_tasks or any(s.image_tokens is None for s in sets):
            return math.inf
        return sum(own.rows * own.tokens for own in sets)

    def response(self, config: Config, sampling: SamplingParams) -> int:
        """Returns the most tokens that a response may have."""
        sets = filter(None, (self.prompts, *self.eval_sets.values()))
        taken = max((own.tokens for own in sets), default=0) * takes_the_rest(config, sampling)
        return sampling.max_new_tokens - taken


def takes_the_rest(config: Config, sampling: SamplingParams) -> bool:
    """Whether a response gets what the longest prompt leaves of --seq-length."""
    return sampling.max_new_tokens == config.model.seq_length


def _prompts(
    plan: Plan, sources: Sequence[str], known: PromptSummary | None, held_out: bool
) -> Longest:
    config = plan.config
    sampling = config.eval_sampling if held_out else config.train_sampling
    if config.episodes.is_on:  # Only users' code knows the tools that its prompts show.
        return Longest(0, "")
    if not config.spec.generates:
        return _assumed_prompt(plan, sampling, "recordings are not read for this")
    mean = None
    if known is None:
        size = _stored_bytes(sources)
        if size is None or size > _MOST_PROMPT_BYTES:
            why = "the data is not here" if size is None else "the data is too large to read now"
            return _assumed_prompt(plan, sampling, why)
        # Rewards are users' code, so what they need of the rows is left for `train` to check.
        room = plan.limit, 1 if takes_the_rest(config, sampling) else sampling.max_new_tokens
        rows = PromptSet(sources, config.data, plan.codec, AnyRow(), *room, held_out=held_out)
        places = range(0, len(rows), -(-len(rows) // _ROWS_FOR_A_MEAN))
        known, mean = rows.summary, round(fmean(len(rows[n].prompt_tokens) for n in places))
    return Longest(known.longest, "the longest in the data", known.count, mean, known.image_tokens)


def _assumed_prompt(plan: Plan, sampling: SamplingParams, why: str) -> Longest:
    given, room = plan.config.data.rollout_max_prompt_len, plan.limit.tokens
    if takes_the_rest(plan.config, sampling):
        room = room - 1 if given else room // 2
    else:
        room = max(room - sampling.max_new_tokens, 1)
    if given:
        return Longest(int(min(given, room)), f"from --rollout-max-prompt-len, as {why}")
    advice = "; --rollout-max-prompt-len sets it" if plan.spec.generates else ""
    return Longest(int(min(_ASSUMED_PROMPT, room)), f"assumed, as {why}{advice}")


def _demonstrations(plan: Plan, path: str) -> Longest:
    if rows := plan.demonstrations:
        places = range(0, len(rows), -(-len(rows) // _MOST_SCANNED_ROWS))
        among = "the data" if places.step == 1 else f"{len(places):,} evenly spaced rows"
        return _longest_of(map(rows.__getitem__, places), among, path)
    if (size := _stored_bytes([path])) is None:
        tokens = int(min(_ASSUMED_DEMONSTRATION, plan.limit.tokens))
        return Longest(tokens, "assumed, as the data is not here")
    samples = read_demonstrations(path, plan.config.data, plan.codec, plan.limit, lambda _: None)
    if size <= _MOST_DEMONSTRATION_BYTES:
        return _longest_of(samples, "the data", path)
    return _longest_of(islice(samples, _FIRST_ROWS), f"the first {_FIRST_ROWS:,} rows", path)


def _longest_of(records: Iterable[Record], among: str, path: str) -> Longest:
    rows, image_tokens = [], 0
    for record in records:
        rows.append([len(one.tokens) for one in record.bare_segments()])
        image_tokens = max([image_tokens, *(layout_of(one).tokens for one in record.all_images)])
    if not rows:
        raise InputError(f"{path} has no rows")
    tokens, mean = max(map(max, rows)), round(fmean(map(sum, rows)))
    return Longest(tokens, f"the longest in {among}", mean=mean, image_tokens=image_tokens)


def _stored_bytes(sources: Sequence[str]) -> int | None:
    """Returns about how much text they hold, or None if any is absent or on the hub."""
    size = 0
    for source in (source for source in sources if source != ARITHMETIC):
        if not (files := [] if source.startswith(HUB_PREFIX) else _files(source)):
            return None
        for file in files:
            is_compressed = file.suffix.lower() in (".parquet", ".gz")
            size += file.stat().st_size * (_COMPRESSION if is_compressed else 1)
    return size if sources else None


def _files(source: str) -> set[Path]:
    try:
        matches = matches_of(source)
    except InputError:
        return set()
    return {file for match in matches for file in (match, *match.rglob("*")) if file.is_file()}
