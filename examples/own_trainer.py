r"""A training loop of your own, with the rollout, weight sync and model of a run.

It trains a LoRA adapter by REINFORCE, on a model of any supported family:

torchrun --rdzv-backend loopback --nproc-per-node 2 examples/own_trainer.py \
    HuggingFaceTB/SmolLM2-135M-Instruct runs/own-adapter
"""

import os
import sys
from statistics import fmean

from megatron_rl import (
    MegatronGenerator,
    MegatronRolloutMixin,
    SamplingParams,
    forward_backward,
    load_hf_model,
    save_hf_model,
)

# isort: split
# Without a GPU, the import above is what lets Megatron run, so it comes first.
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

PROMPTS = ["name a number", "count to ten", "what is 2 + 2?", "pick a year"]
GROUP_SIZE, STEPS = 8, 12
SAMPLING = SamplingParams(max_new_tokens=12)


class Trainer(MegatronRolloutMixin):
    def __init__(self, name: str) -> None:
        model = load_hf_model(name, lora_rank=8)
        self.model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [self.model])
        self.generator = MegatronGenerator(self.model, name)

    def step(self, version: int) -> list[float]:
        """Returns the rewards of the groups that this rank holds."""
        self.sync_weights(version)
        groups = [[{"prompt": prompt}] * GROUP_SIZE for prompt in PROMPTS]
        records, rewards = [], []
        for group in self.generate_groups(groups, SAMPLING).values():
            own = [share_of_digits(record.info.response) for record in group]
            for record, reward in zip(group, own, strict=True):
                records.append(record.with_columns(advantage=reward - fmean(own)))
            rewards += own
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        forward_backward(
            self.model, records, reinforce, temperature=SAMPLING.temperature, columns=["advantage"]
        )
        self.optimizer.step()
        return rewards


def share_of_digits(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def reinforce(log_probs, entropy, columns):
    return -(columns["advantage"] * log_probs).sum() / (len(PROMPTS) * GROUP_SIZE)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    # Any layout works here, such as pipeline_model_parallel_size=2.
    parallel_state.initialize_model_parallel(expert_tensor_parallel_size=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    trainer = Trainer(sys.argv[1])
    for version in range(STEPS):
        by_rank = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, trainer.step(version))
        if torch.distributed.get_rank() == 0:
            print(f"step {version + 1}: reward {fmean(r for own in by_rank for r in own):.3f}")
    save_hf_model(trainer.model, sys.argv[2])
    torch.distributed.destroy_process_group()
