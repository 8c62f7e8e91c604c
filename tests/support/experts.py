"""Megatron's own layer of experts, to compare with, and what a layer costs the host."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A GPU launches nothing for the first, and makes the host wait for the second.
_FREE = ("empty", "new_empty", "_unsafe_view", "resize")
_SIZED_BY_VALUES = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique")


def use_megatrons_experts():
    """Call it on a rank, before its backend is built."""
    from megatron_rl.backends.megatron import backend

    def allow_biases(model):
        # Megatron adds an expert's bias in place, which autograd refuses for this view.
        for name, module in model.named_modules():
            if "local_experts" in name and name.endswith("fc2") and module.bias is not None:
                module.register_forward_hook(lambda _, args, out: (out[0].clone(), out[1]))

    backend.group_experts = allow_biases


class Costs(TorchDispatchMode):
    """Counts launches and host syncs by name, as a GPU would have them."""

    def __init__(self):
        super().__init__()
        self.launches, self.syncs, self._is_inside = Counter(), Counter(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (self._is_inside or op.is_view or name.startswith(_FREE)):
            (self.syncs if name.startswith(_SIZED_BY_VALUES) else self.launches)[name] += 1
        return op(*args, **(kwargs or {}))

    @contextmanager
    def counting(self):
        from megatron_rl.ops.triton import launch

        calls = [(torch.Tensor, name, self.syncs) for name in ("tolist", "numpy", "cpu")]
        with ExitStack() as stack:
            for owner, name, counter in [*calls, (launch, "run_as_one_call", self.launches)]:
                counted = self._counted(getattr(owner, name), counter, name)
                stack.enter_context(patch.object(owner, name, counted))
            with self:
                yield

    def _counted(self, function, counter, name):
        """What Triton's interpreter does within a launch is not counted."""

        def call(*args, **kwargs):
            counter[name] += not self._is_inside
            before, self._is_inside = self._is_inside, True
            try:
                return function(*args, **kwargs)
            finally:
                self._is_inside = before

        return call
