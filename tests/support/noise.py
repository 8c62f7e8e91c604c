"""The keys of samples' noise, as the engine derives them."""

import numpy as np
import torch

from megatron_rl.engine.sampler import keys_at, noise_stream


def noise_keys(seed, sample_ids, places):
    streams = np.array([noise_stream(seed, int(one)) for one in sample_ids], np.uint64)
    return torch.from_numpy(keys_at(streams, places))
