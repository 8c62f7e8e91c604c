"""The small modules that go into Megatron's layers in place of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    checkpoint,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)
from torch import Tensor

from megatron_rl.algorithms.columns import ENTROPY, KEPT_LOG_PROB, LISTED_LOG_PROBS, LOG_PROB
from megatron_rl.backends.megatron.model.low_rank import LowRank, add_product
from megatron_rl.backends.megatron.model.routing import Routing
from megatron_rl.batch.packing import MicroBatch
from megatron_rl.image_tokens import BatchImages
from megatron_rl.ops.delta_states import DeltaInputs
from megatron_rl.ops.invariant_linear import is_batch_invariant
from megatron_rl.ops.linear import FrozenLinear, has_faster_product, linear
from megatron_rl.ops.listed_tokens import ListedTokens
from megatron_rl.ops.log_probs import VocabShard, capped, log_probs_and_entropy
from megatron_rl.ops.rowwise import rms_norm, swiglu
from megatron_rl.ops.varlen_attention import Softmax
from megatron_rl.record import KEPT_FLOOR, TOP_TOKENS
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.ranks import ordered_all_reduce


class FlatBatch(Protocol):
    """Tokens in one flat run. The batch knows which of them see which, and any cache."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def positions(self) -> Tensor: ...

    @property
    def images(self) -> BatchImages | None: ...

    @property
    def is_cached(self) -> bool:
        """Whether the batch is the engine's, and keeps its keys for later ones."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor: ...

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor: ...


@dataclass
class FlatSeqParams(PackedSeqParams):
    """Carries the batch through Megatron's layers, to each layer's mixer."""

    batch: Any = None
    first_layer: int = 0
    routing: Routing | None = None
    rotation: tuple[Tensor, ...] = ()  # RoPE's cosines and sines.
    local_rotation: tuple[Tensor, ...] = ()
    image_rows: Tensor | None = None
    deep_features: Any = None  # What each of the first layers adds at those rows.


class SplitByHead(MegatronModule):
    """A module whose own parameters are split by rows over the TP ranks."""

    def __init__(self, config: TransformerConfig, tp_group: Any) -> None:
        super().__init__(config)
        self.tp_group = tp_group

    def new_parameter(self, *shape: int, dtype: torch.dtype | None = None) -> torch.nn.Parameter:
        dtype = dtype or self.config.params_dtype
        return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=current_device()))

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        own, group = dict(self.named_parameters(recurse=False)), self.tp_group
        found = make_sharded_tensors_for_checkpoint(
            own,
            prefix,
            dict.fromkeys(own, 0),
            sharded_offsets,
            tp_group=group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        for name, child in self.named_children():
            found |= sharded_state_dict_default(
                child, f"{prefix}{name}.", sharded_offsets, metadata, tp_group=group
            )
        return found


def run_core(mixer: MegatronModule, core: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Runs the part of a mixer that selective recompute calls `core_attn`."""
    config = mixer.config
    recomputes = (
        config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
    )
    return checkpoint(core, False, *inputs) if recomputes and mixer.training else core(*inputs)


class GatedActivation(MegatronModule):
    """Goes where Megatron's MLP takes Transformer Engine's fused activation."""

    def forward(self, gate_and_value: Tensor) -> Tensor:
        return swiglu(gate_and_value, gelu=self.config.activation_func is torch.nn.functional.gelu)


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's wrapper of torch's class refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, device=current_device(), dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.epsilon, self._offset = eps, float(config.layernorm_zero_centered_gamma)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon, self._offset)


def add_post_norms(layer: Any) -> None:
    """Normalises what a Megatron layer's mixer and MLP give, before it joins the residual."""
    config = layer.config
    blocks = {"post_attention_layernorm": layer.self_attention, "post_mlp_layernorm": layer.mlp}
    for name, block in blocks.items():
        layer.add_module(name, RMSNorm(config, config.hidden_size, config.layernorm_epsilon))
        block.register_forward_hook(partial(_normalised, layer.get_submodule(name)))


def _normalised(
    norm: RMSNorm, block: Any, inputs: Any, result: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, None]:
    output, bias = result
    return norm(output if bias is None else output + bias), None


def add_output_scale(layer: Any) -> None:
    """Multiplies a Megatron layer's result by a number that is loaded, but does not train."""
    scale = torch.ones(1, dtype=layer.config.params_dtype, device=current_device())
    layer.register_buffer("output_scale", scale)
    layer.register_forward_hook(_scaled)


def _scaled(layer: Any, inputs: Any, result: tuple[Any, ...]) -> tuple[Any, ...]:
    return result[0] * layer.output_scale, *result[1:]


class _Adaptable:
    """A linear layer that may be given an adapter, as its submodule `lora`."""

    frozen: FrozenLinear | None = None  # Set while the weight cannot change.
    _modules: dict[str, Any]

    @property
    def adapter(self) -> LowRank | None:
        module = self._modules.get("lora")
        return module if module is not None and module.is_on else None

    def _with_adapter(self, output: Tensor, input: Tensor) -> Tensor:
        return output if (adapter := self.adapter) is None else adapter.added_to(output, input)


