"""Megatron's own layer of experts, to compare with."""


def use_megatrons_experts():
    """Call it on a rank, before its backend is built."""
    from megatron_rl.backends.megatron import backend

    def allow_biases(model):
        # Megatron adds an expert's bias in place, which autograd refuses for this view.
        for name, module in model.named_modules():
            if "local_experts" in name and name.endswith("fc2") and module.bias is not None:
                module.register_forward_hook(lambda _, args, out: (out[0].clone(), out[1]))

    backend.group_experts = allow_biases
