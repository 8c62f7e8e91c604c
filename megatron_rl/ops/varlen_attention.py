"""Causal attention for runs of queries of any lengths, in torch. On a GPU it is one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from megatron_rl.errors import InputError
from megatron_rl.ops import blockwise_attention


class Softmax(NamedTuple):
    """How a layer weighs its keys. These are the last arguments of every attention op."""

    scale: float
    window: int | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class Runs:
    """Each run of queries has its own list of keys, whose last ones are the queries' own."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_places: Tensor
    offsets: Tensor  # int32 [2, runs + 1]: of the queries, and in `key_places`.

    @classmethod
    @torch.inference_mode(False)  # They may be kept, and used again in training.
    def of(cls, lengths: Sequence[int], keys: Sequence[np.ndarray], device: torch.device) -> "Runs":
        sizes = list(lengths), list(map(len, keys))
        offsets = [[0, *accumulate(values)] for values in sizes]
        places = torch.as_tensor(np.concatenate(keys), device=device)
        return cls(*sizes, places, torch.tensor(offsets, dtype=torch.int32, device=device))


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    runs: Runs,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` and the result are [tokens, heads, dim]; `key` and `value` may have fewer heads.

    With a `window`, a query sees only so many keys, its own included. Each of `sinks` [heads] is
    one more logit in its head's softmax, and has no value.
    """
    check_variant(query, window, sinks)
    listed = [_IndexSelect.apply(tensor, runs.key_places) for tensor in (key, value)]
    sources = {_address(copy): t.detach() for copy, t in zip(listed, (key, value), strict=True)}

    # Backward lists them anew, so a shared prompt is held once and not once a sample.
    def pack(tensor: Tensor) -> Any:
        source = sources.get(_address(tensor))
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach() if source is None else (source, view)

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return saved[0].index_select(0, runs.key_places).as_strided(*saved[1])

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        has_flash = _has_flash(query)
        # Without FlashAttention, torch would keep each run's whole matrix of weights on a GPU.
        if window is not None or sinks is not None or not (has_flash or query.is_cpu):
            passes = (_FlashPasses if has_flash else _BlockwisePasses)(runs, scale, window)
            return _AttentionWithSinks.apply(passes, query.contiguous(), *listed, sinks)
        attend = flash_attention if has_flash else _run_by_run
        return attend(query, listed[0], listed[1], runs, scale)


class _IndexSelect(torch.autograd.Function):
    """`index_select`, whose backward would sum a shared prompt's gradients in bf16."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, places: Tensor) -> Tensor:
        ctx.shape, ctx.places = tensor.shape, places
        return tensor.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        sums = d_out.new_zeros(ctx.shape, dtype=torch.float32)
        if d_out.is_cpu:  # Each device's choice is the one that sums in a fixed order.
            sums.index_add_(0, ctx.places, d_out.float())
        else:
            sums.index_put_((ctx.places,), d_out.float(), accumulate=True)
        return sums.to(d_out.dtype), None


def flash_attention(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float) -> Tensor:
    return _FlashPasses(runs, scale, None).forward(query.contiguous(), key, value)[0]


class _FlashPasses:
    """The kernels behind `torch.nn.attention.varlen`, whose own arguments vary by release."""

    def __init__(self, runs: Runs, scale: float, window: int | None) -> None:
        longest = max(runs.query_lengths), max(runs.key_lengths)
        no_dropout, is_causal = 0.0, True
        self._arguments = (*runs.offsets, *longest, no_dropout, is_causal)
        # Without the right edge, runs of one query each would get their totals in another order.
        self._options = {"scale": scale, "window_size_right": 0}
        if window is not None:
            self._options["window_size_left"] = window - 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        debugs = False
        out, log_totals, *self._dropout_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._arguments, debugs, **self._options
        )
        return out, log_totals

    def backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.aten._flash_attention_backward(
            *tensors, *self._arguments, *self._dropout_state, **self._options
        )


class _BlockwisePasses:
    def __init__(self, runs: Runs, scale: float, window: int | None) -> None:
        lengths = list(zip(runs.query_lengths, runs.key_lengths, strict=True))
        options: dict[str, Any] = {"lengths": lengths, "scale": scale, "window": window}
        self.forward = partial(blockwise_attention.forward, **options)
        self.backward = partial(blockwise_attention.backward, **options)


class _AttentionWithSinks(torch.autograd.Function):
    """Adds the sinks, if there are any, to passes that know nothing of them.

    A backward pass rebuilds the softmax from the result and the totals. Given those that count the
    sinks, its gradients are exact.
    """

    @staticmethod
    def forward(
        ctx: Any, passes: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        out, log_totals = passes.forward(query, key, value)
        out, log_totals = blockwise_attention.add_sinks(out, log_totals, sinks)
        out = out.to(query.dtype)
        ctx.passes = passes
        ctx.save_for_backward(query, key, value, out, log_totals, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, log_totals, sinks = ctx.saved_tensors
        grads = ctx.passes.backward(d_out, *inputs, out, log_totals)
        if sinks is None:
            return None, *grads, None
        means = (out.to(log_totals.dtype) * d_out).sum(dim=2).t()
        d_sinks = -((sinks[:, None] - log_totals).exp() * means).sum(dim=1)
        return None, *grads, d_sinks.to(sinks.dtype)


def _run_by_run(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float) -> Tensor:
    outputs = [
        scaled_dot_product_attention(
            q, k, v, causal_lower_right(q.shape[2], k.shape[2]), scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
        for q, k, v in zip(
            _heads_first(query, runs.query_lengths),
            _heads_first(key, runs.key_lengths),
            _heads_first(value, runs.key_lengths),
            strict=True,
        )
    ]
    return torch.cat(outputs)


def _heads_first(tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return tensor.transpose(0, 1)[None].split(lengths, dim=2)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_flash(query: Tensor) -> bool:
    if not (query.is_cuda and query.dtype == torch.bfloat16):
        return False
    # Some cards lack the backward pass for the sizes between these two.
    fits = query.shape[-1] % 8 == 0 and (query.shape[-1] <= 192 or query.shape[-1] == 256)
    is_built = torch.backends.cuda.is_flash_attention_available()
    return fits and is_built and torch.cuda.get_device_capability(query.device) >= (8, 0)


def check_variant(query: Tensor, window: int | None, sinks: Tensor | None) -> None:
    """Refuses a window or sinks that attention cannot honour."""
    if window is not None and window < 1:
        raise InputError(f"a window of {window} tokens leaves a query nothing to see")
    if sinks is not None and sinks.shape != query.shape[1:2]:
        heads, shape = query.shape[1], tuple(sinks.shape)
        raise InputError(f"{heads} heads need one sink each, not the shape {shape}")


def check_paged_variant(
    query: Tensor, value: Tensor, window: int | None, sinks: Tensor | None
) -> None:
    check_variant(query, window, sinks)
    is_latent = value.shape[2] < query.shape[2]
    if is_latent and (value.shape[1] > 1 or window is not None or sinks is not None):
        raise InputError("attention over latents takes one KV head, no window and no sinks")
