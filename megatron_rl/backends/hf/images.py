"""Shows images to a transformers model, whichever class holds its text model.

Its own forward would run the tower for every sample of a group, in every pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.backends.towers import frozen_tower, stored_tower
from megatron_rl.errors import InputError
from megatron_rl.image_tokens import BatchImages
from megatron_rl.models.causal_lm import with_trained_parts
from megatron_rl.models.source import ModelSource
from megatron_rl.models.vision.tower import Tower, fill_tower


def with_tower(model: Any, source: ModelSource, checkpoint: Path | None) -> Any:
    """A model has the tower's parts among its own modules only where they train."""
    if not (vision := source.vision):
        return model
    model = with_trained_parts(model, source)
    if vision.is_trained:
        own = ((n, p) for n, p in model.named_parameters() if n.startswith(vision.parts))
        fill_tower(own, stored_tower(source, checkpoint))
        model.tower = Tower(vision, partial(_itself, model), changes=True)
    else:
        model.tower = frozen_tower(source, checkpoint, model.dtype)
    return model


def tower_of(model: Any, source: ModelSource) -> Tower | None:
    """A user's model may have the tower among its modules, and the user may train it."""
    if not (vision := source.vision) or hasattr(model, "tower"):
        return getattr(model, "tower", None)
    if vision.parts[0] in dict(model.named_modules()):
        return Tower(vision, partial(_itself, model), changes=True)
    return frozen_tower(source, None, model.dtype)


def _itself(model: Any) -> Any:
    """In a partial, it follows a deep copy of the model, which a closure would not."""
    return model


def padded(images: BatchImages, rows: Sequence[Sequence[range]], width: int) -> BatchImages:
    """Returns the images of padded rows, each of which has some spans of a flat batch."""
    whole = BatchImages(len(rows) * width)
    for number, spans in enumerate(rows):
        row, start = images.within(spans), number * width
        whole.runs += [run._replace(rows=run.rows + start) for run in row.runs]
        whole.shifts[start : start + len(row.shifts)] = row.shifts
    return whole


@contextmanager
def showing(model: Any, tower: Tower | None, images: BatchImages | None) -> Iterator[None]:
    """The model's first call in here has these images, and any later one decodes on from it."""
    if not (images and images.runs):
        yield
        return
    if tower is None:
        raise InputError("a sample has images, and this model takes only text")
    features = tower.features(images.runs, model.device)
    places = torch.from_numpy(np.concatenate([run.rows for run in images.runs])).to(model.device)
    text_model, is_first_call = _text_model(model), True

    def add_features(level: int, module: Any, inputs: Any, hidden: Tensor) -> Tensor:
        if not is_first_call:
            return hidden
        put = hidden.flatten(0, 1).index_add if level else hidden.flatten(0, 1).index_copy
        return put(0, places, features[level].to(hidden.dtype)).view_as(hidden)

    def end_call(*_: Any) -> None:
        nonlocal is_first_call
        is_first_call = False

    def shift_positions(module: Any, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden, positions = inputs
        shifts = torch.from_numpy(images.shifts).to(hidden.device).view(len(hidden), -1, 3)
        return hidden, positions + (shifts if is_first_call else shifts[:, -1:]).permute(2, 0, 1)

    with ExitStack() as hooks:
        takers = [model.get_input_embeddings(), *text_model.layers[: len(features) - 1]]
        for level, module in enumerate(takers):
            hooks.enter_context(module.register_forward_hook(partial(add_features, level)))
        hooks.enter_context(text_model.norm.register_forward_hook(end_call))
        if tower.vision.rope_sections:
            hooks.enter_context(text_model.rotary_emb.register_forward_pre_hook(shift_positions))
        yield


def _text_model(model: Any) -> Any:
    embedding = model.get_input_embeddings()
    return next(module for module in model.modules() if embedding in module.children())
