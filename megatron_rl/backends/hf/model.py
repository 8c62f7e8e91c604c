"""Loads a transformers model, and scores micro-batches with it."""

from collections.abc import Mapping
from copy import deepcopy
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from megatron_rl.batch.packing import MicroBatch
from megatron_rl.checkpoint.dcp_io import read_tensors
from megatron_rl.errors import InputError
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.slices import Slice, read_whole
from megatron_rl.runtime.device import current_device
from megatron_rl.util.text import excerpt

_ADAPTER = ".lora_"  # In the names of the parameters that PEFT adds.


def load_model(source: ModelSource, dtype: torch.dtype, checkpoint: Path | None = None) -> Any:
    """Always in evaluation mode: dropout would set the trainer against the generator."""
    options = {"dtype": dtype, "trust_remote_code": False}
    if checkpoint:
        model = AutoModelForCausalLM.from_config(source.config, **options)
        read_tensors(lasting_tensors(model), checkpoint)
        return model.to(current_device()).eval()
    stored = source.stored_tensors()
    try:
        if source.quantization:
            model, report = _dequantized(source.config, stored, dtype)
        else:
            model, report = AutoModelForCausalLM.from_pretrained(
                source.folder,
                config=deepcopy(source.config),
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot load {source.name}: {excerpt(error, 300)}") from None
    # transformers would fill these with random numbers.
    for name in sorted(report["missing_keys"]):
        raise InputError(f"{source.name} lacks the tensor {name}")
    model.to(current_device()).eval()
    _check_causal(model, source.name)
    return model


def _dequantized(config: Any, stored: Mapping[str, Slice], dtype: torch.dtype) -> Any:
    """Given the folder, transformers would keep the weights quantized, and they would not train."""
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=False)
    tensors = {name: read_whole(own, dtype) for name, own in stored.items()}
    return type(empty).from_pretrained(
        None, config=empty.config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )


def lasting_tensors(model: Any) -> dict[str, Tensor]:
    """Parameters and persistent buffers, such as a router's bias, each under one name."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in model.state_dict().items() if name in own}


def changing_tensors(model: Any) -> dict[str, Tensor]:
    """Returns the tensors that training changes. With an adapter, those are the adapter's alone."""
    lasting = lasting_tensors(model)
    return {name: tensor for name, tensor in lasting.items() if _ADAPTER in name} or lasting


def text_parameters(model: Any) -> set[Tensor]:
    """Returns the parameters that text passes through, without those for images or sound."""
    if model.config.get_text_config() is model.config:
        return set(model.parameters())
    return {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}


def fingerprint(model: Any) -> str:
    """Returns a digest of the weights, without any adapter's."""
    digest = xxhash.xxh3_64()
    for name, parameter in model.named_parameters():
        if _ADAPTER not in name:
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


@torch.no_grad()
def _check_causal(model: Any, name: str) -> None:
    """transformers also loads encoders as causal LMs, which would train on the answer."""
    logits = model(torch.tensor([[1, 2, 3], [1, 4, 5]], device=model.device)).logits[:, 0].float()
    if (logits[0] - logits[1]).abs().max() > 4 * torch.finfo(
        model.dtype
    ).eps * logits.abs().max() + 1e-4:
        raise InputError(f"{name} is not a causal LM: its first token sees the later ones")


def score(model: Any, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities and entropy. Each segment is a padded row, behind its prefix."""
    lengths = [segment.length for segment in batch.segments]
    starts = [0, *accumulate(lengths)]
    inputs = batch.tokens.split(lengths)
    segment_of = torch.bucketize(batch.rows, batch.rows.new_tensor(starts[1:]), right=True)
    used, row_of = segment_of.unique(return_inverse=True)
    rows = [
        inputs[place]
        if (prefix := batch.segments[place].prefix) is None
        else torch.cat([inputs[prefix], inputs[place]])
        for place in used.tolist() or [0]
    ]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    logits = model(
        pad_sequence(rows, batch_first=True), attention_mask=mask, use_cache=False
    ).logits
    chosen = logits[
        row_of, batch.positions[batch.rows], : model.config.get_text_config().vocab_size
    ]
    log_probs = (chosen.float() / batch.temperature).log_softmax(dim=1)
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(dim=1)
    return log_probs.gather(1, batch.targets[:, None])[:, 0], entropy
