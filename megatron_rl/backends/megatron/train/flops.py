"""Counts the arithmetic that a model needs for a micro-batch."""

from megatron_rl.batch.packing import MicroBatch
from megatron_rl.models.architecture import Architecture


def forward_flops(model: Architecture, batch: MicroBatch) -> int:
    """Counts the products and causal attention. Backward takes twice as many.

    A shared prompt counts once, as it is computed once. Recomputation does not count.
    """
    mlp = 3 * model.ffn_size
    if experts := model.experts:
        mlp = 3 * experts.ffn_size * experts.top_k + experts.count
    projections = 2 * (model.heads + model.kv_heads) * model.head_dim
    segments = batch.segments
    pairs = sum(
        length * (length + 1) // 2 + (0 if prefix is None else length * segments[prefix].length)
        for length, prefix in segments
    )
    layer = len(batch.tokens) * model.hidden_size * (projections + mlp)
    layer += 2 * pairs * model.heads * model.head_dim
    return 2 * (model.layers * layer + len(batch.rows) * model.hidden_size * model.vocab_size)
