"""Counts the arithmetic that a model needs for a micro-batch."""

from megatron_rl.batch.packing import MicroBatchPlan
from megatron_rl.models.architecture import Architecture


def forward_flops(model: Architecture, plan: MicroBatchPlan) -> int:
    """Counts the products and causal attention. Backward takes twice as many.

    A shared prompt counts once, as it is computed once. Recomputation does not count.
    """
    segments = plan.segments
    pairs = sum(
        length * (length + 1) // 2 + (0 if prefix is None else length * segments[prefix].length)
        for length, prefix in segments
    )
    layer = plan.length * _products_per_token(model) + pairs * _products_per_pair(model)
    return 2 * (model.layers * layer + plan.trained_tokens * model.hidden_size * model.vocab_size)


def pairs_per_token(model: Architecture) -> int:
    """Returns how many pairs of a query and a key cost as much as the rest of a token's work."""
    output_layer = model.hidden_size * model.vocab_size // model.layers
    return (_products_per_token(model) + output_layer) // _products_per_pair(model)


def _products_per_token(model: Architecture) -> int:
    mlp = 3 * model.ffn_size
    if experts := model.experts:
        mlp = 3 * experts.ffn_size * experts.top_k + experts.count
    return model.hidden_size * (2 * (model.heads + model.kv_heads) * model.head_dim + mlp)


def _products_per_pair(model: Architecture) -> int:
    return 2 * model.heads * model.head_dim
