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

from megatron_rl.algorithms.columns import ENTROPY, KEPT_LOG_PROB, LISTED_LOG_PROBS, LOG_PROB, VALUE
from megatron_rl.backends.hf.images import padded, showing, with_tower
from megatron_rl.batch.packing import MicroBatch
from megatron_rl.checkpoint.dcp_io import read_metadata, read_tensors
from megatron_rl.errors import InputError
from megatron_rl.models.causal_lm import auto_class, with_trained_parts
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.slices import Slice, read_whole
from megatron_rl.models.value_head import MODULE, STORED, initial_head
from megatron_rl.models.vision.tower import Tower
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.record import KEPT_FLOOR, TOP_TOKENS
from megatron_rl.runtime.device import current_device
from megatron_rl.util.text import excerpt

_ADAPTER = ".lora_"  # In the names of the parameters that PEFT adds.


def load_model(source: ModelSource, dtype: torch.dtype, checkpoint: Path | None = None) -> Any:
    """Always in evaluation mode: dropout would set the trainer against the generator."""
    if checkpoint:
        model = _with_random_weights(source, dtype)
        read_tensors(lasting_tensors(model), checkpoint)
        return with_tower(model.to(current_device()).eval(), source, checkpoint)
    model, missing = _pretrained(source, dtype)
    _check_complete(missing, source)
    _check_causal(model, source.name)
    return with_tower(model, source, None)


def load_critic(source: ModelSource, dtype: torch.dtype, checkpoint: Path | None) -> Any:
    """Returns a model with a value head, whose output layer is unused and may be random."""
    if checkpoint:
        model = add_value_head(_with_random_weights(source, dtype))
        stored, unused = read_metadata(checkpoint).state_dict_metadata, _output_names(model)
        wanted = {n: t for n, t in lasting_tensors(model).items() if n not in unused}
        read_tensors(
            {n: t for n, t in wanted.items() if n in stored or MODULE not in n}, checkpoint
        )
        return with_tower(model.to(current_device()).eval(), source, checkpoint)
    model, missing = _pretrained(source, dtype)
    _check_causal(model, source.name)  # First, as an encoder also lacks the layers of a decoder.
    _check_complete(missing - _output_names(model), source)
    head = add_value_head(model).get_submodule(MODULE)
    initial = initial_head(source, head.in_features)
    head.load_state_dict({name.removeprefix(STORED): own for name, own in initial.items()})
    return with_tower(model, source, None)


def add_value_head(model: Any) -> Any:
    width = model.get_output_embeddings().weight.shape[1]
    head = torch.nn.utils.skip_init(torch.nn.Linear, width, 1, device=model.device)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    model.add_module(MODULE, head)
    return model


def _output_names(model: Any) -> set[str]:
    """Returns the names of the tensors that only the output layer has."""
    layer, embedding = model.get_output_embeddings(), model.get_input_embeddings().weight
    own = set(layer.parameters()) - {embedding}
    return {name for name, parameter in model.named_parameters() if parameter in own}


def _with_random_weights(source: ModelSource, dtype: torch.dtype) -> Any:
    model = auto_class(source).from_config(source.config, dtype=dtype, trust_remote_code=False)
    return with_trained_parts(model, source.with_frozen_tower)


