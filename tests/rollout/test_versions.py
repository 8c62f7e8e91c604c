"""Each token's version, in the metrics, the drift warning, replay, the audit and injection."""

import json
import shutil
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import Sample, load_rollouts, save_rollouts
from megatron_rl.batch.table import SampleTable
from megatron_rl.config import Config
from megatron_rl.record import Record
from megatron_rl.replay.formats import FORMATS
from megatron_rl.replay.recording import oldest_version
from megatron_rl.rollout.metrics import staleness_metrics
from megatron_rl.run.watchdog import Watchdog
from tests.support.audits import audit, forge
from tests.support.checkpoints import iteration
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.replays import (
    INJECT,
    MAX_DIFF,
    MIN_MATCH,
    REPLAY,
    edit,
    into,
    plant,
    template,
    weight_gap,
)
from tests.support.runs import read_metrics, train, try_train

pytestmark = pytest.mark.megatron

FRESH, EVERY = "actor/fresh_logprob_diff", "actor/rollout_logprob_diff"
LAG = ["--rl-generation-lag=2", "--rollout-num-gpus=1"]
PARTIAL = ["--partial-rollout", "--partial-rollout-slice-len=4", "--rollout-max-response-len=60"]
STALE = {
    "partial": (1, PARTIAL),
    "interval": (1, ["--update-weights-interval=2"]),
    "lag": (2, LAG),
    "partial and lag": (2, [*PARTIAL, *LAG]),
    "partial on two replicas": (2, PARTIAL),
    "wall": (1, [*PARTIAL, "--partial-rollout-clock=wall"]),
}
KINDS = ["partial", *map(slow, list(STALE)[1:])]
TOKENS = st.lists(st.tuples(st.integers(-1, 9), st.integers(0, 1)), max_size=4)


def sample_of(tokens):
    versions, mask = zip(*tokens, strict=True) if tokens else ((), ())
    return Sample(response_tokens=(1,) * len(tokens), weight_versions=versions, loss_mask=mask)


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=2), max_size=3))
def test_staleness_is_over_the_trained_tokens_of_every_segment(episodes):
    records = [Record.of_segments([Record.of(sample_of(s)) for s in one]) for one in episodes]
    records.append(Record.of(Sample(response_tokens=(1,))))
    ages = [9 - v for one in episodes for s in one for v, trained in s if trained and v >= 0]
    found = staleness_metrics(SampleTable.of(records, 0), 9)
    assert list(found.values()) == pytest.approx([fmean(ages), max(ages)] if ages else [])


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_recordings_oldest_version(tmp_path, suffix):
    path = tmp_path / f"0{suffix}"
    save_rollouts(path, [sample_of([(7, 1)]), sample_of([(-1, 0), (5, 1), (6, 1)]), sample_of([])])
    assert oldest_version(path) == 5
    save_rollouts(path, [Sample()])
    assert oldest_version(path) is None
    assert [oldest_version(FIXTURES / f"recording_v{n}{suffix}") for n in (1, 2, 3)] == [3, 3, 3]


def drift_warning(rows, **settings):
    said = {}
    watchdog = Watchdog(
        Config().changed(**settings), lambda _, kind, text: said.update({kind: text})
    )
    for step, row in enumerate(rows, 1):
        watchdog.write(step, {"rollout/reward/mean": 0, "rollout/truncated_ratio": 0} | row)
    return said.get("drift", "")


def test_fresh_tokens_decide_the_drift_warning():
    sound, broken, stale = {EVERY: 0.5, FRESH: 1e-6}, {EVERY: 0.05, FRESH: 0.02}, {EVERY: 0.5}
    assert not drift_warning([sound, stale, sound], partial_rollout=True)
    warning = drift_warning([broken, {EVERY: 0.05}, broken], partial_rollout=True)
    assert "0.02 in a fresh token" in warning and "too old" not in warning
    warning = drift_warning([stale] * 3, partial_rollout=True, rl_generation_lag=2)
    assert "lower that or --rl-generation-lag or --max-weight-staleness." in warning
    assert not drift_warning([{EVERY: 0.05}] * 3, rl_generation_lag=2)


@pytest.mark.parametrize(("staleness", "cause"), [(0, "other weights"), (2, "are stale")])
def test_a_replays_drift_is_put_down_to_its_cause(staleness, cause):
    rows = [{EVERY: 0.5, "rollout/staleness/max": staleness}] * 3
    assert cause in drift_warning(rows, load_debug_rollout_data="{rollout_id}.pt")


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture
def flags(run_flags):
    return [*run_flags, "--train-iters=4"]


@pytest.fixture
def baseline(flags, kept, kind, tmp_path, tmp_path_factory):
    if kind not in kept:
        kept[kind], (ranks, stale) = tmp_path_factory.mktemp(kind), STALE[kind]
        train(*flags, *stale, "--audit-trail", *into(kept[kind]), ranks=ranks)
    return shutil.copytree(kept[kind], tmp_path / "baseline")


