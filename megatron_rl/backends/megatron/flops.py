"""Counts the arithmetic that a model needs for a micro-batch."""

from collections.abc import Sequence

from megatron_rl.batch.packing import MicroBatchPlan
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Attention, Experts, GatedDelta, Layer, Mixer
from megatron_rl.ops.segment_attention import Segment, first_positions


def forward_flops(model: Architecture, plan: MicroBatchPlan) -> int:
    """Counts the products and causal attention. Backward takes twice as many.

    A shared beginning counts once, as it is computed once. Recomputation does not count.
    """
    outputs = 1 if model.has_value_head else model.vocab_size
    products = plan.trained_tokens * model.hidden_size * outputs
    pairs = {window: _pairs(plan.segments, window) for window in set(model.windows)}
    for layer, window in zip(model.layer_specs, model.windows, strict=True):
        products += plan.length * _products_per_token(layer, model.hidden_size)
        products += pairs[window] * _products_per_pair(layer.mixer)
    return 2 * products


def pairs_per_token(model: Architecture) -> int | None:
    """Returns how many pairs of a query and a key cost as much as the rest of a token's work.

    A window's pairs grow only as the tokens do, so they are left out.
    """
    layers = list(zip(model.layer_specs, model.windows, strict=True))
    a_token = sum(_products_per_token(layer, model.hidden_size) for layer, _ in layers)
    a_pair = sum(_products_per_pair(layer.mixer) for layer, window in layers if not window)
    return (a_token + model.hidden_size * model.vocab_size) // a_pair if a_pair else None


def _pairs(segments: Sequence[Segment], window: int | None) -> int:
    def up_to(tokens: int) -> int:
        growing = min(tokens, window or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * growing

    spans = zip(first_positions(segments), segments, strict=True)
    return sum(up_to(start + segment.length) - up_to(start) for start, segment in spans)


def _products_per_token(layer: Layer, hidden: int) -> int:
    mlp = 3 * layer.mlp.ffn_size
    if isinstance(experts := layer.mlp, Experts):
        mlp = mlp * experts.top_k + experts.count
        mlp += 3 * experts.shared.ffn_size + bool(experts.shared.gate) if experts.shared else 0
    return hidden * mlp + _mixer_products(layer.mixer, hidden)


def _mixer_products(mixer: Mixer, hidden: int) -> int:
    if isinstance(mixer, Attention):
        heads = (2 + mixer.gated) * mixer.heads + mixer.kv_projections * mixer.kv_heads
        return hidden * heads * mixer.head_dim
    if isinstance(mixer, GatedDelta):
        keys, values = mixer.key_heads * mixer.key_dim, mixer.value_heads * mixer.value_dim
        # The recurrence reads a state with the key, writes it, and reads it with the query.
        return hidden * (2 * keys + 3 * values + 2 * mixer.value_heads) + 3 * mixer.key_dim * values
    queries, rank = mixer.heads * (mixer.plain_dim + mixer.rope_dim), mixer.query_rank
    return (
        (rank * (hidden + queries) if rank else hidden * queries)
        + hidden * (mixer.latent_rank + mixer.rope_dim + mixer.heads * mixer.value_dim)
        + mixer.latent_rank * mixer.heads * (mixer.plain_dim + mixer.value_dim)
    )


def _products_per_pair(mixer: Mixer) -> int:
    if isinstance(mixer, Attention):
        return 2 * mixer.heads * mixer.head_dim
    if isinstance(mixer, GatedDelta):
        return 0
    return mixer.heads * (mixer.plain_dim + mixer.rope_dim + mixer.value_dim)
