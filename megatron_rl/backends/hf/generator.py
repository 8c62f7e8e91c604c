"""A generator for a transformers model."""

from pathlib import Path

import torch.distributed as dist

from megatron_rl.backends.hf.decoder import HFDecoder
from megatron_rl.backends.hf.weights import HFWeightSync
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.ranks import HOST_TIMEOUT, Ranks


class HFGenerator:
    """What `HFRolloutMixin` generates with. Only its constructor is public.

    `hf_checkpoint` is the name or folder that has the tokenizer. Samples are shared out over the
    ranks of `group`; None means this process alone. Construction is collective over them.
    """

    def __init__(
        self,
        hf_checkpoint: str | Path | Codec,
        *,
        group: dist.ProcessGroup | None = None,
        max_requests: int = 256,
    ) -> None:
        if not isinstance(hf_checkpoint, Codec):
            hf_checkpoint = Codec(ModelSource(hf_checkpoint))
        if group is not None and group.size() > 1:
            # The caller's group would time out on a rank that waits for a long rollout.
            members = dist.get_process_group_ranks(group)
            group = dist.new_group(members, HOST_TIMEOUT, "gloo", use_local_synchronization=True)
        self.decoder = HFDecoder(hf_checkpoint, Ranks(group), max_requests)
        self.weight_sync = HFWeightSync(self.decoder)
