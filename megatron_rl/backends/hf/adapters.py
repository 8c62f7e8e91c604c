"""LoRA on a transformers model, through PEFT itself."""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from megatron_rl.backends.frozen import FrozenModel
from megatron_rl.backends.hf.stored_form import HFStoredForm
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.adapters.resolve import with_peft_layers
from megatron_rl.models.stored.precision import Precision


class PeftAdapter:
    """Changes the model in place, which keeps its class and is called as before."""

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self.adapter, self._peft = adapter, with_peft_layers(model, adapter.settings)
        initial = {n: t.to(model.device, model.dtype) for n, t in adapter.initial_tensors().items()}
        set_peft_model_state_dict(self._peft, adapter.in_peft_form(initial), low_cpu_mem_usage=True)
        self._peft.eval()

    def tensors(self) -> dict[str, Tensor]:
        own = get_peft_model_state_dict(self._peft, save_embedding_layers=False)
        return {name: tensor.to("cpu", copy=True) for name, tensor in own.items()}

    def starting_model(self) -> FrozenModel:
        """Call it before any update. The result shares the base's weights."""
        model = self._peft.get_base_model()
        if self.adapter.stored is None:
            return FrozenModel(model, self._peft.disable_adapter)
        # Other modules, since a rescue may save the trained ones while these score.
        base = [t for t in (*model.parameters(), *model.buffers()) if not t.requires_grad]
        return FrozenModel(deepcopy(model, {id(t): t for t in base}).requires_grad_(False))

    def merged(self, form: HFStoredForm, precision: Precision) -> Iterator[tuple[str, Tensor]]:
        model, merges = self._merged_in_fp32()
        trained = self._peft.dtype
        dtype = precision.choose(trained, ((base, weight.data) for base, weight in merges))
        for _, weight in merges:
            weight.data = weight.data.to(dtype)
        return form.tensors(model, trained, dtype)

    def rounded_merge(self) -> Any:
        """Returns a model on the host with the adapter merged, in the base's precision."""
        model, merges = self._merged_in_fp32()
        for base, weight in merges:
            weight.data = weight.data.to(base.dtype)
        return model

    def _merged_in_fp32(self) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """Returns a copy, since unmerging would not give the base's bits back, and its adapted
        weights, each before and after."""
        copy = deepcopy(self._peft).cpu()
        if self.adapter.unties:
            head = copy.get_output_embeddings()
            head = getattr(head, "base_layer", head)
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        bases = {}
        for name, weight in copy.get_base_model().named_parameters():
            if (plain := name.replace(".base_layer", "")) in self.adapter.projections:
                bases[plain] = weight.data
            if plain in bases or ".lora_" in name:
                weight.data = weight.data.to(torch.float32, copy=True)
        with warnings.catch_warnings(action="ignore"):  # They are of the tie, which is undone.
            model = copy.merge_and_unload()
        return model, [(base, model.get_parameter(name)) for name, base in bases.items()]
