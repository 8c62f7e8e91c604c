"""Adapters that PEFT itself makes and applies."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support import reference

# PEFT's all-linear finds the experts of the other families by itself.
_STACKED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_peft_adapter(base, folder, **settings):
    """The rank is odd, and B is not 0, or A would have no gradient."""
    # With seed 1, one ulp of noise in Qwen3.5's weights moves PEFT's own gradients by 3e-4.
    torch.manual_seed(2 if AutoConfig.from_pretrained(base).model_type == "qwen3_5_text" else 1)
    model = reference.load(base)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    is_gemmas_mixture = getattr(model.config, "enable_moe_block", False)
    if model.config.model_type in ("gpt_oss", "qwen3_5_moe_text") or is_gemmas_mixture:
        defaults |= _STACKED
    model = get_peft_model(model, LoraConfig(**defaults | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.1)
            if "lora_embedding_A" in name:
                parameter.normal_(0, 0.02)
    with warnings.catch_warnings(action="ignore"):  # That it saves an adapted embedding whole.
        model.save_pretrained(folder)
    return folder


def load_with_peft(base, adapter):
    return PeftModel.from_pretrained(reference.load(base), adapter, is_trainable=True).eval()


def peft_gradients(model, experiences, **options):
    """Returns them under the names that PEFT saves."""
    model.zero_grad()
    reference.loss(model, experiences, **options).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return get_peft_model_state_dict(model, found, save_embedding_layers=False)


def read_adapter(folder):
    return load_file(folder / "adapter_model.safetensors")