def staleness(folder):
    return [
        [row[f"rollout/staleness/{k}"] for k in ("mean", "max")] for row in read_metrics(folder)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stale_run_replays_to_the_same_update_and_passes_the_audit(
    flags, kind, baseline, tmp_path
):
    for step, logged in enumerate(staleness(baseline)):
        samples = load_rollouts(baseline / f"{step}.parquet")[0]
        ages = [step - version for sample in samples for version in sample.weight_versions]
        assert logged == pytest.approx([fmean(ages), max(ages)])
    rows = read_metrics(baseline)
    assert max(row.get(FRESH, 0) for row in rows) < 1e-5 < 1e-3 < max(row[EVERY] for row in rows)

    replay = tmp_path / "replay"
    trainers = 2 if "two replicas" in kind else 1
    train(*flags, REPLAY, template(baseline), "--audit-trail", *into(replay), ranks=trainers)
    assert weight_gap(replay, baseline) == 0 and staleness(replay) == staleness(baseline)
    for folder in (baseline, replay):
        status, report = audit("updates", folder)
        found = [step["evidence"]["max_staleness"] for step in report["steps"]]
        assert status == 0 and found == [most for _, most in staleness(baseline)]


def with_versions(version):
    return lambda sample: replace(sample, weight_versions=(version,) * len(sample.response_tokens))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["interval"])
def test_a_replay_is_corrected_although_only_its_last_step_is_stale(flags, baseline, tmp_path):
    edit(baseline, 1, with_versions(1))
    train(*flags, REPLAY, template(baseline), "--save", tmp_path / "replay")
    assert all("actor/importance_weight" in row for row in read_metrics(tmp_path / "replay"))
    edit(baseline, 3, lambda sample: replace(sample, rollout_log_probs=None))
    assert "no rollout_log_probs" in try_train(*flags, REPLAY, template(baseline)).output


@pytest.mark.parametrize("kind", ["interval"])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (with_versions(4), "1 step newer than the trainer's"),
        (with_versions(1), "2 steps old, and this run's settings allow 1"),
        (with_versions(3), "gives rollout/staleness/max 0, which is not what was logged"),
        (lambda sample: replace(sample, weight_versions=None), "has no weight_versions"),
    ],
)
def test_the_audit_finds_wrong_versions(baseline, change, problem):
    edit(baseline / "audit_rollouts", 3, change)
    status, report = audit("updates", baseline)
    assert status == 1 and problem in json.dumps(report["steps"][3]["problems"])


@pytest.mark.parametrize("kind", ["interval"])
def test_the_audit_allows_for_a_resume_that_lowered_the_bound(baseline):
    forge(iteration(baseline, 4), lambda saved: saved["settings"].pop("update-weights-interval"))
    assert audit("updates", baseline)[0] == 0


@pytest.mark.parametrize("kind", ["partial"])
def test_the_audit_holds_a_pool_to_its_own_bound(baseline):
    forge(iteration(baseline, 4), lambda s: s["settings"].update({"max-weight-staleness": 0}))
    status, report = audit("updates", baseline)
    assert status == 1 and "settings allow 0" in json.dumps(report["steps"][3]["problems"])


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_stale_run_passes_its_own_gates(flags, kind, baseline, tmp_path):
    ranks, stale = STALE[kind]
    gates = [INJECT, template(baseline), MIN_MATCH, 1, MAX_DIFF, 1e-5]
    train(*flags, *stale, *gates, *into(tmp_path), ranks=ranks)
    assert weight_gap(tmp_path, baseline) == 0 and staleness(tmp_path) == staleness(baseline)
    # Under lag the generator ends up holding weights that sampled no recorded step.
    assert all(
        "ci/logprob_diff" in row for row in read_metrics(tmp_path)[: 3 if "lag" in kind else 4]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["partial", "lag"])
def test_the_log_prob_gate_still_catches_a_broken_sync(flags, kind, baseline):
    ranks, stale = STALE[kind]
    gates = [INJECT, template(baseline), MIN_MATCH, 0, MAX_DIFF, 1e-4]
    outcome = try_train(*flags, *stale, *gates, ranks=ranks, prepare=partial(plant, "stale"))
    assert 1 in outcome.statuses
    assert "log-probs differ" in outcome.output and "generator's weights" in outcome.output


@pytest.mark.parametrize("kind", [slow("interval")])
def test_injection_names_other_versions(flags, baseline):
    output = try_train(*flags, INJECT, template(baseline)).output
    assert "step 2 does not match" in output and "of sample 0: 1 fresh, 0 recorded" in output
    assert "--update-weights-interval" in output and "suspect" not in output


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["interval", "partial"])
def test_a_broken_sync_is_not_put_down_to_staleness(flags, kind):
    flags = [*flags, *STALE[kind][1], "--train-iters=6"]
    assert "drifted" not in train(*flags).output
    assert "in a fresh token" in train(*flags, prepare=partial(plant, "stale")).output
