"""The head that a critic starts with: a reward model's, or else zeros."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.slices import read_whole

STORED = "score."  # As transformers' classifiers of sequences and of tokens name it.
MODULE = "value_head"  # In a critic, and in its checkpoints.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")


def is_classifier(source: ModelSource) -> bool:
    """Refuses a model with any other head, which a critic would silently go without."""
    kinds = source.config.architectures or ()
    for kind in (kind for kind in kinds if not kind.endswith(_LANGUAGE_MODELS + _CLASSIFIERS)):
        raise InputError(f"it is a {kind}, and neither a causal LM nor a classifier")
    is_one = any(kind.endswith(_CLASSIFIERS) for kind in kinds)
    if is_one and (labels := source.config.num_labels) != 1:
        raise InputError(f"it has {labels} labels, and a value is one number")
    return is_one


def initial_head(source: ModelSource, hidden_size: int) -> Mapping[str, Tensor]:
    """Returns the fp32 weight and bias, by their stored names."""
    head = {f"{STORED}weight": torch.zeros(1, hidden_size), f"{STORED}bias": torch.zeros(1)}
    stored = {n: own for n, own in source.stored_tensors().items() if n.startswith(STORED)}
    kinds = source.config.architectures or ()
    if any(kind.endswith(_CLASSIFIERS) for kind in kinds) and f"{STORED}weight" not in stored:
        raise InputError(f"{source.name} has no trained head: it lacks the tensor {STORED}weight")
    for name, own in stored.items():
        if name not in head or tuple(own.get_shape()) != head[name].shape:
            raise InputError(f"{source.name}: its {name} is no part of a head with one output")
        head[name].copy_(read_whole(own, torch.float32))
    return head
