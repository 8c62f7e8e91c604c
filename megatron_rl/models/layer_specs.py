"""The parts that a family describes its layers with. Sizes are those of the whole model."""

from dataclasses import dataclass

CLAMPED_GATE_SLOPE = 1.702  # gpt-oss's gate g opens by sigmoid(this * g).


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention. With a `window`, a token sees that many tokens, its own included."""

    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int  # RoPE turns this many of a head's first dimensions, which may be none.
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    norm_spans_heads: bool = False  # That norm takes all the heads as one vector.
    value_norm: bool = False  # Each head's value has an RMSNorm without a weight.
    values_from_keys: bool = False  # One projection gives both, before their norms and RoPE.
    scale: float | None = None  # Of the scores, where it is not 1 / sqrt(head_dim).
    local_rope: bool = False  # It takes the RoPE that the config has for "sliding_attention".
    gated: bool = False  # Each query comes with a sigmoid gate for its head's output.
    sinks: bool = False  # Each head has a learned logit that takes a share of its softmax.

    @property
    def kv_projections(self) -> int:
        return 1 if self.values_from_keys else 2


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Each head's key and value are expanded from one latent. All heads share a rotated key."""

    heads: int
    query_rank: int | None  # None: the queries are projected directly.
    latent_rank: int
    plain_dim: int  # The part of a query and of a key that RoPE leaves alone.
    rope_dim: int
    value_dim: int
    scale: float
    interleaved: bool  # RoPE pairs up neighbours, and not the two halves.
    bias: bool  # On the projections from and to the hidden states, but for direct queries.
    norm_epsilon: float


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """A recurrent layer, whose state is a matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    stored_by_head: bool  # The folder keeps each key head's input projections together.


@dataclass(frozen=True, kw_only=True)
class MLP:
    ffn_size: int
    bias: bool = False
    gelu: bool = False  # The gate takes GELU in its tanh form, and not SiLU.


@dataclass(frozen=True, kw_only=True)
class SharedExpert:
    """An MLP that every token goes through, beside its chosen experts."""

    ffn_size: int
    name: str
    gate: str | None = None  # The name of a vector whose sigmoid scales the output, if it has one.


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    ffn_size: int
    normalises: bool = True  # Whether the chosen experts' weights add up to 1, before `scale`.
    scale: float = 1.0
    sigmoid: bool = False  # The scores are sigmoids, and a frozen bias takes part in the choice.
    groups: tuple[int, int] | None = None  # The groups, and how many of them a token may use.
    shared: SharedExpert | None = None
    bias: bool = False  # In the router and in every expert.
    clamp: float | None = None  # Selects gpt-oss's activation, which clamps its inputs to this.
    gelu: bool = False  # As in `MLP`, and for the shared expert too.
    # Gemma 4's form. The router, the experts and the shared expert each have a norm before them,
    # and the last two one after them. Each expert's weight is multiplied by a learned scale.
    branch_norms: bool = False

    # Hugging Face's names for the block, its router, and an expert's gate, up and down.
    block: str = "mlp"  # Empty where its parts lie in the layer itself.
    router: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router_holds_bias: bool = True  # Otherwise the frozen bias is stored beside it.
    # The folder has all experts in one tensor, inputs first, with gate and up in turns.
    stored_transposed: bool = False
    always_fused: bool = False  # transformers loads the experts only from one tensor for all.

    @property
    def prefix(self) -> str:
        """How the names of the block's tensors start within the layer."""
        return f"{self.block}." if self.block else ""


Mixer = Attention | LatentAttention | GatedDelta


@dataclass(frozen=True)
class Layer:
    """A mixer lets tokens see earlier ones. It and the MLP each have an RMSNorm before them."""

    mixer: Mixer
    mlp: MLP | Experts
    post_norms: bool = False  # Each also has one after it, before the residual is added.
    scales_output: bool = False  # Its result, residual included, is multiplied by a frozen number.
