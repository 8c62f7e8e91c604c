"""Checks the recordings of a replay or an injection against the run that takes them."""

from contextlib import suppress
from dataclasses import replace

from megatron_rl.batch.share import SampleShare
from megatron_rl.config import LossConfig, Mode
from megatron_rl.config.implied import with_importance_correction
from megatron_rl.config.notes import correction_note
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.planning.frozen_models import check_length
from megatron_rl.planning.plan import Plan
from megatron_rl.record import KEPT_FLOOR, TOP_LOG_PROBS
from megatron_rl.replay.provenance import differing_settings
from megatron_rl.replay.recording import oldest_version
from megatron_rl.rollout.injection import require_log_probs
from megatron_rl.rollout.recordings import Recordings
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import MAX_REWARD, Sample
from megatron_rl.util.files import fill_template


def with_recordings(plan: Plan, ranks: Ranks) -> Plan:
    """For a replay or an injection, checks that every recording is there, and reads the first."""
    replay = plan.config.replay
    if plan.spec.replays_routes:
        architecture = Architecture.of(plan.source)

    def check_sample(sample: Sample) -> None:
        plan.source.check_tokens(sample.prompt_tokens, "its prompt")
        if sample.response_tokens:
            plan.source.check_tokens(sample.response_tokens, "its response")
        plan.codec.images.check(sample.prompt_tokens + sample.response_tokens, sample.images)
        plan.limit.check(
            len(sample.prompt_tokens),
            len(sample.response_tokens),
            "use the model that it was recorded with",
        )
        length = len(sample.prompt_tokens) + len(sample.response_tokens)
        check_length(plan.other_limits, length, "use one that takes this recording's samples")
        if abs(sample.reward or 0) > MAX_REWARD:
            raise InputError(f"its reward of {sample.reward:g} is beyond ±{MAX_REWARD:g}")
        if replay.ci_inject_rollout_data_max_logprob_diff is not None:
            require_log_probs(sample, "--ci-inject-rollout-data-max-logprob-diff")
        if plan.config.loss.rl_importance_sampling_truncation_coef:
            require_log_probs(sample, "--rl-importance-sampling-truncation-coef")
        elif plan.config.loss.loss_name == "dppo":
            require_log_probs(sample, "--policy-loss dppo")
        if plan.spec.replays_routes and sample.response_tokens:
            architecture.check_routes(sample)

    if replay.load_debug_rollout_data:
        template, flag = replay.load_debug_rollout_data, "--load-debug-rollout-data"
    elif replay.ci_inject_rollout_data_path:
        template, flag = replay.ci_inject_rollout_data_path, "--ci-inject-rollout-data-path"
    else:
        return plan
    first = replay.ci_inject_rollout_data_start_rollout_id
    if first >= plan.steps:
        raise InputError(
            f"--ci-inject-rollout-data-start-rollout-id {first} would inject nothing: "
            f"this run's last id is {plan.steps - 1}"
        )
    recordings = Recordings(template, flag, check_sample, ranks)
    recordings.check_present(range(first, plan.steps))
    samples, metadata = recordings.load(first)
    _check_listed(plan.config.loss, samples, recordings)
    if plan.spec.mode is Mode.REPLAY:
        ours = plan.provenance(ranks.size)
        for name, difference in differing_settings(ours, metadata).items():
            if name in ("temperature", "tokenizer_fingerprint"):
                raise InputError(
                    f"{flag}: this run has {difference} in the recording, so its log-probs would "
                    "be of another distribution; use the recording's"
                )
        is_corrected = plan.config.loss.is_corrected
        from_vllm = metadata.get("rollout_backend") == "vllm"
        if not is_corrected and (from_vllm or _are_stale(recordings, plan.steps)):
            config = with_importance_correction(plan.config)
            note = correction_note(config, are_stale=not from_vllm)
            plan = replace(plan, config=config, notes=[*plan.notes, note])
    return replace(plan, recordings=recordings)


def _check_listed(loss: LossConfig, samples: SampleShare, recordings: Recordings) -> None:
    """Collective. Only the sampler knew what these losses need."""
    names = {name for record in samples.own.values() for name in record.columns}
    found = set(recordings.ranks.concatenate(sorted(names)))
    if loss.use_score_centering and TOP_LOG_PROBS not in found:
        raise InputError(
            f"{recordings.flag}: --use-score-centering needs the column {TOP_LOG_PROBS}; record "
            "with that flag"
        )
    if loss.rollout_sampling_replay and KEPT_FLOOR not in found:
        raise InputError(
            f"{recordings.flag}: --rollout-sampling-replay needs the column {KEPT_FLOOR}; record "
            "under top-p or top-k, or leave the flag out"
        )


def _are_stale(recordings: Recordings, steps: int) -> bool:
    """Collective. Any step may be the first with a stale token, so the ranks share them all out."""
    ranks = recordings.ranks

    def is_stale(step: int) -> bool:
        with suppress(InputError):  # If the run gets to that step, it refuses the recording then.
            oldest = oldest_version(fill_template(recordings.template, step))
            return oldest is not None and oldest < step
        return False

    for first in range(1, steps, ranks.size):
        step = first + ranks.rank
        if any(ranks.gather(step < steps and is_stale(step))):
            return True
    return False
