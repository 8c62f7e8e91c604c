"""The few modules that go into Megatron's layer spec in place of its own."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_rl.backends.megatron.model.routing import Routing
from megatron_rl.ops.linear import FrozenLinear, has_faster_product, linear
from megatron_rl.ops.log_probs import VocabShard, log_probs_and_entropy
from megatron_rl.ops.rowwise import rms_norm, rotate, swiglu
from megatron_rl.runtime.device import current_device


class FlatBatch(Protocol):
    """Tokens in one flat run. The batch knows which of them see which, and any cache."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def positions(self) -> Tensor: ...

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor: ...


@dataclass
class FlatSeqParams(PackedSeqParams):
    """Carries the batch through Megatron's layers, to the attention below."""

    batch: Any = None
    first_layer: int = 0
    routing: Routing | None = None
    rotation: tuple[Tensor, Tensor] | None = None  # cos and sin, unless Megatron applies RoPE.


class FlatAttention(torch.nn.Module):
    """A `core_attention`: Megatron has projected and normalised what it gets."""

    def __init__(self, config: TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1
        self.scale = config.softmax_scale or config.kv_channels**-0.5

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        packed_seq_params: FlatSeqParams,
        **_: Any,
    ) -> Tensor:
        params = packed_seq_params
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        if params.rotation is not None:
            query, key = rotate(query, *params.rotation), rotate(key, *params.rotation)
        out = params.batch.attend(self.layer - params.first_layer, query, key, value, self.scale)
        return out.reshape(out.shape[0], 1, -1)


class SwiGLU(MegatronModule):
    """Goes where Megatron's MLP takes Transformer Engine's fused activation."""

    def forward(self, gate_and_value: Tensor) -> Tensor:
        return swiglu(gate_and_value)


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's wrapper of torch's class refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, device=current_device(), dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon)


class _OwnProducts:
    """Comes before a parallel linear layer of Megatron's, and changes only who multiplies."""

    frozen: FrozenLinear | None = None  # Set while the weight cannot change.

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if not has_faster_product(input):
            return super()._forward_impl(input, weight, **options)  # type: ignore[misc]
        if options["sequence_parallel"]:
            input = gather_from_sequence_parallel_region(input, group=options["tp_group"])
        elif options["allreduce_dgrad"]:
            input = copy_to_tensor_model_parallel_region(input, group=options["tp_group"])
        output, bias = linear(input, weight), options["bias"]
        return output if bias is None else output + bias


class ColumnLinear(_OwnProducts, ColumnParallelLinear):
    def forward(self, input: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
        if self.frozen is None:
            return super().forward(input, *args)
        return _with_bias(self, self.frozen(input))


class RowLinear(_OwnProducts, RowParallelLinear):
    def forward(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.frozen is None:
            return super().forward(input)
        output = self.frozen(input)
        if self.tp_group.size() > 1:
            output = reduce_from_tensor_model_parallel_region(output, group=self.tp_group)
        return _with_bias(self, output)


def _with_bias(layer: Any, output: Tensor) -> tuple[Tensor, Tensor | None]:
    bias = layer.bias
    return (output, bias) if bias is None or layer.skip_bias_add else (output + bias, None)


@dataclass(frozen=True)
class Scoring:
    """Asks for the log-probability of `targets[i]` at input position `rows[i]`."""

    rows: Tensor
    targets: Tensor
    temperature: float


class OutputLayer(ColumnLinear):
    """Gives logits, or log-probabilities without them.

    Both go through `forward`, where DDP's hook waits for an overlapped gather of the weight.
    """

    shard: VocabShard

    def forward(self, hidden: Tensor, weight: Tensor, scoring: Scoring | None = None) -> Any:
        if scoring is None:
            return super().forward(hidden, weight)[0][:, 0]
        # Either way, backward sums the gradient of `hidden` over the vocabulary's shards.
        if self.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        chosen = hidden.squeeze(1).index_select(0, scoring.rows)
        return log_probs_and_entropy(
            chosen, weight, scoring.targets, self.shard, scoring.temperature
        )
