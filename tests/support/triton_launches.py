"""Compiles the launches that real models make, and prints what each kernel takes as JSON.

Run `python -m tests.support.triton_launches 90 qwen3` without `TRITON_INTERPRET`.
"""

import importlib
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import triton
import triton.language as tl

from megatron_rl.ops import triton as package
from megatron_rl.ops.delta_states import DeltaInputs, DeltaShape, LayerStates
from megatron_rl.ops.pages import SPAN_COLUMNS, LayerPages, Spans
from megatron_rl.ops.triton import (
    gated_delta,
    grouped_linear,
    invariant_linear,
    logit_blocks,
    paged_attention,
    rowwise,
)
from megatron_rl.ops.triton.experts import ExpertWeights, grouped_experts
from megatron_rl.ops.triton.gumbel_draw import gumbel_draw
from megatron_rl.ops.triton.launch import launch
from megatron_rl.ops.triton.permute import sum_rows
from megatron_rl.ops.triton.sampling_floor import sampling_floor
from tests.support.triton_compiler import compiling_for, describe


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_paged(query, key, value, window=None, sinks=None):
    tokens, kv_heads, dim = key.shape
    latent = value.shape[2] if value.shape[2] < dim else 0
    cache = paged_attention.allocate(9, kv_heads, dim, key.dtype, key.device, latent)
    pages = LayerPages(*cache, empty(2, dtype=torch.int64))
    table = empty(257, 512, dtype=torch.int32)
    spans = Spans(table, empty(min(tokens, 256), SPAN_COLUMNS, dtype=torch.int32))
    attention = paged_attention.decode if tokens <= 256 else paged_attention.prefill
    attention(query, key, value, pages, spans, dim**-0.5, window, sinks)


def launch_latents(tokens, heads, dtype=torch.bfloat16):
    key = empty(tokens, 1, 576, dtype=dtype)
    launch_paged(empty(tokens, heads, 576, dtype=dtype), key, key[..., :512])


