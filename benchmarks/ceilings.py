"""The most arithmetic and memory traffic that this device does in a second."""

from collections.abc import Callable

import torch

from benchmarks.workload import native_dtype, synchronised_time
from megatron_rl.runtime.device import current_device


def best_flops(side: int | None = None) -> float:
    """On a CPU it is the better of torch's product and oneDNN's with a packed weight."""
    device = current_device()
    side = side or (2048 if device.type == "cpu" else 8192)
    matrix = torch.randn(side, side, device=device).to(native_dtype())
    products = [lambda: matrix @ matrix.t()]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix, side)
        linear = torch.ops.mkldnn._linear_pointwise.default
        products.append(lambda: linear(matrix, packed, None, "none", [], ""))
    return max(_best_rate(product, 2 * side**3) for product in products)


def best_bandwidth(numbers: int | None = None) -> float:
    """Returns the bytes that a sum reads in a second."""
    device = current_device()
    block = torch.ones(numbers or (2**27 if device.type == "cpu" else 2**30), device=device)
    return _best_rate(block.sum, block.nbytes)


def _best_rate(action: Callable[[], object], amount: float) -> float:
    rates = []
    for _ in range(10):
        start = synchronised_time()
        action()
        rates.append(amount / (synchronised_time() - start))
    return max(rates)
