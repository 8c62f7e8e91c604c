"""Finds a model by hub name or folder, and reads its files."""

import json
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig

from megatron_rl.errors import InputError
from megatron_rl.models.family import known_families
from megatron_rl.models.hub import fetch, find_folder, split_revision
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.stored.slices import Quantization, Slice, open_slices, without_quantization
from megatron_rl.models.vision.processor import Vision
from megatron_rl.util.text import excerpt

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# What an export keeps. A model card or a trainer's state would describe other weights.
_KEPT_FILES = [
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
]


def with_rotary_share(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5.17 ignores MiniMax-M2's `rotary_dim`, and would turn whole heads."""
    is_stated = "partial_rotary_factor" in config
    if config.get("model_type") != "minimax_m2" or is_stated or not config.get("rotary_dim"):
        return config
    return config | {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]}


class ModelSource:
    """Fetches the weights last, so that a refusal never waits for a large download."""

    def __init__(self, name: str | Path, folder: Path | None = None) -> None:
        """`folder` is what `find_folder` gave for the name, perhaps on another rank."""
        self._is_local = Path(name).is_dir()
        self.name = str(name) if self._is_local else split_revision(str(name))[0]
        self.folder = folder or find_folder(str(name))
        self.commit = None if self._is_local else self.folder.name
        self._config_json = self.read_json("config.json")
        self.config = self.causal_config = self._read_config()
        # Read now, so that a folder which is moved during the run costs it no checkpoint.
        self.small_files = self._read_small_files()
        self.has_own_processor = False  # Under --processor-kwargs.
        # transformers would guess how to split the text, which only the model's own code says.
        if "tiktoken.model" in self.small_files and "tokenizer.json" not in self.small_files:
            raise InputError(
                f"{self.name} has a tiktoken.model, which needs its own code, and that is never "
                "run; convert it to a tokenizer.json as docs/models.md shows"
            )

    @cached_property
    def vision(self) -> Vision | None:
        """None for a model that takes no images here."""
        family = known_families().get(self.config.model_type)
        if not (family and family.vision and getattr(self.config, "vision_config", None)):
            return None
        return family.vision(self.name, self.config, self.small_files)

    @property
    def placeholders(self) -> tuple[int, ...]:
        return self.vision.placeholders if self.vision else ()

    @cached_property
    def with_frozen_tower(self) -> "ModelSource":
        """The model as a reference or a critic has it."""
        return self.with_images() if self.vision and self.vision.is_trained else self

    def with_images(
        self, processor_kwargs: Mapping[str, Any] | None = None, *, trains_tower: bool = False
    ) -> "ModelSource":
        """Returns a copy under --processor-kwargs and --train-vision-tower."""
        if not self.vision:
            return self
        own, kind = copy(self), type(self.vision)
        vars(own).pop("with_frozen_tower", None)
        if processor_kwargs:
            own.small_files = self.small_files | self.vision.files_with(processor_kwargs)
            own.has_own_processor = True
        own.vision = kind(self.name, self.config, own.small_files, is_trained=trains_tower)
        if processor_kwargs:
            own.vision.check_processor()
        return own

    def on_backend(self, backend: str) -> "ModelSource":
        """Returns a copy whose `causal_config` describes the causal LM that this backend trains.

        Megatron holds only the text model. transformers' causal LM may have a vision tower too.
        """
        own = copy(self)
        vars(own).pop("with_frozen_tower", None)
        if backend == "megatron":
            text = self.vision.causal_config() if self.vision else self.config.get_text_config()
            own.causal_config = deepcopy(text)
            own.causal_config.tie_word_embeddings = self.is_tied
        return own

    @property
    def is_tied(self) -> bool:
        """Gemma loads only with its tower, and then its text model's own setting does nothing."""
        whole = self.config
        is_gemma = whole.model_type in ("gemma3", "gemma4")
        parts = [whole] if is_gemma else [whole, whole.get_text_config()]
        return any(getattr(part, "tie_word_embeddings", False) for part in parts)

    def _read_config(self) -> Any:
        """It describes the model as it trains, which is unquantized."""
        model_type = self._config_json.get("model_type")
        if model_type == "kimi_k2":  # Its own code is a copy of DeepSeek-V3's.
            model_type = "deepseek_v3"
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise InputError(
                f"{self.name} has the model_type {model_type!r}, which transformers does not "
                "know; code that comes with a model is never run"
            )
        settings = without_quantization(self._config_json) | {"model_type": model_type}
        try:
            settings = with_rotary_share(settings)
            if settings == self._config_json:
                return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            return CONFIG_MAPPING[model_type].from_dict(deepcopy(settings))
        except (OSError, ValueError, KeyError, TypeError, StrictDataclassError) as error:
            raise InputError(f"{self.name}: config.json is not valid: {error}") from None

    @cached_property
    def quantization(self) -> Quantization | None:
        """Refuses a method that cannot be undone."""
        return Quantization.of(self._config_json, self.name)

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.name} has no {file}; is it a Hugging Face model?") from None
        except (OSError, ValueError) as error:
            raise InputError(f"{self.name}: cannot read {file}: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{self.name}: {file} must hold a JSON object")
        return content

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        file = "generation_config.json"
        return self.read_json(file) if (self.folder / file).exists() else {}

    @cached_property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def length_limit(self) -> LengthLimit:
        for name in ("max_position_embeddings", "max_seq_len"):
            if (tokens := getattr(self.config.get_text_config(), name, None) or 0) > 0:
                return LengthLimit(name, tokens)
        return LengthLimit()

    @property
    def eos_ids(self) -> set[int]:
        in_config = self._token_ids(getattr(self.config, "eos_token_id", None), "config.json")
        given = self.generation_config.get("eos_token_id")
        return in_config | self._token_ids(given, "generation_config.json")

    @property
    def text_model_eos_ids(self) -> set[int]:
        """Beside a vision tower, the text model has a config of its own."""
        given = getattr(self.config.get_text_config(), "eos_token_id", None)
        return self._token_ids(given, "config.json")

    def _token_ids(self, given: Any, file: str) -> set[int]:
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(token) is int for token in ids):
            raise InputError(
                f"{self.name}: eos_token_id in {file} must be a token id or a list of them, "
                f"not {excerpt(repr(given), 60)}"
            )
        return set(ids)

    def check_tokens(self, tokens: Sequence[int], what: str) -> None:
        if not tokens:
            raise InputError(f"{what} has no tokens")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"{what} has the token id {token}, outside the model's vocabulary "
                    f"of {self.vocab_size}"
                )

    def stored_tensors(self) -> dict[str, Slice]:
        """Each tensor's name, and a lazy slice that reads and dequantizes what it is asked for."""
        quantization, stored = self.quantization, open_slices(self.weight_files())
        return quantization.undone(stored) if quantization else stored

    @property
    def has_weights(self) -> bool:
        """Whether the weights are here, or can be downloaded."""
        names = (WEIGHTS_FILE, WEIGHTS_INDEX)
        return not self._is_local or any((self.folder / name).exists() for name in names)

    @property
    def has_weights_here(self) -> bool:
        return all((self.folder / name).exists() for name in self._weight_names())

    def _read_small_files(self) -> dict[str, bytes]:
        def read(patterns: Sequence[str]) -> dict[str, bytes]:
            paths = [p for pattern in patterns for p in self.folder.glob(pattern) if p.is_file()]
            return {str(p.relative_to(self.folder)): p.read_bytes() for p in sorted(paths)}

        try:
            files = read(_KEPT_FILES)
            # Code that a config points to is never run here, but other loaders ask for it.
            has_code = any(b'"auto_map"' in v for k, v in files.items() if "config" in k)
            return files | read(["*.py"] if has_code else [])
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    def weight_files(self) -> list[Path]:
        """Returns the weights' files, after downloading any that are missing."""
        names = self._weight_names()
        if self.commit and not self.has_weights_here:
            fetch(self.name, self.commit, names)
        for name in names:
            if not (self.folder / name).exists():
                raise InputError(
                    f"{self.name} has no {name}; weights are read from safetensors only, "
                    "since loading a pickle can run code"
                )
        return [self.folder / name for name in names]

    def _weight_names(self) -> list[str]:
        # transformers too prefers the single file where a folder has both.
        if (self.folder / WEIGHTS_FILE).exists() or not (self.folder / WEIGHTS_INDEX).exists():
            return [WEIGHTS_FILE]
        weight_map = self.read_json(WEIGHTS_INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise InputError(f"{self.name}: {WEIGHTS_INDEX} has no weight_map")
        names = sorted({str(name) for name in weight_map.values()})
        for name in names:
            if Path(name).name != name:
                raise InputError(f"{self.name}: {WEIGHTS_INDEX} points outside the folder: {name}")
        return names
