"""Experts with adapters, which vLLM computes only on a GPU. The rig installs this file into vLLM.

vLLM still reads the adapter, lays it out, routes the tokens and says which adapter each has.
Only the products are ours.
"""

from functools import partial
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

_GPT_OSS = SimpleNamespace(alpha=1.702, limit=7.0)  # The GPU's kernel always gets these.
_ACTIVATIONS = {
    MoEActivation.SILU: SiluAndMul.forward_native,
    MoEActivation.GELU_TANH: partial(
        GeluAndMul.forward_native, SimpleNamespace(approximate="tanh")
    ),
    MoEActivation.SWIGLUOAI: partial(SwigluOAIAndMul.forward_native, _GPT_OSS),
}


class AdaptedExperts(TritonExperts):
    @staticmethod
    def _supports_current_device():
        return True

    def apply(
        self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map, **rest
    ):
        lora = self._lora_context
        assert not (rest["apply_router_weight_on_input"] or lora.fully_sharded)
        slots = lora.punica_wrapper.token_lora_indices
        assert len(slots) == len(hidden_states)
        experts = topk_ids if expert_map is None else expert_map[topk_ids]
        first = w1, self.w1_bias, lora.w13_lora_a_stacked, lora.w13_lora_b_stacked
        second = w2, self.w2_bias, lora.w2_lora_a_stacked, lora.w2_lora_b_stacked
        total = torch.zeros_like(hidden_states)
        for slot in slots.unique().tolist():
            is_adapted = slot >= 0 and bool(lora.adapter_enabled[slot])
            for expert in range(len(w1)):
                rows, choices = torch.where((experts == expert) & (slots == slot)[:, None])
                place = expert, slot if is_adapted else None
                inner = _project(hidden_states[rows], *first, *place)
                outer = _project(_ACTIVATIONS[activation](inner), *second, *place)
                total.index_add_(0, rows, outer * topk_weights[rows, choices, None].to(outer.dtype))
        output.copy_(total)


def _project(x, weight, bias, a_stacks, b_stacks, expert, slot):
    y = torch.nn.functional.linear(x, weight[expert], None if bias is None else bias[expert])
    if slot is None:
        return y
    pairs = zip(a_stacks, b_stacks, strict=True)
    return y + torch.cat([x @ a[slot, expert].T @ b[slot, expert].T for a, b in pairs], -1)
