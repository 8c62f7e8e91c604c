"""The bytes that one token takes on one rank, in each kind of layer."""

from dataclasses import dataclass
from typing import NamedTuple

from megatron_rl.models.layer_specs import (
    MLP,
    Attention,
    Experts,
    GatedDelta,
    LatentAttention,
    Layer,
)
from megatron_rl.ops.chunked_delta import CHUNK
from megatron_rl.ops.selector import WIDEST_GPU_HEAD

_FP32, _INDEX = 4, 8
_SMS = 132  # Of an H100.


class TokenBytes(NamedTuple):
    kept: float  # Saved for backward.
    passing: float  # Made on the way, and freed at once.
    recomputed: float = 0  # Not saved, as selective recompute makes it again in backward.


@dataclass(frozen=True)
class Sharding:
    """How a rank runs its layers. A token is one of those that its CP rank has."""

    hidden: int
    width: int  # The bytes of a number.
    tp: int = 1
    sp: int = 1  # The ranks that share out the tokens between the layers' products.
    cp: int = 1
    uses_flash: bool = False
    recomputed: tuple[str, ...] = ()  # The modules of selective recompute.

    @property
    def hidden_bytes(self) -> float:
        return self.hidden * self.width / self.sp


def layer_blocks(layer: Layer, on: Sharding) -> tuple[TokenBytes, TokenBytes]:
    """Returns the mixer's and the MLP's, each with its norm and its output."""
    match layer.mixer:
        case Attention():
            mixer = _attention(layer.mixer, on)
        case LatentAttention():
            mixer = _latent_attention(layer.mixer, on)
        case GatedDelta():
            mixer = _gated_delta(layer.mixer, on)
    mlp = _experts(layer.mlp, on) if isinstance(layer.mlp, Experts) else _mlp(layer.mlp, on)
    return _with_norms(mixer, layer, on), _with_norms(mlp, layer, on)


def kept_bytes(layer: Layer, on: Sharding) -> float:
    return sum(block.kept for block in layer_blocks(layer, on))


def backward_bytes(layer: Layer, on: Sharding) -> float:
    """Backward frees a saved tensor for each gradient, so it adds only what forward let pass."""
    return max(block.passing + block.recomputed for block in layer_blocks(layer, on))


def inference_bytes(layer: Layer, on: Sharding) -> float:
    """Without gradients, one block's tensors are gone before the next block starts."""
    return max(map(sum, layer_blocks(layer, on)))


def all_bytes(layer: Layer, on: Sharding) -> float:
    return sum(map(sum, layer_blocks(layer, on)))


def listed_key_bytes(layer: Layer, on: Sharding, *, in_backward: bool) -> float:
    """Returns what a GPU's attention takes for each key that it lists, while it runs."""
    heads, kv_heads, size = _flash_heads(layer, on)
    # Backward makes the gradients for each query head, before it sums those of a KV head.
    copies = 2 * kv_heads + heads * (heads > kv_heads) if in_backward else kv_heads
    return 2 * copies * size * on.width


