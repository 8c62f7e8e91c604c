"""What a vision family defines: its processor, its tower, and the tokens of an image."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.rows.images import Image, ImageLayout, read_image
from megatron_rl.util.text import excerpt

IMAGE_FILE, WHOLE_FILE = "preprocessor_config.json", "processor_config.json"
_NESTED = "image_processor"  # Where transformers 5 saves the first file's settings in the second.


class Vision(ABC):
    """`config` is the whole model's, and `files` are its folder's small ones."""

    parts: ClassVar[tuple[str, ...]]  # The published names of the tower and its projector.
    own_settings: ClassVar[tuple[str, ...]] = ()  # Of the whole processor, not the one for images.

    def __init__(
        self, name: str, config: Any, files: Mapping[str, bytes], *, is_trained: bool = False
    ) -> None:
        self.name, self.config, self.is_trained, self._files = name, config, is_trained, files
        self.frozen_towers: dict[Any, Any] = {}  # The models that start from these weights share.

    @abstractmethod
    def processor_class(self) -> Any:
        """Returns the PIL form, which gives the same pixels with or without torchvision."""

    @abstractmethod
    def build_parts(self, dtype: torch.dtype) -> list[torch.nn.Module]:
        """Returns transformers' modules, in the order of `parts`."""

    @abstractmethod
    def encode(self, tower: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns one image's [1 + deep_layers, tokens, hidden], from the processor's output."""

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout: ...

    def text(self, image: Image, placeholder: str) -> str:
        """Returns what takes the place of the template's one placeholder."""
        assert image.layout
        return placeholder * image.layout.tokens

    @property
    @abstractmethod
    def patches_a_token(self) -> int: ...

    @property
    def layers(self) -> int:
        """Those of the tower."""
        own = self.config.vision_config
        return getattr(own, "depth", None) or own.num_hidden_layers

    @property
    def deep_layers(self) -> int:
        """So many of the first layers each get further features, added to their output."""
        return 0

    @property
    def rope_sections(self) -> tuple[int, ...]:
        """Under M-RoPE, how many frequencies go by time, by height and by width."""
        return ()

    def causal_config(self) -> Any:
        """Returns the config of a causal LM that has the text model's modules."""
        return self.config.get_text_config()

    @property
    def placeholders(self) -> tuple[int, ...]:
        """The ids that only stand for features, and that the policy never samples."""
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        return tuple(token for token in ids if token is not None)

    def placed(self, image: Image) -> Image:
        image = image.measured()
        assert image.size
        try:
            return replace(image, layout=self.layout(*image.size))
        except ValueError as error:
            raise InputError(
                f"{self.name} cannot take an image of {image.size[0]} x {image.size[1]}: "
                f"{excerpt(error, 200)}"
            ) from None

    def pixels(self, image: Image) -> dict[str, Tensor]:
        # Or else the processor takes an image that is three pixels high for one of three planes.
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        return dict(self.processor([np.asarray(image.pil()).transpose(2, 0, 1)], **options))

    @cached_property
    def processor(self) -> Any:
        settings = self.settings(WHOLE_FILE).get(_NESTED) or self.settings(IMAGE_FILE)
        if not settings:
            raise InputError(f"{self.name} has no {IMAGE_FILE}, which says how it takes images")
        try:
            return self.processor_class().from_dict(settings)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"cannot load the processor of {self.name}: {error}") from None

    def settings(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._files.get(file, "{}")))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name}: cannot read {file}: {error}") from None

    def files_with(self, changes: Mapping[str, Any]) -> dict[str, bytes]:
        """Returns the processor's files under --processor-kwargs, which an export then has."""
        known = [*self.processor_class().valid_kwargs.__annotations__, *self.own_settings]
        for key in changes.keys() - known:
            raise InputError(
                f"--processor-kwargs has {excerpt(repr(key), 60)}, and the processor of "
                f"{self.name} takes {', '.join(sorted(known))}"
            )
        whole, files = self.settings(WHOLE_FILE), {}
        whole |= {key: value for key, value in changes.items() if key in self.own_settings}
        own = {key: value for key, value in changes.items() if key not in self.own_settings}
        if _NESTED in whole:
            whole[_NESTED] = self.with_changes(whole[_NESTED], own)
        if image := self.settings(IMAGE_FILE):
            files[IMAGE_FILE] = self.with_changes(image, own)
        files |= {WHOLE_FILE: whole} if whole else {}
        return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}

    def changes_in(self, folder: Path) -> dict[str, Any]:
        """Returns the --processor-kwargs that give the processor which is saved in the folder."""
        paths = (folder / IMAGE_FILE, folder / WHOLE_FILE)
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if files.items() <= self._files.items():
            return {}
        saved = type(self)(str(folder), self.config, {**self._files, **files})
        now, then = self._in_effect(), saved._in_effect()
        return {key: value for key, value in then.items() if value not in (None, now[key])}

    def _in_effect(self) -> dict[str, Any]:
        own, whole = json.loads(self.processor.to_json_string()), self.settings(WHOLE_FILE)
        known = self.processor_class().valid_kwargs.__annotations__
        return {key: own.get(key) for key in known} | {k: whole.get(k) for k in self.own_settings}

    def with_changes(self, settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        return settings | changes

    def check_processor(self) -> None:
        """Tries it on a blank image, so that a setting which cannot work is refused at once."""
        try:
            self.pixels(self.placed(read_image(PIL.Image.new("RGB", (448, 448)))))
        except InputError:
            raise
        except Exception as error:  # A setting of the wrong type fails in nearly any way.
            raise InputError(f"--processor-kwargs cannot work: {excerpt(error, 200)}") from None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Vision":
        return self
