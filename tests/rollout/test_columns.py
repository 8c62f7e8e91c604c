"""A new column touches its producer and its consumer, and no other file."""

from functools import partial

import numpy as np
import pytest
import torch

from megatron_rl import HFGenerator, InputError, Sample, load_rollouts, save_rollouts
from megatron_rl.algorithms.columns import LOG_PROB, Mean
from megatron_rl.algorithms.losses import PolicyLoss
from megatron_rl.record import ROLLOUT_LOG_PROBS
from megatron_rl.replay.recording import read_part
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.runs import read_metrics, train

pytestmark = pytest.mark.megatron


def pairs(tokens, log_probs):
    """Each entry is of its own token, so one that slips or is lost shows."""
    return np.stack([tokens, 2 * log_probs], axis=1)


def add_a_column(produces):
    from megatron_rl import MegatronGenerator

    def step(generator, deliver, own):
        def with_column(key, turn):
            column = pairs(turn.response, turn.columns[ROLLOUT_LOG_PROBS])
            deliver(key, turn.with_columns(pair=column))

        return own(generator, with_column)

    def loss(self, columns, own=PolicyLoss.__call__):
        output, (tokens, doubled) = own(self, columns), columns["pair"].T
        log_probs = columns[LOG_PROB]
        output.means["gap"] = Mean((doubled - 2 * log_probs).abs().sum(), len(log_probs))
        output.means["token"] = Mean(tokens.sum(), len(log_probs))
        return output

    for kind in (MegatronGenerator, HFGenerator) if produces else ():
        kind.step = lambda self, deliver, own=kind.step: step(self, deliver, own)
    names = PolicyLoss.columns.fget
    PolicyLoss.columns, PolicyLoss.__call__ = property(lambda self: (*names(self), "pair")), loss


@pytest.mark.parametrize(
    ("suffix", "ranks", "flags"),
    [
        ("parquet", 2, ["--custom-agent-function-path", f"{FIXTURES}/episodes.py:forking"]),
        slow("pt", 2, ["--rollout-num-gpus=1"]),
        slow("parquet", 2, ["--train-backend=hf"]),
    ],
)
def test_a_column_goes_from_the_generator_to_the_loss_and_the_recording(
    run_flags, talker, tmp_path, suffix, ranks, flags
):
    if "forking" in flags[-1]:
        flags = [*flags, "--hf-checkpoint", talker("example"), "--rollout-max-response-len=24"]
    recording = tmp_path / f"{{rollout_id}}.{suffix}"
    # With an entropy term, the loss also sees the samples that have no advantage.
    flags = [*run_flags, *flags, "--train-iters=1", "--grpo-entropy-term-weight=0.01"]
    saving = ["--save", tmp_path / "run", "--save-debug-rollout-data", recording]
    train(*flags, *saving, ranks=ranks, prepare=partial(add_a_column, True))

    records = read_part(tmp_path / f"0.{suffix}")[0].values()
    assert any(one.later for one in records) == any("forking" in str(flag) for flag in flags)
    trained = []
    for one in (segment for record in records for segment in record.segments()):
        mask, expected = one.trained_mask(), pairs(one.response, one.columns[ROLLOUT_LOG_PROBS])
        assert (one.columns["pair"] == expected * mask[:, None]).all()
        trained += one.response[mask].tolist()

    model = flags[len(flags) - flags[::-1].index("--hf-checkpoint")]
    replay = ["--hf-checkpoint", model, "--load-debug-rollout-data", recording, "--fp32"]
    replay += ["--train-iters=1", "--grpo-entropy-term-weight=0.01", "--save", tmp_path / "replay"]
    train(*replay, prepare=partial(add_a_column, False))
    for (row,) in (read_metrics(tmp_path / name) for name in ("run", "replay")):
        assert row["actor/gap"] < 1e-4 and row["actor/token"] == pytest.approx(np.mean(trained))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"value": torch.zeros(5)}, "'value' has 5 entries"),
        ({"value": ["a", "b"]}, "an array of numbers"),
        ({"value": torch.zeros(2, dtype=torch.bfloat16)}, "an array of numbers"),
        ({"loss_mask": torch.ones(2)}, "further columns"),
    ],
)
def test_a_recorded_column_that_does_not_fit_is_refused(tmp_path, columns, cause):
    path = tmp_path / "0.pt"
    save_rollouts(path, [Sample(prompt_tokens=(3, 4), response_tokens=(5, 6), reward=1)])
    content = torch.load(path)
    content["samples"][0]["columns"] = columns
    torch.save(content, path)
    with pytest.raises(InputError, match=f"sample 0: .*{cause}"):
        load_rollouts(path)