def query_sum_bytes(layer: Layer, on: Sharding, runs: int, *, is_deterministic: bool) -> float:
    """FlashAttention sums a query's gradient in fp32. For a fixed order, no two SMs share a sum."""
    heads, _, size = _flash_heads(layer, on)
    copies = -(-_SMS // (runs * heads)) if is_deterministic and heads else 1
    if size > WIDEST_GPU_HEAD:  # torch has the queries, the result and both gradients in fp32.
        copies = 4
    return copies * heads * size * _FP32


def _flash_heads(layer: Layer, on: Sharding) -> tuple[int, int, int]:
    """Returns this rank's heads and KV heads, and their size."""
    match spec := layer.mixer:
        case Attention() if on.uses_flash:
            return spec.heads // on.tp, max(spec.kv_heads // on.tp, 1), spec.head_dim
        case LatentAttention() if on.uses_flash:
            heads = spec.heads // on.tp
            return heads, heads, max(spec.plain_dim + spec.rope_dim, spec.value_dim)
    return 0, 0, 0


def _with_norms(block: TokenBytes, layer: Layer, on: Sharding) -> TokenBytes:
    """A norm keeps its input, and the product after the first keeps that one's output."""
    kept = on.hidden_bytes * ((1 if "layernorm" in on.recomputed else 2) + layer.post_norms)
    return block._replace(kept=block.kept + kept, passing=block.passing + on.hidden * on.width)


def _attention(spec: Attention, on: Sharding) -> TokenBytes:
    heads = spec.heads // on.tp
    query, key = heads * spec.head_dim, max(spec.kv_heads // on.tp, 1) * spec.head_dim
    projected = query * (1 + spec.gated) + spec.kv_projections * key
    # The queries, the result, and the norms' inputs.
    kept = 2 * query + spec.qk_norm * (query + key) + spec.value_norm * key
    if "core_attn" in on.recomputed or (on.uses_flash and on.cp == 1):
        kept += projected + key  # The values are then a view, which keeps the whole projection.
    else:
        kept += 2 * key * on.cp  # Every CP rank has all the keys and values.
    gate = query * (on.width + _FP32) if spec.gated else 0
    if spec.norm_spans_heads and on.tp > 1:  # That norm then keeps two copies in fp32.
        kept += (query + key) * (2 * _FP32 // on.width - 1)
    passing = projected + query + key  # RoPE and the kernel copy what they are given.
    return TokenBytes(kept * on.width + heads * _FP32 + gate, passing * on.width)


def _latent_attention(spec: LatentAttention, on: Sharding) -> TokenBytes:
    heads, size = spec.heads // on.tp, max(spec.plain_dim + spec.rope_dim, spec.value_dim)
    latents = 2 * ((spec.query_rank or 0) + spec.latent_rank) / on.sp
    # Queries, keys and values are padded to one size, and so is FlashAttention's own result.
    kept = latents + heads * (size * (1 + 2 * on.cp + on.uses_flash) + spec.value_dim)
    return TokenBytes(kept * on.width + heads * _FP32, 3 * heads * size * on.width)


def _gated_delta(spec: GatedDelta, on: Sharding) -> TokenBytes:
    """It counts the rule in torch. The `fla` library's kernel keeps less."""
    key_heads, heads = spec.key_heads // on.tp, spec.value_heads // on.tp
    keys, values = key_heads * spec.key_dim, heads * spec.value_dim
    channels = 2 * keys + values
    # The convolution keeps its input, its sum and its result, all in fp32.
    convolution = 3 * channels
    # Within a chunk, the rule has matrices from token to token, and a state for each chunk.
    matrices = CHUNK * (2 * key_heads + 7 * heads) + values * spec.key_dim / CHUNK
    vectors = 4 * keys + 3 * heads * spec.key_dim + 6 * values
    core = (convolution + matrices + vectors) * _FP32 + heads * CHUNK  # The last is a mask.
    gated_output, passing = 5 * values * on.width, (channels + values) * on.width
    if "core_attn" in on.recomputed:
        return TokenBytes(gated_output + channels * on.width, passing, core)
    return TokenBytes(gated_output + core, passing + channels * _FP32)


def _mlp(spec: MLP, on: Sharding) -> TokenBytes:
    """SwiGLU keeps the gate and the value, and the second product keeps SwiGLU's result."""
    inner = 3 * spec.ffn_size // on.tp * on.width
    return TokenBytes(0, 0, inner) if "mlp" in on.recomputed else TokenBytes(inner, 0)


def _experts(spec: Experts, on: Sharding) -> TokenBytes:
    """A rank's experts are taken to get as many tokens as that rank sends to experts."""
    # An expert also keeps its result before the router's weight. A clamp keeps four rows more.
    inner = spec.ffn_size * (8 if spec.clamp else 4)
    # Each choice has its share, its expert's number twice, and its place before and after the sort.
    routed = spec.top_k * ((on.hidden + inner) * on.width + 4 * _INDEX + _FP32)
    router = spec.count * _FP32 * (3 if spec.sigmoid else 2)
    kept = (routed + router) / on.sp
    if shared := spec.shared:
        kept += 3 * shared.ffn_size // on.tp * on.width + on.hidden_bytes * bool(shared.gate)
    if spec.branch_norms:  # The shared expert's input and output, and the experts' output.
        kept += 3 * on.hidden_bytes + spec.count * _FP32 / on.sp
    # A token's copies are sorted, sent and sorted again, on their way there and on their way back.
    return TokenBytes(kept, 3 * spec.top_k * on.hidden_bytes)
