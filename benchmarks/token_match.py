"""The token match beside vectorised torch, and beside the memory's bandwidth."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from megatron_rl import token_match
from megatron_rl.ops.token_match import token_match_reference
from megatron_rl.runtime.device import claim_device, describe

SAMPLES, LONGEST, PROMPT = 4096, 8192, 128


def make_batches(dtype: torch.dtype, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Flat for the op, and padded for torch. One token in a thousand differs."""
    torch.manual_seed(0)
    lengths = torch.randint(PROMPT, LONGEST + 1, (SAMPLES,))
    valid = torch.arange(LONGEST) < lengths[:, None]
    a = torch.randint(50_000, (SAMPLES, LONGEST), dtype=dtype)
    b = a + (torch.rand(a.shape) < 1e-3)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    prompts = torch.full((SAMPLES,), PROMPT)
    flat = [a[valid], offsets, prompts, b[valid], offsets, prompts]
    return [t.to(device) for t in flat], [t.to(device) for t in (a * valid, b * valid, lengths)]


def padded_match(a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    """Torch at its best: padding is done beforehand, and all prompts have one length."""
    differs = a != b
    response = differs[:, PROMPT:].view(torch.uint8)
    found, first = response.max(dim=1)
    sizes = lengths - PROMPT
    matches = sizes - response.sum(dim=1, dtype=torch.int16)
    same_prompt = ~differs[:, :PROMPT].any(dim=1)
    return torch.stack([same_prompt, matches, sizes, torch.where(found > 0, first, -1)], dim=1)


def time_in_turns(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: median(values) for name, values in seconds.items()}


def measure(dtype: torch.dtype, device: torch.device, rounds: int) -> str:
    flat, padded = make_batches(dtype, device)
    for other in (padded_match(*padded), token_match_reference(*flat)):
        torch.testing.assert_close(token_match(*flat), other)
    size = flat[0].nbytes + flat[3].nbytes
    x, y, copy = (torch.ones(size // 8, device=device) for _ in range(3))
    seconds = time_in_turns(
        {
            "op": lambda: token_match(*flat),
            "padded": lambda: padded_match(*padded),
            "sum": lambda: x.sum() + y.sum(),
            "flat": lambda: token_match_reference(*flat),
            "copy": lambda: copy.copy_(x),
            "dot": lambda: x @ y,
        },
        rounds,
    )
    op, ceiling = seconds["op"], min(seconds[name] for name in ("sum", "copy", "dot"))
    best_torch = min(seconds["padded"], seconds["flat"])
    return (
        f"| {dtype} | {op * 1e3:.1f} | {size / op / 1e9:.0f} | {size / ceiling / 1e9:.0f} | "
        f"{ceiling / op:.0%} | {best_torch * 1e3:.1f} | {best_torch / op:.1f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, device = parser.parse_args().rounds, claim_device()
    print(f"{SAMPLES} samples of up to {LONGEST} tokens on {describe(device)}\n")
    print("| Tokens | Op, ms | Op, GB/s | Memory, GB/s | Share | Best torch, ms | Gain |")
    print("|---|---|---|---|---|---|---|")
    for dtype in (torch.int32, torch.int64):
        print(measure(dtype, device, rounds))


if __name__ == "__main__":
    main()
