"""The transformers model that trains, which has a vision family's tower only if that trains too."""

from typing import Any

import torch
import transformers

from megatron_rl.models.source import ModelSource
from megatron_rl.models.vision.tower import attach, build_tower


def auto_class(source: ModelSource) -> Any:
    """Some vision families have no causal LM, and are then loaded as they are published."""
    if source.vision and type(source.causal_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def with_trained_parts(model: Any, source: ModelSource) -> Any:
    """Takes any tower out of the model, and adds one without weights if it trains."""
    if not (vision := source.vision):
        return model
    modules = dict(model.named_modules())
    for owner, _, name in (part.rpartition(".") for part in vision.parts if part in modules):
        delattr(modules[owner], name)
    if vision.is_trained:
        tower: torch.nn.Module = build_tower(vision, model.dtype, model.device)
        for part in vision.parts:
            attach(model, part, tower.get_submodule(part))
    return model
