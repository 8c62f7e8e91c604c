"""A token's bits depend neither on its batch, nor on its prefill's chunks, nor on a preemption."""

import random
from unittest.mock import patch

import numpy as np
import pytest

from megatron_rl import SamplingParams
from megatron_rl.engine import batches, scheduler
from megatron_rl.engine.capacity import Blocks
from megatron_rl.engine.sequences import Turn
from tests.support.adapters import save_peft_adapter
from tests.support.backend import EP, LAYOUTS, TP, open_backend, open_engine
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.tiny import FAMILIES

pytestmark = pytest.mark.megatron

SAMPLING = SamplingParams(max_new_tokens=1, temperature=0.9, top_p=0.9)
KINDS = ("qwen2", "gpt_oss", "deepseek_v3", "qwen3_next")  # Together, every kind of layer.
TURN = Turn(max_new_tokens=3, keeps_pages=True)


def play(generator, blocks, longest_wait, scale):
    """Plays three turns of each sample. An observation comes after a random number of passes."""
    rng, tokens = random.Random(0), tuple(range(3, 64)) * 3
    prompts = [tokens[: 5 * scale], tokens[: 5 * scale], tokens[9:11]]
    with open_engine(generator, SAMPLING, blocks) as engine:
        sequences = [engine.submit(p, TURN, sample_id=n, seed=3) for n, p in enumerate(prompts)]
        observations = {s: [tokens[n : 4 * scale], tokens[:n]] for n, s in enumerate(sequences)}
        due, now = {}, 0
        while engine.has_work or due:
            now += 1
            due |= {s: now + rng.randint(0, longest_wait) for s in engine.step() if observations[s]}
            for sequence in [s for s in due if due[s] <= now]:
                del due[sequence]
                engine.extend(sequence, observations[sequence].pop(0), TURN)
    results = [(s.response, np.array(s.log_probs).tobytes()) for s in sequences]
    return results, generator.counts.prefill_tokens


def roomy_and_crowded(folder, flags, plants_a_fault=False):
    if plants_a_fault:
        batches._decoded_tokens = lambda *_: []
    with open_backend(folder, *flags) as (backend, _):
        generator = backend.generator
        backend.sync_weights(0)
        scale = generator.cache.page_size // 4  # A prompt and a response each cross a page's end.
        roomy, fewest = play(generator, Blocks(30, 30, 10), 0, scale)
        least = generator.cache.footprint.blocks_for(5 * scale, 4 * scale + 12)
        with patch.object(scheduler, "PREFILL_TOKENS", 2 * scale + 1):
            crowded, computed = play(generator, Blocks(*(n + bool(n) for n in least)), 9, scale)
        assert computed > fewest, "nothing was computed twice"
        return roomy == crowded, generator.info.lockstep_reason


def is_invariant(folder, device, *flags, ranks=1, plants_a_fault=False):
    """A CPU runs the C++ kernels in fp32, and a GPU runs Triton's in bf16 unless told otherwise."""
    flags = [*flags, "--fp32" if device == "cpu" or "--fp32" in flags else "--bf16"]
    same, reason = on_ranks(ranks, roomy_and_crowded, folder, flags, plants_a_fault, device=device)
    assert not reason
    return same


def on_a_gpu(family, *others):
    marks = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.triton]
    return pytest.param(family, "cuda", *others, marks=marks)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *(slow(name, "cpu") if name not in KINDS else (name, "cpu") for name in FAMILIES),
        *map(on_a_gpu, FAMILIES),
    ],
)
def test_every_family(tiny, family, device):
    changes = {"head_dim": 16} if family == "llama_biased" else {}  # So that our kernels run.
    assert is_invariant(tiny(family, **changes), device)


@pytest.mark.parametrize(
    ("family", "device"),
    [("deepseek_v3", "cpu"), slow("qwen3_5_moe", "cpu"), on_a_gpu("moonlight")],
)
def test_with_an_adapter(tiny, tmp_path, family, device):
    adapter = save_peft_adapter(tiny(family), tmp_path)
    assert is_invariant(tiny(family), device, "--lora-adapter-path", adapter)


@pytest.mark.parametrize(
    ("family", "device", "ranks", "flags"),
    [
        ("qwen3", "cpu", 4, [TP, 4, "--make-vocab-size-divisible-by=16"]),
        slow("qwen3_next", "cpu", *LAYOUTS["pp2"]),
        slow("minimax_m2", "cpu", 4, [TP, 4, "--make-vocab-size-divisible-by=16"]),
        slow("mixtral", "cpu", 4, [EP, 4]),
        on_a_gpu("qwen3_moe", 3, [EP, 3, "--fp32"]),
    ],
)
def test_across_ranks(tiny, family, device, ranks, flags):
    assert is_invariant(tiny(family), device, *flags, ranks=ranks)


@pytest.mark.parametrize("family", ["qwen3_5", slow("deepseek_v3")])
def test_the_check_fails_without_deterministic_mode(tiny, family):
    assert not is_invariant(tiny(family), "cpu", "--no-deterministic-mode")


@pytest.mark.parametrize(("family", "device"), [on_a_gpu("qwen3")])
def test_the_check_fails_if_a_sampled_token_is_prefilled(tiny, family, device):
    assert not is_invariant(tiny(family), device, "--fp32", plants_a_fault=True)
