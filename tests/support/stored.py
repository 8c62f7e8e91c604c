"""Folders that store a tiny model in other ways."""

import json
import shutil
from functools import cache

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

BLOCK = (32, 20)  # Most of the tiny matrices end in blocks that are not full.
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
MULTI_TOKEN = "model.layers.3.eh_proj.weight"
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@cache
def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def restored(folder, target, tensors, **config):
    """Returns a copy of the folder, with these tensors and these changes to its config."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model.safetensors*"))
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(own, target / "model.safetensors")
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return target


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def in_fp8(tensors):
    """Returns the tensors with their projections quantized, and the numbers that those mean."""
    stored, meant = dict(tensors), dict(tensors)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if "proj" in name and tensor.ndim > 1:
            tops, lefts = (range(0, tensor.shape[n], BLOCK[n]) for n in (-2, -1))
            scales = torch.rand(*tensor.shape[:-2], len(tops), len(lefts), generator=generator)
            stored[name], stored[f"{name}_scale_inv"] = tensor.to(torch.float8_e4m3fn), scales
            meant[name] = stored[name].float()
            for row, top in enumerate(tops):
                for column, left in enumerate(lefts):
                    block = meant[name][..., top : top + BLOCK[0], left : left + BLOCK[1]]
                    block *= scales[..., row, column, None, None]
    return stored, meant


def in_mxfp4(tensors):
    stored, meant = dict(tensors), dict(tensors)
    values = torch.tensor(FP4 + [-value for value in FP4])
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-7, -3, codes.shape[:-1])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = (powers + 127).byte()
        meant[name] = (values[codes] * 2.0 ** powers[..., None]).flatten(2).mT
    return stored, meant
