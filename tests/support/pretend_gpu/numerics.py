"""Two properties of a card's results that CPU torch lacks.

An element's bits do not depend on where it lies in its tensor, and random numbers come from the
card's own generator.
"""

from functools import partial

import torch

from tests.support.pretend_gpu.state import tensors_in

GENERATOR = torch.Generator()
# The CPU computes most of a tensor with vector code and the rest with scalar code, and for these
# the two can round differently.
_INEXACT = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "xlogy", "pow"),
    *("rsqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "atan2", "erf", "erfc", "erfinv"),
    *("sigmoid", "logit", "log_sigmoid_forward", "log_sigmoid", "silu", "softplus", "gelu"),
    *("elu", "mish", "lerp", "addcmul", "addcdiv"),
}
_INEXACT_WITH_ALPHA = {"add", "sub", "rsub"}
_NARROW = (torch.float32, torch.bfloat16, torch.float16)


def as_on_card(op, name):
    """Returns the function that computes this operator for tensors on the card."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        return partial(_with_cards_generator, op)
    name = name.removeprefix("_foreach_").removesuffix("_backward")
    if name in _INEXACT:
        return partial(_in_float64, op)
    if name in _INEXACT_WITH_ALPHA:
        return partial(_in_float64_if_scaled, op)
    return op


def _with_cards_generator(op, /, *args, **kwargs):
    host, hosts_state = torch.default_generator, torch.default_generator.get_state()
    host.set_state(GENERATOR.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        GENERATOR.set_state(host.get_state())
        host.set_state(hosts_state)


def _in_float64_if_scaled(op, /, *args, **kwargs):
    return op(*args, **kwargs) if kwargs.get("alpha", 1) == 1 else _in_float64(op, *args, **kwargs)


def _in_float64(op, /, *args, **kwargs):
    wide_args, wide_kwargs = _widened(args), {k: _widened(v) for k, v in kwargs.items()}
    wide = op(*wide_args, **wide_kwargs)
    # The plain call settles the result's dtype and strides, and refuses what torch refuses.
    result = op(*args, **kwargs)
    outputs, values = (args[0], wide_args[0]) if result is None else (result, wide)
    for output, value in zip(tensors_in([outputs]), tensors_in([values]), strict=True):
        if output.dtype in _NARROW:
            output.copy_(value)
    return result


def _widened(value):
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    if isinstance(value, torch.Tensor):  # Always a copy, as the operator may write to it.
        return value.double() if value.dtype in _NARROW else value.clone()
    return value