def launch_attention(tokens, heads, kv_heads, dim, dtype=torch.bfloat16, window=None, sinks=None):
    fused = empty(tokens, heads + 2 * kv_heads, dim, dtype=dtype)
    query, key, value = fused.split([heads, kv_heads, kv_heads], dim=1)
    launch_paged(query, key, value, window, sinks)
    angles = empty(tokens, dim // 2, dtype=torch.float32)
    rowwise.rotate(query, angles, angles)
    rowwise.rotate(key, angles, angles)


def launch_rowwise(tokens, norm_widths, ffn, dtype=torch.bfloat16, offset=0.0):
    for width in norm_widths:
        x, weight = empty(tokens, width, dtype=dtype), empty(width, dtype=dtype)
        rowwise.rms_norm(x, weight, 1e-6, offset)
        rowwise.rms_norm_backward(x, weight, x, 1e-6, offset)
    x = empty(tokens, 2 * ffn, dtype=dtype)
    for gelu in (False, True):
        rowwise.swiglu_backward(x, rowwise.swiglu(x, gelu), gelu)


def launch_vocabulary(rows, vocabulary, dtype=torch.bfloat16):
    columns, terms = empty(rows, dtype=torch.int64), empty(rows, 4, dtype=torch.float32)
    block = empty(rows, min(vocabulary, 16384), dtype=dtype)
    logit_blocks.summarise_logits(block, columns, 1.0)
    logit_blocks.differentiate_logits(block, columns, terms, 1.0)
    logits = empty(rows, vocabulary, dtype=dtype)
    floors = sampling_floor(logits, 0.7, 20, 0.95)
    for temperature in (0, 0.7):
        gumbel_draw(logits, empty(rows, 2, dtype=torch.int32), floors, 0, temperature)


def launch_experts(
    tokens, hidden, ffn, experts, k, dtype=torch.bfloat16, clamp=None, rank=0, gelu=False
):
    gate_up, down = empty(2 * ffn, hidden, dtype=dtype), empty(hidden, ffn, dtype=dtype)
    biases = [[empty(len(w), dtype=dtype)] * experts if clamp else None for w in (gate_up, down)]
    factors = [
        [(empty(r, w.shape[1], dtype=dtype), empty(len(w), r, dtype=dtype))] * experts
        if r
        else None
        for w, r in ((gate_up, 2 * rank), (down, rank))
    ]
    weights = ExpertWeights([gate_up] * experts, [down] * experts, *biases, clamp, *factors, gelu)
    routing = empty(tokens, k, dtype=torch.int64), empty(tokens, k, dtype=torch.float32)
    grouped_experts(empty(tokens, hidden, dtype=dtype), *routing, weights, 0)


def launch_grouped_linear(
    rows, inputs, outputs, groups, dtype=torch.bfloat16, total=torch.float32, offset=0
):
    """An `offset` leaves the totals unaligned, as Megatron's buffer of gradients may."""
    x, y = empty(rows, inputs, dtype=dtype), empty(rows, outputs, dtype=dtype)
    weights = [empty(outputs, inputs, dtype=dtype)] * groups
    totals = [empty(offset + outputs * inputs, dtype=total)[offset:]] * groups
    bounds = empty(groups + 1, dtype=torch.int64)
    with patch.object(grouped_linear, "to_device", lambda array, _: torch.from_numpy(array)):
        grouped_linear.product(y, x, weights, bounds, transposed=True)
        grouped_linear.product(x, y, weights, bounds, transposed=False)
        grouped_linear.add_outer_products(totals, y, x, bounds)


def launch_trained_experts(tokens, hidden, ffn, experts, k):
    for inputs, outputs in ((hidden, 2 * ffn), (ffn, hidden)):
        launch_grouped_linear(tokens * k, inputs, outputs, experts)
    sum_rows(empty(tokens * k, hidden), empty(tokens, k, dtype=torch.int64))


def launch_gated_delta(rows, shape):
    gates, numbers = (
        empty(rows, shape.value_heads, dtype=torch.float32),
        empty(rows, dtype=torch.int32),
    )
    mixed, taps = empty(rows, shape.channels), empty(shape.channels, shape.conv_width)
    states = LayerStates(None, None, empty(2, dtype=torch.int64))
    gated_delta.advance(DeltaInputs(mixed, gates, gates, taps, shape), states, *[numbers] * 3)


def launch_products(tokens, *shapes, dtype=torch.bfloat16):
    """Each shape is of a weight. A router's results are in fp32."""
    for outputs, inputs in shapes:
        x, weight = empty(tokens, 1, inputs), empty(1, outputs, inputs)
        invariant_linear.by_head(x, weight, dtype)


def launch_absorption(tokens, heads):
    to_keys, to_values = empty(heads, 256, 512).split(128, dim=1)
    invariant_linear.by_head(empty(tokens, heads, 192)[..., :128], to_keys.mT, torch.bfloat16)
    invariant_linear.by_head(empty(tokens, heads, 512), to_values, torch.bfloat16)


def launch_qwen3(tokens):
    """Launches every kernel, at the shapes of Qwen3-8B and Qwen3-30B-A3B.

    Qwen3.5-35B-A3B adds its heads of size 256 and its gated delta layer.
    """
    for heads in ((32, 8, 128), (32, 4, 128), (16, 2, 256)):
        launch_attention(tokens, *heads)
    launch_rowwise(tokens, (4096, 2048, 128), 12288)
    launch_vocabulary(tokens, 151936)
    launch_products(tokens, (4096, 12288), (151936, 4096))
    launch_experts(tokens, 2048, 768, 128, 8)
    launch_trained_experts(tokens, 2048, 768, 128, 8)
    launch_gated_delta(tokens, DeltaShape(16, 32, 128, 128, 4))


def launch_others(tokens):
    """Launches at the shapes of gpt-oss-20b, DeepSeek-V3, Moonlight and Qwen3.5-35B-A3B."""
    for window in (None, 128):
        launch_attention(tokens, 64, 8, 64, window=window, sinks=empty(64))
    launch_attention(tokens, 32, 8, 128, window=4096)  # Mistral-7B.
    launch_attention(tokens, 4, 1, 256, window=512)  # Gemma 3 1B.
    launch_attention(tokens, 48, 8, 128)  # MiniMax-M2.
    launch_latents(tokens, 20)  # GLM-4.7-Flash.
    launch_rowwise(tokens, (2880, 6144), 2880)
    launch_experts(tokens, 2880, 2880, 32, 4, clamp=7.0)
    launch_attention(tokens, 16, 8, 256, window=1024)  # Gemma 4 26B-A4B.
    launch_experts(tokens, 2816, 704, 128, 8, gelu=True)
    launch_vocabulary(tokens, 262144, torch.float32)  # Its cap leaves the logits in fp32.

    for heads in (128, 16):  # DeepSeek-V3 has 16 at TP 8, as Moonlight has at TP 1.
        launch_latents(tokens, heads)
        launch_absorption(tokens, heads)
    launch_products(tokens, (256, 7168), (32, 2880), dtype=torch.float32)
    launch_rowwise(tokens, (7168, 1536, 512), 18432)
    launch_experts(tokens, 7168, 2048, 32, 8)
    launch_experts(tokens, 2048, 1408, 64, 6)

    launch_rowwise(tokens, (2048, 256), 512, offset=1.0)
    launch_experts(tokens, 2048, 512, 256, 8)
    for rank in (7, 32, 64):  # With adapters.
        launch_experts(tokens, 2048, 512, 256, 8, rank=rank)
        launch_grouped_linear(tokens, 2048, rank, 256)
        launch_grouped_linear(tokens, rank, 1024, 256)

    launch_trained_experts(tokens, 2880, 2880, 32, 4)
    launch_trained_experts(tokens, 7168, 2048, 32, 8)
    launch_grouped_linear(tokens, 1, 5760, 32)  # Biases.
    for options in ({"dtype": torch.float32}, {"total": torch.bfloat16}, {"offset": 1}):
        launch_grouped_linear(tokens, 1408, 2048, 64, **options)
    sum_rows(empty(tokens, 1, dtype=torch.float32), empty(tokens, 1, dtype=torch.int64))  # Shares.


MODELS = {"qwen3": launch_qwen3, "others": launch_others}


def launched_kernels():
    """Returns the names that the package's source passes to `launch`."""
    modules = (f"{package.__name__}.{m.name}" for m in pkgutil.iter_modules(package.__path__))
    sources = (Path(importlib.import_module(name).__file__).read_text() for name in modules)
    return sorted(set(re.findall(r"(?<!def )\blaunch\(\s*(\w+)", "".join(sources))))


@triton.jit
def planted_spill(x, SIZE: tl.constexpr):
    """Keeps more values than one warp has registers."""
    values = tl.load(x + tl.arange(0, SIZE))
    tl.store(x + tl.arange(0, SIZE), values / tl.sum(values))


def main(architecture, launch_models):
    with compiling_for(architecture) as compiled:
        for tokens in (1, 256, 8192):
            launch_models(tokens)
        count = len(compiled)
        for tokens in (3, 250, 5001):
            launch_models(tokens)
        recompiled = [binary.name for binary in compiled[count:]]
        launch(planted_spill, (1,), empty(1, dtype=torch.float32), SIZE=16384, num_warps=1)
    *kernels, planted = map(describe, compiled)
    report = {"kernels": kernels, "planted": planted, "recompiled": recompiled}
    print(json.dumps(report | {"launched": launched_kernels()}))


if __name__ == "__main__":
    main(int(sys.argv[1]), MODELS[sys.argv[2]])
