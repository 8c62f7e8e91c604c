"""The most that a device can compute and move in a second."""

import math
from dataclasses import dataclass

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by words in the card's name. The first match holds.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
    "L40S": 362,
    "B200": 2250,
    "GB200": 2500,
}


@dataclass(frozen=True)
class Ceilings:
    """Bandwidths are bytes a second, in one direction. One that is not known costs no time."""

    name: str
    flops: float  # Of dense bf16.
    memory_bandwidth: float
    link_bandwidth: float = math.inf  # To another GPU of the node.
    host_bandwidth: float = math.inf


@dataclass(frozen=True)
class Card:
    memory_gb: float  # In 2**30 bytes, where the makers' figure is not always.
    ceilings: Ceilings


def peak_of(name: str) -> float | None:
    """Takes a card's name as CUDA gives it. Returns its FLOP/s, if they are known."""
    words = f" {name.replace('-', ' ')} "
    return next((peak * 1e12 for card, peak in _PEAK_TFLOPS.items() if f" {card} " in words), None)


# NVIDIA's published figures. Those of the A100 and the H100 are for the SXM cards of 80 GB.
CARDS = {
    name: Card(memory_gb, Ceilings(name, _PEAK_TFLOPS[name] * 1e12, *bandwidths))
    for name, memory_gb, bandwidths in (
        ("A100", 80, (2.039e12, 300e9, 32e9)),
        ("H100", 80, (3.35e12, 450e9, 64e9)),
        ("H200", 140, (4.8e12, 450e9, 64e9)),
        ("B200", 179, (8e12, 900e9, 64e9)),
    )
}
DEFAULT_CARD = "H100"
