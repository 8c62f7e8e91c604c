"""A model of which the kernels take only some layers' heads."""

import pytest
import torch

from megatron_rl import Sample, SamplingParams
from megatron_rl.ops import paged_attention
from megatron_rl.samples import make_groups
from tests.support import reference
from tests.support.backend import open_backend
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.megatron


def sample_long_then_short(folder):
    """The first prompt leaves the page table wider than the others need, which cross a page."""
    sizes, decode = set(), paged_attention.decode

    def watched(query, *others):
        sizes.add(query.shape[2])
        return decode(query, *others)

    paged_attention.decode = watched
    with open_backend(folder, "--fp32") as (backend, _):
        backend.sync_weights(0)
        page, samples = backend.generator.cache.page_size, []
        for length, count in (4 * page + 3, 1), (page + 5, 2):
            prompt = Sample(prompt_tokens=tuple(3 + n * 7 % 61 for n in range(length)))
            groups = make_groups([prompt], count)
            samples += backend.generate(groups, SamplingParams(max_new_tokens=5))
    return samples, sizes


@pytest.mark.parametrize(
    ("device", "size"),
    [
        ("cpu", 24),
        pytest.param("cuda", 272, marks=[pytest.mark.slow, pytest.mark.gpu, pytest.mark.triton]),
    ],
)
def test_only_those_layers_take_torch(tiny, device, size):
    folder = tiny("gemma4", global_head_dim=size, max_position_embeddings=512)
    samples, in_torch = on_ranks(1, sample_long_then_short, folder, device=device)
    assert in_torch == {size}
    model = reference.load(folder)
    for sample in samples:
        errors = torch.tensor(sample.rollout_log_probs) - reference.log_probs(model, sample)
        assert errors.abs().max() < 1e-4
