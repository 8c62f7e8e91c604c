"""LoRA on a transformers model, through PEFT itself."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from peft import get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from megatron_rl.backends.hf.stored_form import StoredForm
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.adapters.resolve import with_peft_layers


class PeftAdapter:
    """Changes the model in place, which keeps its class and is called as before."""

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self.adapter, self._peft = adapter, with_peft_layers(model, adapter.settings)
        initial = {n: t.to(model.device, model.dtype) for n, t in adapter.initial_tensors().items()}
        set_peft_model_state_dict(self._peft, adapter.in_peft_form(initial), low_cpu_mem_usage=True)
        self._peft.eval()
        self.off = self._peft.disable_adapter

    def tensors(self) -> dict[str, Tensor]:
        own = get_peft_model_state_dict(self._peft, save_embedding_layers=False)
        return {name: tensor.to("cpu", copy=True) for name, tensor in own.items()}

    def merged(self, form: StoredForm) -> Iterator[tuple[str, Tensor]]:
        """Merges into a copy, since unmerging would not give the base's bits back."""
        return form.tensors(deepcopy(self._peft).merge_and_unload())
