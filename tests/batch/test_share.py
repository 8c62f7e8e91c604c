"""Each rank holds its own samples, and gets another's only by asking."""

import random
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Sample, load_rollouts, save_rollouts
from megatron_rl.batch.share import SampleShare
from megatron_rl.errors import SharedRunError
from megatron_rl.record import Record
from megatron_rl.replay.recording import read_part
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.recordings import read_shared
from megatron_rl.runtime.job import joined
from megatron_rl.runtime.ranks import Ranks
from tests.support.ranks import on_ranks
from tests.support.recorded import SAMPLES
from tests.support.runs import train
from tests.support.steps import scattered


def random_samples(count):
    rng, samples = random.Random(count), []
    for place in range(count):
        length = rng.randrange(12)
        sample = Sample(
            prompt=f"prompt {place}",
            index=place,
            group_index=place // 3,
            prompt_tokens=(place // 3, 7),
            response_tokens=tuple(rng.randrange(2**31) for _ in range(length)),
            rollout_log_probs=rng.choice([None, tuple(-rng.random() for _ in range(length))]),
            loss_mask=rng.choice([None, tuple(rng.randrange(2) for _ in range(length))]),
            reward=rng.choice([None, rng.random()]),
        )
        samples.append(sample)
    return samples


def test_a_compact_sample_loses_nothing():
    samples = [*SAMPLES, *random_samples(40)]
    assert [Record.of(sample).sample() for sample in samples] == samples


def test_a_missing_sample_is_noticed():
    with pytest.raises(RuntimeError, match="a sample of this step is missing"):
        SampleShare.gather({1: Record.of(SAMPLES[0])}, Ranks())


@given(st.integers(0, 40), st.integers(1, 6), st.sampled_from([".parquet", ".pt"]))
def test_the_parts_of_a_recording_make_up_the_whole(tmp_path_factory, count, parts, suffix):
    path, samples = tmp_path_factory.getbasetemp() / f"parts{suffix}", random_samples(count)
    with patch.multiple("megatron_rl.replay.formats", _GROUP_TOKENS=50, _READ_TOKENS=20):
        save_rollouts(path, samples)
        found = [read_part(path, n, parts)[0] for n in range(parts)]
    assert [(n, r.sample()) for part in found for n, r in part.items()] == list(enumerate(samples))
    assert max(map(len, found)) - min(map(len, found)) <= 1


def fetch_record_and_read(folder):
    def refuse_two(sample):
        if sample.index in (17, 29):
            raise InputError("it is too long")

    samples = random_samples(31)
    with joined(torch.device("cpu"), timedelta(minutes=2)) as job:
        ranks, share = job.everyone, scattered(samples, job.everyone)
        assert share.table.rewards() == [sample.reward for sample in samples]
        assert share.table.owner.tolist() == [place % 3 for place in range(31)]
        for wanted in (random.Random(ranks.rank).sample(range(31), 9 * ranks.rank), range(31)):
            found = share.fetch(wanted, ranks)
            assert {p: one.sample() for p, one in found.items()} == {p: samples[p] for p in wanted}

        with (
            patch("megatron_rl.batch.share._PIECE_TOKENS", 30),
            patch("megatron_rl.replay.formats._GROUP_TOKENS", 50),
        ):
            assert max(map(len, share.pieces_on_rank_0(ranks))) < 10
            Recorder(f"{folder}/{{rollout_id}}.parquet", {}, ranks=ranks).record_step(0, share, {})
            with pytest.raises(SharedRunError, match="cannot write the recording"):
                Recorder(f"{folder}/0.parquet/0.pt", {}, ranks=ranks).record_step(0, share, {})
        read, _ = read_shared(folder / "0.parquet", ranks)
        assert len(read.own) in (10, 11)
        assert all(one.sample() == samples[place] for place, one in read.own.items())
        with pytest.raises(InputError, match="sample 17: it is too long"):
            read_shared(folder / "0.parquet", ranks, refuse_two)


def test_three_ranks_fetch_record_and_read(tmp_path):
    on_ranks(3, fetch_record_and_read, tmp_path)
    assert load_rollouts(tmp_path / "0.parquet")[0] == random_samples(31)
    assert pq.ParquetFile(tmp_path / "0.parquet").num_row_groups > 3


def count_arrivals(folder):
    exchange = Ranks.exchange

    def counting(ranks, outgoing):
        incoming = exchange(ranks, outgoing)
        lists = [value for value in incoming.values() if isinstance(value, list)]
        items = [item for value in lists for item in value]  # A sample's tokens come by segment.
        kinds = [item[0] if isinstance(item, list) and item else item for item in items]
        with (folder / f"rank_{ranks.rank}").open("a") as log:
            log.writelines("S" if k.info.prompt else "a" for k in kinds if isinstance(k, Record))
        return incoming

    Ranks.exchange = counting


def test_a_samples_tokens_reach_one_replica_once_and_its_text_none(run_flags, tmp_path):
    flags = ["--grpo-prompts-per-step=4", "--grpo-iterations=2", "--global-batch-size=8"]
    flags += ["--grpo-kl-beta=0.1", "--train-iters=1"]
    train(*run_flags, *flags, ranks=2, prepare=partial(count_arrivals, tmp_path))
    arrived = [(tmp_path / f"rank_{rank}").read_text() for rank in range(2)]
    assert "".join(arrived) == "a" * 16 and all(arrived)
