"""The content of the recordings in tests/fixtures."""

import numpy as np

from megatron_rl import Sample
from megatron_rl.samples import Routes

METADATA = {"policy_version": 3, "note": "é", "nested": {"rates": [0.5, None, True]}}
SAMPLES = [
    Sample(
        prompt=[{"role": "user", "content": "1+1"}],
        label="2",
        metadata={"level": 1},
        index=8,
        group_index=1,
        prompt_tokens=(0, 31, 46, 31),
        response="it is 2",
        response_tokens=(12, 23, 32, 1),
        rollout_log_probs=(-0.1, -2.0, -0.25, -1e-3),
        loss_mask=(1, 0, 1, 1),
        finish_reason="stop",
        policy_version=3,
        reward=0.35,
    ),
    Sample(
        prompt="x",
        label=7,
        index=9,
        prompt_tokens=(5,),
        response_tokens=(6,),
        finish_reason="length",
        routes=Routes.of(np.array([[[0, 3], [300, 1]]])),
    ),
]
