"""Refuses windows, sinks and latents that attention cannot honour."""

from torch import Tensor

from megatron_rl.errors import InputError


def check_variant(query: Tensor, window: int | None, sinks: Tensor | None) -> None:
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
