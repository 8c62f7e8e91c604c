"""torch's FlashAttention operators for packed sequences: their checks, and plain arithmetic."""

import warnings

import torch

from tests.support.pretend_gpu.state import off


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_inputs(query, key, value, *others):
    tensors = (query, key, value, *others)
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    _require(is_half, "FlashAttention only support fp16 and bf16 data type")
    _require(all(t.dtype == query.dtype for t in tensors), "inputs must have the same dtype")
    _require(all(t.dim() == 3 for t in tensors), "inputs must have shape [tokens, heads, size]")
    _require(
        all(t.stride(-1) == 1 for t in tensors), "Input tensor must have contiguous last dimension"
    )
    heads, size = query.shape[1:]
    _require(size <= 256, "FlashAttention only supports head dimension at most 256")
    _require(size % 8 == 0, "head_size must be a multiple of 8")
    _require(
        heads % key.shape[1] == 0,
        "Number of heads in key/value must divide number of heads in query",
    )
    _require(
        key.shape == value.shape and key.shape[2] == size,
        "key and value must have shape (total_k, num_heads_k, head_size)",
    )


def _lengths(offsets, longest, tensor):
    _require(offsets.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(offsets.is_contiguous(), "cu_seqlens must be contiguous")
    lengths = offsets.diff().tolist()
    _require(lengths, "batch size must be positive")
    # The real kernel does not check these two: it leaves rows unwritten, or reads out of bounds.
    _require(max(lengths) <= longest, "a sequence is longer than max_seqlen")
    _require(offsets[0] == 0 and offsets[-1] == len(tensor), "cu_seqlens must cover the tokens")
    return lengths


def _arguments(query, key, cu_q, cu_k, max_q, max_k, dropout, is_causal, options):
    """Returns the lengths, the scale and the window, as `blockwise_attention` takes them."""
    if dropout or not is_causal:
        raise NotImplementedError("the pretend FlashAttention is causal, and has no dropout")
    _require(cu_q.shape == cu_k.shape, "cu_seqlens_k must have shape (batch_size + 1)")
    lengths = list(zip(_lengths(cu_q, max_q, query), _lengths(cu_k, max_k, key), strict=True))
    scale, left = options.get("scale"), options.get("window_size_left")
    window = None if left is None or left < 0 else left + 1
    return lengths, query.shape[2] ** -0.5 if scale is None else scale, window


def _forward(query, key, value, *arguments, **options):
    from megatron_rl.ops import blockwise_attention

    _check_inputs(query, key, value)
    described = _arguments(query, key, *arguments[:6], options)
    out, log_totals = blockwise_attention.forward(query, key, value, *described)
    random_state = (query.new_zeros(2, dtype=torch.uint64), query.new_zeros((), dtype=torch.uint64))
    return out.to(query.dtype).contiguous(), log_totals, *random_state, query.new_zeros(0)


def _backward(d_out, query, key, value, out, log_totals, *arguments, **options):
    from megatron_rl.ops import blockwise_attention

    d_out, out = d_out.contiguous(), out.contiguous()  # As the real operator does.
    _check_inputs(query, key, value, out, d_out)
    _require(out.shape == d_out.shape == query.shape, "out and dout must have the query's shape")
    # The real kernel takes these on trust.
    _require(
        log_totals.dtype == torch.float32
        and log_totals.is_contiguous()
        and log_totals.shape == (query.shape[1], len(query)),
        "softmax_lse must be contiguous fp32 of shape (num_heads, total_q)",
    )
    if torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn("Flash Attention defaults to a non-deterministic algorithm.", stacklevel=2)
    described = _arguments(query, key, *arguments[:6], options)
    return blockwise_attention.backward(d_out, query, key, value, out, log_totals, *described)


def install():
    from torch.nn.attention import bias

    torch.library.impl("aten::_flash_attention_forward", "CPU", _forward)
    torch.library.impl("aten::_flash_attention_backward", "CPU", _backward)
    torch.backends.cuda.is_flash_attention_available = lambda: True
    # A dispatch mode breaks the constructor of this tensor subclass.
    bias.causal_lower_right = off()(bias.causal_lower_right)
