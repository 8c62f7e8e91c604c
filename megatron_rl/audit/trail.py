"""Gathers the evidence on each step from a run's folder."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from megatron_rl.algorithms.advantages import rewards_vary
from megatron_rl.audit.adamw import Moments, Movement, ParamGroup
from megatron_rl.audit.state import Digests
from megatron_rl.audit.stored import StoredTensors, slabs
from megatron_rl.audit.verdicts import (
    CRITIC_ONLY,
    DEMONSTRATIONS_ONLY,
    TEACHER_ONLY,
    USEFUL,
    Signal,
    Span,
    judge,
)
from megatron_rl.batch.advantages import estimate_advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.checkpoint.manifest import CRITIC_FILES, MANIFEST, read_content
from megatron_rl.checkpoint.store import TRAIL_MARK, Store
from megatron_rl.config import BatchConfig, LossConfig, PlacementConfig, SamplingConfig
from megatron_rl.config.tasks import UNNAMED
from megatron_rl.errors import InputError, NeverReadError
from megatron_rl.metrics.files import METRICS_FILE
from megatron_rl.replay.recording import read_part
from megatron_rl.rollout.metrics import staleness_metrics
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.files import fill_template
from megatron_rl.util.text import excerpt


@dataclass(frozen=True)
class _Point:
    """One checkpoint of the trail."""

    step: int
    folder: Path
    manifest: dict[str, Any]

    @property
    def critic_only(self) -> range:
        """The steps of its critic's warm-up, whether they lie before it or after."""
        if not self.manifest.get("critic"):
            return range(0)
        first = self.step - self.manifest["run_state"].get("critic_steps", 0) + 1
        return range(first, first + self.manifest["settings"].get("num-critic-only-steps", 0))


class _Trainer(NamedTuple):
    """Where a checkpoint has a trainer's description, its tensors and its learning rates."""

    key: str
    folder: str
    rates: str


_POLICY = _Trainer("trainer", "", "learning_rates")
_CRITIC = _Trainer("critic", CRITIC_FILES, "critic_learning_rates")


