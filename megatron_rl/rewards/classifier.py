"""A sequence classifier of transformers, which gives token ids the score that they get alone."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
from transformers.modeling_layers import GenericForSequenceClassification

from megatron_rl.errors import InputError
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.slices import read_whole
from megatron_rl.runtime.device import current_device
from megatron_rl.util.text import excerpt

TokenIds = tuple[int, ...]

BATCH_TOKENS = 8192  # With padding. A longer sequence is a batch of its own.
# Padding changes the score of some models, such as XLNet and ConvBERT. These are known to ignore
# it, as are the decoders that share transformers' generic head.
PADDED_TYPES = (
    "bert",
    "deberta-v2",
    "distilbert",
    "electra",
    "gpt2",
    "gpt_neox",
    "modernbert",
    "roberta",
    "xlm-roberta",
)


class Classifier:
    """Refuses what it can from the config and from weights that are here, and loads nothing yet."""

    def __init__(self, source: ModelSource, dtype: torch.dtype) -> None:
        self._source, self._dtype = source, dtype
        self._model: Any = None
        self._kind = _classifier_class(source)
        with torch.device("meta"):
            empty = self._kind(deepcopy(source.config))
        names = (name for name, _ in empty.named_parameters())
        self._head = {name for name in names if name.split(".")[0] != empty.base_model_prefix}
        self.limit = _length_limit(source, empty)
        # LongRoPE picks its frequencies by the longest sequence of the batch.
        rope = getattr(source.config.get_text_config(), "rope_parameters", None)
        self._can_pad = "longrope" not in str(rope) and (
            isinstance(empty, GenericForSequenceClassification)
            or source.config.model_type in PADDED_TYPES
        )
        if source.has_weights_here or not source.has_weights:
            self._check_head(set(source.stored_tensors()))

    def load(self) -> None:
        """transformers gets the tensors and not the folder, so it can open no other file."""
        if self._model is not None:
            return
        source, stored = self._source, self._source.stored_tensors()
        self._check_head(set(stored))
        try:
            with torch.random.fork_rng(devices=[]):  # A checkpoint holds the generator's state.
                model, report = self._kind.from_pretrained(
                    None,
                    config=deepcopy(source.config),
                    state_dict={name: read_whole(own, self._dtype) for name, own in stored.items()},
                    dtype=self._dtype,
                    output_loading_info=True,
                )
            model.to(current_device()).eval()
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot load {source.name}: {excerpt(error, 300)}") from None
        for name in sorted(report["missing_keys"]):
            raise InputError(f"{source.name} lacks the tensor {name}")
        model.config.get_text_config().use_cache = False
        for name, module in model.named_modules():
            if f"{name}.weight" in self._head and getattr(module, "out_features", 0) == 1:
                module.register_forward_hook(_in_fp32)
        self._model = model

    def score(self, sequences: Sequence[TokenIds]) -> list[float]:
        """Equal sequences get one score, or advantages would magnify their rounding."""
        scores: dict[TokenIds, float] = {}
        for batch in self._batches(sorted(set(sequences), key=lambda one: (-len(one), one))):
            scores.update(zip(batch, self._forward(batch), strict=True))
        return [scores[tokens] for tokens in sequences]

    def _batches(self, longest_first: list[TokenIds]) -> Iterator[list[TokenIds]]:
        while longest_first:
            size = max(1, BATCH_TOKENS // len(longest_first[0])) if self._can_pad else 1
            yield longest_first[:size]
            longest_first = longest_first[size:]

    @torch.no_grad()
    def _forward(self, batch: list[TokenIds]) -> list[float]:
        self.load()
        model, width, pad = self._model, len(batch[0]), self._pad_id(batch)
        if self._can_pad:
            model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
        ids = torch.tensor([row + (pad,) * (width - len(row)) for row in batch])
        mask = torch.arange(width) < torch.tensor([len(row) for row in batch])[:, None]
        output = model(input_ids=ids.to(model.device), attention_mask=mask.long().to(model.device))
        return output.logits[:, 0].tolist()

    def _pad_id(self, batch: list[TokenIds]) -> int:
        """A decoder scores the last token that is not its config's pad, whatever the mask says.

        Without a pad, that is a sequence's very last token, so any id that ends none can pad.
        """
        own = getattr(self._source.config.get_text_config(), "pad_token_id", None)
        if own is not None and 0 <= own < self._source.vocab_size:
            return own
        endings = {row[-1] for row in batch}
        return next(token for token in count() if token not in endings)

    def _check_head(self, stored: set[str]) -> None:
        """transformers would draw what is missing at random, and drop what it does not know."""
        name, modules = self._source.name, {tensor.split(".")[0] for tensor in self._head}
        for tensor in sorted(self._head - stored):
            raise InputError(f"{name} has no trained head: it lacks the tensor {tensor}")
        for tensor in sorted(stored - self._head):
            if tensor.split(".")[0] in modules:
                raise InputError(
                    f"{name} has the tensor {tensor}, for which {self._kind.__name__} has no place"
                )


def _classifier_class(source: ModelSource) -> Any:
    name, config = source.name, source.config
    if any("SequenceClassification" in key for key in getattr(config, "auto_map", None) or ()):
        raise InputError(f"{name} scores with its own code (auto_map), and that is never run")
    if (source.folder / "adapter_config.json").exists():
        raise InputError(f"{name} has a PEFT adapter; merge it, and save the model to a new folder")
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no sequence classifier of the type {config.model_type}")
    kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    if config.architectures and kind.__name__ not in config.architectures:
        raise InputError(
            f"{name} is a {config.architectures[0]}, and not a {kind.__name__} with a trained "
            "head; another kind of model can score through --custom-rm-path"
        )
    if config.num_labels != 1:
        raise InputError(
            f"{name} has {config.num_labels} labels, and a reward is one number; choose among "
            "them in a function, with --custom-rm-path"
        )
    return kind


def _length_limit(source: ModelSource, model: Any) -> LengthLimit:
    """RoBERTa and its kin number their positions from after the pad id, and so have fewer."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return LengthLimit("usable positions", table.num_embeddings - table.padding_idx - 1)
    return source.length_limit


def _in_fp32(layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    """In bf16, scores near 20 would be multiples of 0.125, and a group's would often tie."""
    bias = None if layer.bias is None else layer.bias.float()
    return nn.functional.linear(inputs[0].float(), layer.weight.float(), bias)