def _pretrained(source: ModelSource, dtype: torch.dtype) -> tuple[Any, set[str]]:
    """Also returns the names of the tensors that the folder lacks."""
    stored = source.stored_tensors()
    try:
        if source.quantization:
            model, report = _dequantized(source, stored, dtype)
        else:
            model, report = auto_class(source).from_pretrained(
                source.folder,
                config=deepcopy(source.config),
                use_safetensors=True,
                output_loading_info=True,
                dtype=dtype,
                trust_remote_code=False,
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot load {source.name}: {excerpt(error, 300)}") from None
    model = with_trained_parts(model, source.with_frozen_tower)
    return model.to(current_device()).eval(), set(report["missing_keys"])


def _check_complete(missing: set[str], source: ModelSource) -> None:
    """transformers has filled what is missing with random numbers."""
    for name in sorted(missing):
        raise InputError(f"{source.name} lacks the tensor {name}")


def _dequantized(source: ModelSource, stored: Mapping[str, Slice], dtype: torch.dtype) -> Any:
    """Given the folder, transformers would keep the weights quantized, and they would not train."""
    with torch.device("meta"):
        empty = auto_class(source).from_config(deepcopy(source.config), trust_remote_code=False)
    tensors = {name: read_whole(own, dtype) for name, own in stored.items()}
    return type(empty).from_pretrained(
        None, config=empty.config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )


def lasting_tensors(model: Any) -> dict[str, Tensor]:
    """Parameters and persistent buffers, such as a router's bias, each under one name."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in model.state_dict().items() if name in own}


def changing_tensors(model: Any) -> dict[str, Tensor]:
    """Returns what training changes. With an adapter: its own, and a value head."""
    lasting = lasting_tensors(model)
    if not any(_ADAPTER in name for name in lasting):
        return lasting
    return {n: tensor for n, tensor in lasting.items() if _ADAPTER in n or n.startswith(MODULE)}


def text_parameters(model: Any) -> set[Tensor]:
    """Returns the parameters that text passes through, and those of a tower that trains."""
    if model.config.get_text_config() is model.config or hasattr(model, "tower"):
        return set(model.parameters())
    head = getattr(model, MODULE, None) or model.get_output_embeddings()
    return {*model.get_decoder().parameters(), *head.parameters()}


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


def score(model: Any, batch: MicroBatch, tower: Tower | None = None) -> dict[str, Tensor]:
    """Returns the trained tokens' outputs. Each segment is a padded row, behind its prefix."""
    lengths = [segment.length for segment in batch.segments]
    starts = [0, *accumulate(lengths)]
    inputs = batch.tokens.split(lengths)
    segment_of = torch.bucketize(batch.rows, batch.rows.new_tensor(starts[1:]), right=True)
    used, row_of = segment_of.unique(return_inverse=True)
    paths = [
        [place] if (prefix := batch.segments[place].prefix) is None else [prefix, place]
        for place in used.tolist() or [0]
    ]
    rows = [torch.cat([inputs[place] for place in path]) for path in paths]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    given = {"input_ids": pad_sequence(rows, batch_first=True), "attention_mask": mask}
    places, tower = (row_of, batch.positions[batch.rows]), tower or getattr(model, "tower", None)
    spans = [[range(starts[place], starts[place + 1]) for place in path] for path in paths]
    with showing(model, tower, batch.images and padded(batch.images, spans, mask.shape[1])):
        if head := getattr(model, MODULE, None):
            hidden = model.base_model(**given, use_cache=False)[0]
            return {VALUE: head(hidden[places].float())[:, 0]}
        logits = model(**given, use_cache=False).logits[places]
    size = model.config.get_text_config().vocab_size
    vocabulary = VocabShard(0, size, banned=tower.vision.placeholders if tower else ())
    return _log_probs(vocabulary.without_banned(logits[:, :size].float(), 0), batch)


def _log_probs(logits: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
    log_probs, targets = (logits / batch.temperature).log_softmax(dim=1), batch.targets[:, None]
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(dim=1)
    outputs = {LOG_PROB: log_probs.gather(1, targets)[:, 0], ENTROPY: entropy}
    if (listed := batch.target_columns.get(TOP_TOKENS)) is None:
        return outputs
    ids = torch.where(listed >= 0, listed, targets)
    outputs[LISTED_LOG_PROBS] = log_probs.gather(1, ids) * (listed >= 0)
    if (floors := batch.target_columns.get(KEPT_FLOOR)) is not None:
        is_kept = (logits >= floors[:, None]).scatter_(1, torch.cat([targets, ids], dim=1), True)
        kept_mass = log_probs.masked_fill(~is_kept, -torch.inf).logsumexp(dim=1)
        outputs[KEPT_LOG_PROB] = outputs[LOG_PROB] - kept_mass
    return outputs
