"""Syncs weights twice, and checks what the generator got."""

import pytest
import torch

from megatron_rl import SamplingParams
from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.backend import as_stored, open_backend
from tests.support.runs import read_weights
from tests.support.tiny import FROZEN_TENSORS


def sync_perturb_sync(folder, flags):
    from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors

    # The bucket is smaller than most tensors, and the default padding differs with TP.
    flags = [*flags, "--weight-sync-bucket-mb=0.01", "--make-vocab-size-divisible-by=24"]
    with open_backend(folder, "--check-weight-update-equal", *flags) as (backend, _):
        job, seen = backend.job, []
        own = backend.generator.model if job.generates else None
        for version in range(2):
            for parameter in own.parameters() if own else ():
                parameter.data.fill_(torch.nan)
            places = [parameter.data_ptr() for parameter in own.parameters()] if own else []
            backend.sync_weights(version)
            if own:
                assert places == [parameter.data_ptr() for parameter in own.parameters()]
                plain = gather_hf_tensors(own, own.architecture)
                weights = dict(as_stored(plain, own.architecture))
                prompts = make_groups(batches.prompts(), 2)
                seen.append((weights, backend.generate(prompts, SamplingParams(max_new_tokens=6))))
            for parameter in backend.model.parameters() if backend.model else ():
                parameter.data.mul_(-0.5)
        return job.everyone.concatenate(seen if job.role.rank == 0 else [])


def check_both_syncs(folder, seen):
    for scale, (weights, samples) in zip((1, -0.5), seen, strict=True):
        stored = {
            name: tensor if name.endswith(FROZEN_TENSORS) else tensor * scale
            for name, tensor in read_weights(folder).items()
        }
        assert reference.largest_difference(weights, stored) == 0
        model = reference.load(folder)
        for parameter in model.parameters():
            parameter.data.mul_(scale)
        for sample in samples:  # They come from every replica.
            expected = reference.log_probs(model, sample).tolist()
            assert sample.rollout_log_probs == pytest.approx(expected, abs=1e-4)
