"""`torch.compile`, which here compiles nothing and counts the calls that it would have."""

from functools import partial, wraps

import torch

from tests.support.pretend_gpu.counts import count_compiled


def _compile(model=None, *, disable=False, **options):
    from torch._dynamo import eval_frame

    if model is None:
        return partial(_compile, disable=disable, **options)
    if disable:
        return model

    def count(*_):
        if eval_frame._stance.stance != "force_eager":
            count_compiled(getattr(model, "__qualname__", type(model).__qualname__))

    if isinstance(model, torch.nn.Module):
        model.register_forward_pre_hook(count)
        return model

    @wraps(model)
    def counted(*args, **kwargs):
        count()
        return model(*args, **kwargs)

    return counted


def install():
    torch.compile = _compile
