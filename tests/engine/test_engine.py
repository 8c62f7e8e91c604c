"""The open engine on real layers: a small cache, further turns and a change of weights."""

from dataclasses import replace

import pytest
import torch

from megatron_rl import Sample, SamplingParams
from megatron_rl.engine.capacity import Blocks
from megatron_rl.engine.sequences import Turn
from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.backend import LAYOUTS, open_backend, open_engine
from tests.support.marks import slow
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.megatron

SAMPLING = SamplingParams(max_new_tokens=240, seed=3)


def with_a_small_cache_and_a_large_one(folder, flags):
    with open_backend(folder, *flags) as (backend, _):
        generator, seen = backend.generator, []
        backend.sync_weights(0)
        samples = make_groups([Sample(prompt_tokens=(7, n, 9)) for n in range(10, 18)], 8)
        two_longest = 2 * (1 + -(-SAMPLING.max_new_tokens // generator.cache.page_size))
        for size in (two_longest * generator.cache.page_bytes / 2**30, 1):
            generator._cache_gb = size
            seen.append((backend.generate(samples, SAMPLING), backend.generator.counts))
        return seen


@pytest.mark.parametrize(
    ("family", "layout", "kernels"),
    [("llama", "one", "1"), slow("llama", "pp2", "1"), slow("mixtral", "one", "0")],
)
def test_a_cache_for_two_longest_responses_runs_many_short_ones(tiny, family, layout, kernels):
    ranks, flags = LAYOUTS[layout]
    flags = [*flags, "--fp32", *["--use-rollout-routing-replay"] * (family == "mixtral")]
    (crowded, counts), (roomy, roomy_counts) = on_ranks(
        ranks,
        with_a_small_cache_and_a_large_one,
        tiny(family),
        flags,
        env={"MEGATRON_RL_KERNELS": kernels},
    )
    assert counts.peak_running >= 16 and counts.preemptions > 0
    assert counts.prefill_tokens > roomy_counts.prefill_tokens == 16
    assert (roomy_counts.peak_running, roomy_counts.preemptions) == (64, 0)
    for a, b in zip(crowded, roomy, strict=True):
        assert (a.response_tokens, a.routes) == (b.response_tokens, b.routes)
        assert a.rollout_log_probs == pytest.approx(b.rollout_log_probs, abs=1e-5)


def with_the_least_cache_and_a_large_one(folder, flags):
    with open_backend(folder, "--fp32", *flags) as (backend, _):
        generator, seen = backend.generator, []
        generator.info.codec.eos_ids = frozenset()
        backend.sync_weights(0)
        prompts = [Sample(prompt_tokens=tuple(range(3, 3 + length))) for length in (1, 3, 60)]
        needed = generator.cache.footprint.blocks_for(59, 50)
        least = max(rank.bytes_of(needed) for rank in generator.budget().ranks)
        for generator._cache_gb in (least / 2**30, 1):
            samples = backend.generate(
                make_groups(prompts, 2), replace(SAMPLING, max_new_tokens=50)
            )
            seen.append((samples, generator.counts))
        return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"), [("mistral", "one"), ("gpt_oss", "pp2"), ("qwen3_5", "pp2")]
)
def test_windows_and_states_give_the_same_in_the_least_cache(tiny, family, layout):
    ranks, flags = LAYOUTS[layout]
    (crowded, counts), (roomy, roomy_counts) = on_ranks(
        ranks, with_the_least_cache_and_a_large_one, tiny(family), flags
    )
    assert counts.peak_running < roomy_counts.peak_running == 6
    for a, b in zip(crowded, roomy, strict=True):
        assert a.response_tokens == b.response_tokens
        assert a.rollout_log_probs == pytest.approx(b.rollout_log_probs, abs=1e-4)


def finish(engine):
    while engine.has_work:
        engine.step()


def in_turns(folder, flags):
    """Each sample has two turns of 4 tokens, with an observation of 20 between them or none."""
    with open_backend(folder, "--fp32", *flags) as (backend, _):
        generator, turn = backend.generator, Turn(max_new_tokens=4, keeps_pages=True)
        generator.info.codec.eos_ids = frozenset()
        backend.sync_weights(0)
        prompts, seen = [sample.prompt_tokens for sample in batches.prompts()[::4]], []
        for given in (range(5, 25), []):
            with open_engine(generator, SAMPLING, Blocks(30)) as engine:
                sequences = [engine.submit(p, turn, sample_id=0, seed=3) for p in prompts]
                finish(engine)
                for sequence in sequences:
                    engine.extend(sequence, given, turn)
                finish(engine)
            seen.append(list(zip(prompts, sequences, strict=True)))
            assert generator.counts.prefill_tokens == sum(len(p) - 1 + len(given) for p in prompts)
        whole = replace(SAMPLING, max_new_tokens=8)  # One call each, so that all have index 0.
        return *seen, [backend.generate([Sample(prompt_tokens=p)], whole)[0] for p in prompts]


@pytest.mark.parametrize(
    ("layout", "kernels"),
    [
        ("one", "0"),
        ("tp2_pp2", "1"),
        pytest.param("one", "triton", marks=[pytest.mark.triton, pytest.mark.slow]),
    ],
)
def test_a_second_turn_extends_the_cache_and_has_noise_of_its_own(tiny, layout, kernels, device):
    (ranks, flags), env = LAYOUTS[layout], {"MEGATRON_RL_KERNELS": kernels}
    observed, paused, unbroken = on_ranks(
        ranks, in_turns, tiny("qwen3"), flags, device=device, env=env
    )
    model = reference.load(tiny("qwen3"))
    for prompt, sequence in observed:
        sample = Sample(prompt_tokens=prompt, response_tokens=tuple(sequence.response))
        expected = reference.log_probs(model, sample).detach()
        expected[4:24] = torch.nan
        torch.testing.assert_close(
            torch.tensor(sequence.log_probs), expected, atol=1e-4, rtol=0, equal_nan=True
        )
    assert [tuple(s.response) for _, s in paused] == [s.response_tokens for s in unbroken]


def across_a_change_of_weights(folder):
    with open_backend(folder, "--fp32") as (backend, _):
        generator, prompt = backend.generator, batches.prompts()[-1].prompt_tokens
        generator.info.codec.eos_ids = frozenset()
        backend.sync_weights(0)
        with open_engine(generator, SAMPLING, Blocks(10)) as engine:
            sequence = engine.submit(prompt, Turn(max_new_tokens=12), sample_id=0, seed=0)
            while len(sequence.response) < 5:
                engine.step()
        for parameter in backend.model.parameters():
            parameter.data.mul_(1.2)
        backend.sync_weights(1)
        with open_engine(generator, SAMPLING, Blocks(10)) as engine:
            finish(engine)
        assert not generator.cache.layers
        return Sample(prompt_tokens=prompt, response_tokens=tuple(sequence.response)), sequence


def test_no_kv_survives_a_change_of_weights(tiny):
    sample, sequence = on_ranks(1, across_a_change_of_weights, tiny("qwen3"))
    model = reference.load(tiny("qwen3"))
    before = reference.log_probs(model, sample).tolist()
    for parameter in model.parameters():
        parameter.data.mul_(1.2)
    after = reference.log_probs(model, sample).tolist()
    assert sequence.log_probs == pytest.approx(before[:5] + after[5:], abs=1e-4)
    assert before[5:] != pytest.approx(after[5:], abs=1e-2)
