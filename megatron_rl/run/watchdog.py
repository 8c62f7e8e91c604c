"""Warns, once for each, of the signs that a run has stopped learning."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import fmean

from megatron_rl.config import Config
from megatron_rl.config.tasks import UNNAMED, metric_prefix, of_task

Metrics = Mapping[str, float]

_STEPS = 3  # Each sign is a mean over so many, since one step may be chance.
_CONSTANT_SHARE = 0.95
_TRUNCATED_SHARE = 0.5
_CUT_SHARE_OF_BEST = 0.25
_FAILED_RISE, _FAILED_SHARE = 0.1, 0.5  # Above the lowest share so far, and in any case.
_ENTROPY_LEFT = 0.1
# Rounding alone gives about 1e-6 in fp32, and up to 0.03 in bf16.
_DRIFT, _DRIFT_IN_FP32 = 0.1, 0.01
_CONSTANT = "experience_pipeline/zero_variance_ratio"
_FRESH_DRIFT = "actor/fresh_logprob_diff"


class Watchdog:
    """It goes by the metrics alone, so a resumed run can catch up from its log."""

    def __init__(self, config: Config, warn: Callable[[int, str, str], None]) -> None:
        """`warn` gets the step, the kind of warning and its message."""
        self._warn, self._given = warn, set[str]()
        self._watched = {
            name: _Signs(own) for name, own in ({UNNAMED: config} | config.by_task).items()
        }

    def catch_up(self, logged: Iterable[Metrics], given: set[str]) -> None:
        """Takes the metrics of a run that is resumed, and the kinds of warning that it had."""
        self._given = given
        for metrics in logged:
            for task, signs in self._watched.items():
                signs.take(int(metrics["step"]), _of_task(task, metrics))

    def note_failure(self, task: str, cause: str | None) -> None:
        """Takes a step's commonest, which a warning of many failures names."""
        if cause:
            self._watched.get(task, self._watched[UNNAMED]).commonest_failure = cause

    def write(self, step: int, metrics: Metrics) -> None:
        for task, signs in self._watched.items():
            if not (mean := signs.take(step, _of_task(task, metrics))):
                continue
            found = signs.of_samples(mean) if task or len(self._watched) == 1 else ()
            for kind, message in (*found, *(() if task else signs.of_model(mean))):
                if (kind := f"{task}/{kind}" if task else kind) not in self._given:
                    self._given.add(kind)
                    span = f"in steps {signs.steps[0]} to {step}"
                    self._warn(step, kind, of_task(task, f"{span}, {message}"))


def _of_task(task: str, metrics: Metrics) -> Metrics:
    """Returns a named task's metrics under the names that a run's own have."""
    if not task:
        return metrics
    prefix = metric_prefix(task)
    own = {key.removeprefix(prefix): v for key, v in metrics.items() if key.startswith(prefix)}
    return {
        _CONSTANT if key == "zero_variance_ratio" else f"rollout/{key}": own[key] for key in own
    }


