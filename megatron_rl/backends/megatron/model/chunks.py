"""A rank's part of a model, which under a virtual pipeline is several GPTModels."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.utils import get_attr_wrapped_model

Model = torch.nn.Module | Sequence[torch.nn.Module]


def chunks_of(model: Model) -> list[Any]:
    """Returns the model's virtual stages, each without its wrappers."""
    parts = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    return [get_attr_wrapped_model(part, "decoder", return_model_obj=True) for part in parts]