class Trail:
    """Construction refuses a run about which there can be no verdict."""

    def __init__(self, root: Path, digests: Digests) -> None:
        self._store, self._digests = Store(root), digests
        points = [self._open(step) for step in self._store.steps()]
        if not points:
            is_foreign = any(root.glob("iter_*/.metadata"))
            raise self._refusal(
                "its checkpoints store no optimizer identity"
                if is_foreign
                else "it is not a run's --save folder with checkpoints"
            )
        self._points = [point for point in points if (point.folder / TRAIL_MARK).exists()]
        for point in self._points or points:
            if problem := _optimizer_problem(point.manifest):
                raise self._refusal(f"{problem} ({point.folder.name})")
        if not any(point.manifest["settings"].get("audit-trail") for point in self._points[1:]):
            raise self._refusal("it has no step under --audit-trail")
        self._logged = _read_metrics(root / METRICS_FILE)
        digests.add([root / METRICS_FILE])

    @property
    def wanted_verdict(self) -> str:
        """The verdict that a healthy step gets under this run's settings."""
        settings = self._points[-1].manifest["settings"]
        if _is_supervised(settings):
            return DEMONSTRATIONS_ONLY
        if self._points[-1].step in self._points[-1].critic_only:
            return CRITIC_ONLY
        return TEACHER_ONLY if settings.get("opd-teacher-only") else USEFUL

    def steps(self) -> list[dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        for before, after in pairwise(self._points):
            if after.manifest["settings"].get("audit-trail"):  # Or else a trail starts there anew.
                found |= dict(self._judge_span(before, after))
        first = self._points[0]
        for step, row in self._logged.items():
            is_loaded = step == first.step and first.manifest["settings"].get("load")
            if "actor/policy_grad_norm" in row and not (step in found or is_loaded):
                lost = Span((step - 1, step), first.manifest["settings"], Movement())
                lost.problems.append("a checkpoint of its audit trail is missing")
                found[step] = judge(lost, {step: row}, step, Signal())
        return [{"step": step} | found[step] for step in sorted(found)]

    def _judge_span(self, before: _Point, after: _Point) -> Iterator[tuple[int, dict[str, Any]]]:
        self._digests.add(path for p in (before, after) for path in p.folder.rglob("*"))
        span, steps = _measure(before, after, _POLICY), range(before.step + 1, after.step + 1)
        span.critic_only = after.critic_only
        if before.manifest.get("critic") and after.manifest.get("critic"):
            span.critic = _measure(before, after, _CRITIC)
        elif span.settings.get("advantage-estimator") == "ppo" and not after.manifest.get("critic"):
            span.problems.append("the checkpoint lacks the run's critic")
        # A run that was killed just after its save has the last line only there.
        logged = {step: self._logged.get(step, {}) for step in steps}
        logged[after.step] = logged[after.step] or after.manifest["metrics"]
        for step in steps:
            yield step, judge(span, logged, step, self._signal(step, span.settings))

    def _signal(self, step: int, settings: Mapping[str, Any]) -> Signal:
        if _is_supervised(settings):
            return Signal()  # It has no rollouts to record.
        path = fill_template(self._store.trail_template, step - 1)
        self._digests.add([path])
        try:
            samples = SampleShare.gather(read_part(path)[0], Ranks())
            advantages = estimate_advantages(samples, *_advantage_settings(settings), Ranks())
            bound = self._staleness_bound(step, settings)
        except (InputError, KeyError, TypeError) as error:
            return Signal(problem=f"its advantages cannot be recomputed: {excerpt(error, 300)}")
        rewards, trained = samples.table.rewards(), samples.table.trained_tokens.tolist()
        # By the raw rewards: a length penalty also varies where the grader is stuck.
        # A critic compares samples across prompts, and may give any token an advantage.
        has_critic = settings.get("advantage-estimator") == "ppo"
        groups = [advantages.places] if has_critic else samples.table.groups()
        mixed = [group for group in groups if rewards_vary(rewards[place] for place in group)]
        pairs = zip(advantages.places, advantages.values, strict=True)
        moving = {p: value for p, value in pairs if (value or has_critic) and trained[p]}
        mean = fmean([reward for reward in rewards if reward is not None] or [0])
        version, known = step - 1, samples.table.version_range()
        staleness = staleness_metrics(samples.table.select(advantages.places), version)
        return Signal(
            mixed_groups=len(mixed),
            tokens_with_advantage=sum(trained[p] for group in mixed for p in group if p in moving),
            has_any_advantage=bool(moving),
            critics_reward=fmean(moving.values()) if has_critic and moving else None,
            metrics=advantages.metrics | {"rollout/reward/mean": mean} | staleness,
            staleness=known and (version - known[1], version - known[0]),
            staleness_bound=bound,
        )

    def _staleness_bound(self, step: int, settings: Mapping[str, Any]) -> int | None:
        """A resume may lower the lag, and still train on what was sampled under the last."""
        if "load-debug-rollout-data" in settings:
            return None
        if settings.get("partial-rollout"):
            return _most_stale(settings)
        earlier = [(step - p.step, _most_stale(p.manifest["settings"])) for p in self._points]
        return max([_most_stale(settings), *(most for ago, most in earlier if 0 < ago <= most + 1)])

    def _open(self, step: int) -> _Point:
        folder = self._store.folder(step)
        try:
            manifest = read_content(folder)
            if not all(isinstance(manifest[k], dict) for k in ("run_state", "settings", "metrics")):
                raise TypeError
        except NeverReadError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise self._refusal(f"{folder / MANIFEST} cannot be read") from None
        return _Point(step, folder, manifest)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"cannot qualify {self._store.root}: {reason}")


