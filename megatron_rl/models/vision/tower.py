"""transformers' own vision tower, which gives each image's features once."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from megatron_rl.errors import InputError, RunError
from megatron_rl.image_tokens import ImageRun, layout_of
from megatron_rl.models.vision.processor import Vision
from megatron_rl.rows.images import Image

KEPT_BYTES = 2**31  # Of features, on the host, where they wait from a rollout to its update.
_PREPARING_THREADS = 4


def build_tower(vision: Vision, dtype: torch.dtype, device: torch.device | str) -> torch.nn.Module:
    """Returns the parts under their published names. Their weights are not initialised."""
    with torch.random.fork_rng([]), torch.device(device), no_init_weights():
        parts = vision.build_parts(dtype)
    root = torch.nn.Module()
    for name, part in zip(vision.parts, parts, strict=True):
        attach(root, name, part)
    return root.eval()


def attach(root: torch.nn.Module, name: str, part: torch.nn.Module) -> None:
    *path, own = name.split(".")
    for step in path:
        if not hasattr(root, step):
            root.add_module(step, torch.nn.Module())
        root = root.get_submodule(step)
    root.add_module(own, part)


def tower_shapes(vision: Vision) -> dict[str, tuple[int, ...]]:
    parameters = build_tower(vision, torch.float32, "meta").named_parameters()
    return {name: tuple(parameter.shape) for name, parameter in parameters}


@torch.no_grad()
def fill_tower(parameters: Iterable[tuple[str, Tensor]], stored: Mapping[str, Any]) -> None:
    for name, parameter in parameters:
        parameter.copy_(stored[name][...].reshape(parameter.shape))


class Tower:
    """`load` returns a module that has the parts, and runs only when they are first needed.

    Each image goes through alone, so its features have the same bits in any batch and layout.
    """

    def __init__(
        self, vision: Vision, load: Callable[[], torch.nn.Module], *, changes: bool = False
    ) -> None:
        self.vision, self.encoded = vision, 0
        self._load, self._changes = load, changes
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0
        self._awaiting_gradients: list[tuple[Image, Tensor]] = []

    @cached_property
    def module(self) -> torch.nn.Module:
        return self._load()

    def start_pass(self) -> None:
        """A tower that trains may have other weights now, or its adapter may be off."""
        if self._changes:
            self._kept.clear()
            self._bytes, self._awaiting_gradients = 0, []

    def features(self, runs: Sequence[ImageRun], device: torch.device) -> Tensor:
        """Returns [1 + deep layers, the runs' rows, hidden]. See `backward` for the gradient."""
        self.backward()
        images = list(dict.fromkeys(run.image for run in runs))
        found = {image: own.to(device) for image, own in self._features_of(images)}
        if self._changes and torch.is_grad_enabled() and self._is_trained:
            found = {image: own.clone().requires_grad_() for image, own in found.items()}
            self._awaiting_gradients += found.items()
        return torch.cat([found[one][:, first : first + len(rows)] for one, first, rows in runs], 1)

    @torch.enable_grad()
    def backward(self) -> None:
        """Takes the gradients that features have by now through the tower. Call it at a pass's end.

        The images go through again one by one, so only one image's activations are ever held.
        """
        awaiting, self._awaiting_gradients = self._awaiting_gradients, []
        for image, features in awaiting:
            if features.grad is None:
                self._awaiting_gradients.append((image, features))
            else:
                self._encode(image, self.vision.pixels(image)).backward(features.grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tower":
        """A copy of a model shares a frozen tower, and has its own copy of one that changes."""
        if not self._changes:
            return self
        return Tower(self.vision, deepcopy(self._load, memo), changes=True)

    @property
    def _is_trained(self) -> bool:
        parts = map(self.module.get_submodule, self.vision.parts)
        return any(parameter.requires_grad for part in parts for parameter in part.parameters())

    def _features_of(self, images: list[Image]) -> Iterator[tuple[Image, Tensor]]:
        for image in images:
            if self.vision.placed(image).layout != image.layout:
                raise InputError(
                    f"an image has {layout_of(image).tokens} tokens, which {self.vision.name} "
                    "lays out otherwise; use the model and --processor-kwargs that made them"
                )
        new = [image for image in images if image.digest not in self._kept]
        for image in set(images).difference(new):
            self._kept.move_to_end(image.digest)
            yield image, self._kept[image.digest]
        with ThreadPoolExecutor(_PREPARING_THREADS) as threads:
            for image, pixels in zip(new, threads.map(self.vision.pixels, new), strict=True):
                # The generator runs in inference mode, whose tensors a trainer could not use.
                with torch.inference_mode(False), torch.no_grad():
                    features = self._encode(image, pixels)
                    self._keep(image, features.cpu())
                yield image, features

    def _encode(self, image: Image, pixels: Mapping[str, Tensor]) -> Tensor:
        like = next(self.module.get_submodule(self.vision.parts[0]).parameters())
        inputs = {
            name: tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
            for name, tensor in pixels.items()
        }
        features = self.vision.encode(self.module, inputs)
        self.encoded += 1
        if features.shape[1] != (tokens := layout_of(image).tokens):
            raise RunError(
                f"the tower of {self.vision.name} gives {features.shape[1]} features for an image "
                f"of {tokens} tokens; check --processor-kwargs"
            )
        return features

    def _keep(self, image: Image, features: Tensor) -> None:
        self._kept[image.digest] = features
        self._bytes += features.nbytes
        while self._bytes > KEPT_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
