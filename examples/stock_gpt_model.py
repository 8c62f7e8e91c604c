r"""A plain Megatron training loop that gains generation and weight sync from the mixin.

torchrun --rdzv-backend loopback --nproc-per-node 2 examples/stock_gpt_model.py \
    HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import sys

from megatron_rl import MegatronGenerator, MegatronRolloutMixin, SamplingParams, load_hf_weights

# isort: split
# Without a GPU, the import above is what lets Megatron run, so it comes first.
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel as DDP
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from transformers import AutoConfig


class Trainer(MegatronRolloutMixin):
    def __init__(self, name: str, stages: int) -> None:
        hf = AutoConfig.from_pretrained(name)  # A Llama without biases or RoPE scaling.
        config = TransformerConfig(
            num_layers=hf.num_hidden_layers, hidden_size=hf.hidden_size, kv_channels=hf.head_dim,
            ffn_hidden_size=hf.intermediate_size, num_attention_heads=hf.num_attention_heads,
            num_query_groups=hf.num_key_value_heads, layernorm_epsilon=hf.rms_norm_eps,
            normalization="RMSNorm", gated_linear_unit=True, add_bias_linear=False,
            activation_func=torch.nn.functional.silu, hidden_dropout=0, attention_dropout=0,
            pipeline_model_parallel_size=stages, pipeline_dtype=torch.float32,
            variable_seq_lengths=True, moe_token_dispatcher_type="alltoall",
            finalize_model_grads_func=finalize_model_grads,
        )  # fmt: skip
        gpt = GPTModel(
            config, get_gpt_layer_local_spec(normalization="RMSNorm"), hf.vocab_size, 2048,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            position_embedding_type="rope", rotary_base=hf.rope_parameters["rope_theta"],
        ).to(DEVICE)  # fmt: skip
        load_hf_weights(gpt, name)
        self.model = DDP(config, DistributedDataParallelConfig(), gpt)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-5), [self.model])
        # Trains in a pipeline, and generates on whole replicas.
        self.generator = MegatronGenerator(self.model, name, pipeline_model_parallel_size=1)

    def step(self, version: int) -> None:
        self.sync_weights(version)
        sampling = SamplingParams(max_new_tokens=12, seed=version)
        samples = self.generate([{"prompt": "name a number"}] * 8, sampling)
        rewards = torch.tensor([float(any(map(str.isdigit, s.response))) for s in samples])
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        drift = get_forward_backward_func()(
            forward_step_func=reinforce, model=self.model, num_microbatches=len(samples),
            data_iterator=zip(samples, rewards - rewards.mean(), strict=True),
            seq_length=2048, micro_batch_size=1,
        )  # fmt: skip
        self.optimizer.step()
        if drift:  # On the last stage.
            print(f"step {version + 1}: reward {rewards.mean():.2f}, drift {max(drift):.1e}")


def reinforce(batches, model):
    sample, advantage = next(batches)
    tokens = torch.tensor([sample.prompt_tokens + sample.response_tokens], device=DEVICE)

    def loss(token_losses):
        log_probs = -token_losses[0, -len(sample.response_tokens) :]
        drift = log_probs.detach().cpu() - torch.tensor(sample.rollout_log_probs)
        return -advantage * log_probs.sum(), drift.abs().max()

    return model(tokens[:, :-1], None, None, labels=tokens[:, 1:]), loss


if __name__ == "__main__":
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    ranks = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=ranks)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    trainer = Trainer(sys.argv[1], stages=ranks)
    for version in range(5):
        trainer.step(version)
    torch.distributed.destroy_process_group()