def _is_supervised(settings: Mapping[str, Any]) -> bool:
    has_rollouts = "prompt-data" in settings or "load-debug-rollout-data" in settings
    return "expert-data" in settings and not has_rollouts


def _optimizer_problem(manifest: dict[str, Any]) -> str | None:
    try:
        optimizer = manifest["trainer"]["optimizer"]
        kind, parts = optimizer["kind"].upper(), [optimizer, *optimizer["groups"]]
        is_amsgrad = any(part.get("amsgrad") for part in parts)
    except (KeyError, TypeError, AttributeError):
        return "it stores no optimizer identity"
    if kind != "ADAM":
        return f"its optimizer is {excerpt(kind)}, not AdamW"
    if is_amsgrad:
        return "its optimizer is AMSGrad, not plain AdamW"
    if not optimizer.get("decoupled_weight_decay"):
        return "its Adam has coupled weight decay, which cannot be told from a gradient"
    return None


def _by_name(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in settings.items()}


def _most_stale(settings: Mapping[str, Any]) -> int:
    batch, placement = BatchConfig.of(_by_name(settings)), PlacementConfig.of(_by_name(settings))
    if batch.partial_rollout:
        return batch.max_weight_staleness
    return placement.most_steps_behind


def _advantage_settings(settings: Mapping[str, Any]) -> tuple[LossConfig, dict[str, int]]:
    """Leaves out the user's own advantage function, since reading a run runs none of its code."""
    given = _by_name(settings)
    given.pop("custom_advantage_function_path", None)
    tasks = {name: given | _by_name(own) for name, own in given.get("tasks", {UNNAMED: {}}).items()}
    limits = {name: SamplingConfig.of(own).rollout_max_response_len for name, own in tasks.items()}
    return LossConfig.of(given), limits


def _read_metrics(path: Path) -> dict[int, dict[str, float]]:
    rows = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            row = json.loads(line)
            rows[int(row["step"])] = row
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            continue  # Its step is then reported as not logged.
    return rows


def _measure(before: _Point, after: _Point, trainer: _Trainer) -> Span:
    span = Span((before.step, after.step), after.manifest["settings"], Movement())
    try:
        earlier, later = (point.manifest["run_state"] for point in (before, after))
        span.rates = later[trainer.rates][len(earlier[trainer.rates]) :]
        then, now = (point.manifest[trainer.key]["optimizer"] for point in (before, after))
        span.updates = now["step"] - then["step"]
        if (earlier["step"], later["step"]) != span.ends:
            span.problems.append("a checkpoint's iteration is not its folder's")
        stores = [StoredTensors(point.folder / trainer.folder) for point in (before, after)]
        _add_tensors(span, stores, now["groups"], then["step"])
    except NeverReadError:
        raise
    except (InputError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        span.problems.append(f"the checkpoints cannot be read whole: {excerpt(error, 300)}")
    return span


def _add_tensors(
    span: Span, stores: list[StoredTensors], described: list[dict[str, Any]], done: int
) -> None:
    groups = {
        key: ParamGroup(tuple(group["betas"]), group["eps"], group["weight_decay"])
        for group in described
        for key in group["keys"]
    }
    prefix = "optimizer.state.exp_avg."
    stored = {key.removeprefix(prefix) for key in stores[1].tensors if key.startswith(prefix)}
    for key in sorted(stored | groups.keys()):
        master = f"optimizer.state.fp32_param.{key}"
        has_master = master in stores[1].tensors
        names = (master if has_master else key, prefix + key, f"optimizer.state.exp_avg_sq.{key}")
        shape, _ = stores[1].form(key)
        for slab in slabs(shape):
            old, new = (Moments(*(s.read(name, slab).float() for name in names)) for s in stores)
            weights = [s.read(key, slab) for s in stores] if has_master else [old[0], new[0]]
            rates = span.rates if span.updates else []
            span.movement.add(old, new, groups[key], done, rates)
            span.movement.add_weights(weights[0], weights[1], new.master)