class _Signs:
    """Follows the metrics of one task, or those of the whole run."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent: deque[Metrics] = deque(maxlen=_STEPS)
        self._most_entropy, self._least_truncated = 0.0, 1.0
        self._least_failed = 1.0
        self.steps: deque[int] = deque(maxlen=_STEPS)
        self.commonest_failure: str | None = None  # Of the latest step that had one.

    def take(self, step: int, metrics: Metrics) -> Metrics:
        """Returns the means over the last few steps, once there have been so many."""
        if "rollout/truncated_ratio" not in metrics:  # An evaluation, or a step without samples.
            return {}
        self._recent.append(metrics)
        self.steps.append(step)
        if len(self._recent) < _STEPS:
            return {}
        names = set(metrics).intersection(*self._recent)
        mean = {name: sum(row[name] for row in self._recent) / _STEPS for name in names}
        self._most_entropy = max(self._most_entropy, mean.get("actor/entropy", 0))
        self._least_truncated = min(self._least_truncated, mean["rollout/truncated_ratio"])
        self._least_failed = min(self._least_failed, _failed_share(mean))
        return mean

    def of_samples(self, mean: Metrics) -> Iterator[tuple[str, str]]:
        config, failed, least = self._config, _failed_share(mean), self._least_failed
        if failed >= min(least + _FAILED_RISE, _FAILED_SHARE):
            rise = f", up from {least:.0%}" if failed >= least + _FAILED_RISE else ""
            sign = f"{failed:.0%} of the samples failed or could not be scored{rise}"
            cause = self.commonest_failure
            yield "failures", f"{sign}." + (f" The commonest cause: {cause}" if cause else "")
        constant = mean.get(_CONSTANT, 0) if "rollout/reward/mean" in mean else 0
        if (
            config.loss.has_critic
        ):  # It compares across prompts, so only equal rewards teach nothing.
            if mean.get("rollout/reward/min", 0) == mean.get("rollout/reward/max"):
                yield (
                    "constant_rewards",
                    f"the rewards teach nothing. {self._why_equal_rewards(mean)}",
                )
        elif constant >= _CONSTANT_SHARE and not config.loss.opd_teacher_only:
            sign = f"{constant:.0%} of the groups gave all their samples the same reward"
            yield "constant_rewards", f"{sign}, so they teach nothing. {self._why_constant(mean)}"
        # A limit that was tight from the start is no fault, if cut responses still do best.
        is_harmless = mean.get("rollout/truncated_ratio_of_best", 1) >= _CUT_SHARE_OF_BEST
        truncated = mean["rollout/truncated_ratio"]
        has_grown = self._least_truncated < _TRUNCATED_SHARE / 2
        if truncated > _TRUNCATED_SHARE and (has_grown or not is_harmless):
            sign = f"{truncated:.0%} of the responses were truncated"
            yield "truncation", f"{sign}. {self._why_truncated()}"

    def of_model(self, mean: Metrics) -> Iterator[tuple[str, str]]:
        entropy = mean.get("actor/entropy", self._most_entropy)
        if entropy < _ENTROPY_LEFT * self._most_entropy:
            sign = f"the entropy has collapsed from {self._most_entropy:.3g} to {entropy:.3g}"
            yield "entropy_collapse", f"{sign}. {_WHY_COLLAPSED}"
        if message := self._drift(mean):
            yield "drift", message

    def _drift(self, mean: Metrics) -> str | None:
        """A stale token differs for a good reason, so fresh ones decide wherever there are some."""
        config = self._config
        fresh = [row[_FRESH_DRIFT] for row in self._recent if _FRESH_DRIFT in row]
        drift = fmean(fresh) if fresh else mean.get("actor/rollout_logprob_diff", 0)
        can_be_stale = config.has_stale_tokens or mean.get("rollout/staleness/max", 0) > 0
        is_stale = can_be_stale and not fresh
        # The trainer replays a carried token's old routes, where the generator chose anew.
        is_rerouted = config.batch.partial_rollout and config.loss.use_rollout_routing_replay
        is_exact = not (config.model.bf16 or is_stale or is_rerouted or self._replays)
        if not drift > (_DRIFT_IN_FP32 if is_exact else _DRIFT):
            return None
        token = "a fresh token" if fresh and can_be_stale else "a token"
        sign = f"generator and trainer drifted apart, by {drift:.3g} in {token}'s log-prob"
        return f"{sign}. {self._why_apart(is_stale)}"

    @property
    def _replays(self) -> bool:
        replay = self._config.replay
        return bool(replay.load_debug_rollout_data or replay.ci_inject_rollout_data_path)

    def _why_constant(self, mean: Metrics) -> str:
        if self._config.batch.grpo_group_size == 1:
            return "A group has one sample; raise --grpo-group-size."
        if self._config.train_sampling.is_greedy:
            return "Greedy samples are all alike; raise --rl-default-temperature or the top-k."
        return self._why_equal_rewards(mean)

    def _why_equal_rewards(self, mean: Metrics) -> str:
        reward = mean["rollout/reward/mean"]
        if _failed_share(mean) >= _FAILED_SHARE:
            return "Most samples failed or could not be scored."
        if mean["rollout/reward/min"] < mean["rollout/reward/max"]:
            return (
                "Each prompt always gets the same reward, so the prompts are probably too easy "
                "or too hard, or the reward ignores the response."
            )
        if reward >= 1:
            return f"Every sample gets {reward:g}, so the task is learned, or the reward too kind."
        if mean["rollout/truncated_ratio"] > _TRUNCATED_SHARE:
            return f"Every sample gets {reward:g}, probably as responses are cut before the answer."
        return (
            f"Every sample gets {reward:g}, so the reward probably cannot read the answers or the "
            "labels, or the task is too hard. Read a few samples."
        )

    def _why_truncated(self) -> str:
        limit = f"--rollout-max-response-len {self._config.sampling.rollout_max_response_len}"
        if self._config.episodes.is_on:
            return f"{limit}, --rollout-max-context-len or --max-turns is probably too low."
        if not self._config.data.apply_chat_template:
            return f"Without its chat template a model may never stop; or else raise {limit}."
        return f"Either {limit} is too low, or the model does not stop; see --rollout-stop."

    def _why_apart(self, is_stale: bool) -> str:
        config = self._config
        if self._replays and is_stale:
            return "The recorded tokens are stale, so their own run probably drifted as far."
        if self._replays:
            return "The recordings probably come from other weights than this run's."
        if is_stale:
            ages = {
                "--update-weights-interval": config.placement.update_weights_interval > 1,
                "--rl-generation-lag": config.placement.rl_generation_lag,
                "--max-weight-staleness": config.batch.partial_rollout,
            }
            flags = " or ".join(flag for flag, is_on in ages.items() if is_on)
            return (
                f"The samples' weights are probably too old for this --lr; lower that or {flags}. "
                "--check-weight-update-equal rules out a broken sync."
            )
        return (
            "The weights may not reach the generator whole, which --check-weight-update-equal "
            "verifies. A model with experts may need --use-rollout-routing-replay."
        )


def _failed_share(mean: Metrics) -> float:
    return mean.get("rollout/failed_ratio", 0) + mean.get("rollout/unscored_ratio", 0)


_WHY_COLLAPSED = (
    "The model has stopped exploring. Unless the task is learned, --lr is probably too high; "
    "--grpo-clamp-eps-upper 0.28 or --grpo-entropy-term-weight also keep it up."
)