class _OwnProducts(_Adaptable):
    """A mixin for Megatron's parallel linear layers, which replaces only their matrix product."""

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if (adapter := self.adapter) is None:
            return self._product(input, weight, **options)
        if options["sequence_parallel"]:
            # Gathered after the first factor, or backward would keep every rank's tokens.
            down, up = adapter()
            low = gather_from_sequence_parallel_region(input @ down.t(), group=options["tp_group"])
            return add_product(self._product(input, weight, **options), low, up)
        if options["allreduce_dgrad"]:  # Once, for the weight's and the adapter's sum.
            input = copy_to_tensor_model_parallel_region(input, group=options["tp_group"])
        output = self._product(input, weight, **options | {"allreduce_dgrad": False})
        return adapter.added_to(output, input)

    def _product(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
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
        return _with_bias(self, self._with_adapter(self.frozen(input), input))


class RowLinear(_OwnProducts, RowParallelLinear):
    def forward(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.frozen is None:
            return super().forward(input)
        output = self._with_adapter(self.frozen(input), input)
        if self.tp_group.size() > 2 and is_batch_invariant():  # Two have only one order.
            output = ordered_all_reduce(self.tp_group, output)
        elif self.tp_group.size() > 1:
            output = reduce_from_tensor_model_parallel_region(output, group=self.tp_group)
        return _with_bias(self, output)


class WholeLinear(_Adaptable, torch.nn.Linear):
    """A linear layer that is replicated over TP. Megatron has one only in Transformer Engine."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias, current_device(), config.params_dtype)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def reset_parameters(self) -> None:
        """The weights are loaded or synced later."""

    def forward(self, input: Tensor) -> Tensor:
        if self.frozen is None:
            return self._with_adapter(super().forward(input), input)
        output = self._with_adapter(self.frozen(input), input)
        return output if self.bias is None else output + self.bias


def column_linear(config: TransformerConfig, group: Any, inputs: int, outputs: int) -> ColumnLinear:
    return ColumnLinear(
        inputs, outputs, config=config, init_method=config.init_method, bias=False, tp_group=group
    )


def row_linear(
    config: TransformerConfig, group: Any, inputs: int, outputs: int, bias: bool = False
) -> RowLinear:
    return RowLinear(
        inputs,
        outputs,
        config=config,
        init_method=config.output_layer_init_method,
        bias=bias,
        input_is_parallel=True,
        skip_bias_add=True,
        tp_group=group,
    )


def _with_bias(layer: Any, output: Tensor) -> tuple[Tensor, Tensor | None]:
    bias = layer.bias
    return (output, bias) if bias is None or layer.skip_bias_add else (output + bias, None)


@dataclass(frozen=True)
class Scoring:
    """Asks for the log-probability of `targets[i]` at input position `rows[i]`."""

    rows: Tensor
    targets: Tensor
    temperature: float
    columns: Mapping[str, Tensor]  # The tokens that the sampler listed, and its floors, if any.

    @classmethod
    def of(cls, batch: MicroBatch) -> "Scoring":
        return cls(batch.rows, batch.targets, batch.temperature, batch.target_columns)


class OutputLayer(ColumnLinear):
    """Computes logits, or else log-probabilities without ever holding all the logits.

    Both go through `forward`, where DDP's hook waits for an overlapped gather of the weight.
    """

    shard: VocabShard
    cap: float | None = None

    def forward(self, hidden: Tensor, weight: Tensor, scoring: Scoring | None = None) -> Any:
        if scoring is None:
            return capped(super().forward(hidden, weight)[0][:, 0], self.cap)
        # Either way, backward sums the gradient of `hidden` over the vocabulary's shards.
        if self.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        chosen = hidden.squeeze(1).index_select(0, scoring.rows)
        low = up = None
        if (adapter := self.adapter) is not None:
            down, up = adapter()
            low = chosen @ down.t()
        given = chosen, weight, scoring.targets, self.shard, scoring.temperature, low, up
        if (ids := scoring.columns.get(TOP_TOKENS)) is None:
            scores = log_probs_and_entropy(*given, cap=self.cap)
            return dict(zip((LOG_PROB, ENTROPY), scores, strict=True))
        listed = ListedTokens(scoring.targets, ids, scoring.columns.get(KEPT_FLOOR))
        log_probs, entropy, slots, rest = log_probs_and_entropy(*given, listed, cap=self.cap)
        outputs = {
            LOG_PROB: log_probs,
            ENTROPY: entropy,
            LISTED_LOG_PROBS: slots[:, 1:] * (ids >= 0),
        }
        if listed.floors is not None:
            outputs[KEPT_LOG_PROB] = listed.kept_log_probs(slots, rest)
        return outputs
