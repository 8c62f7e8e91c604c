"""What torch refuses on CUDA under `torch.use_deterministic_algorithms(True)`.

It is the union over the releases from 2.8 on, so a newer one may allow some of it.
"""

import os
import warnings

import torch
from torch._prims_common import alert_not_deterministic

# By the name in the docstring of `use_deterministic_algorithms`: the aten operators behind it.
REFUSED = {
    "AvgPool3d": ["avg_pool3d_backward"],
    "AdaptiveAvgPool2d": ["_adaptive_avg_pool2d_backward"],
    "AdaptiveAvgPool3d": ["_adaptive_avg_pool3d_backward"],
    "MaxPool3d": ["max_pool3d_with_indices_backward"],
    "AdaptiveMaxPool2d": ["adaptive_max_pool2d_backward"],
    "AdaptiveMaxPool3d": ["adaptive_max_pool3d_backward"],
    "FractionalMaxPool2d": ["fractional_max_pool2d_backward"],
    "FractionalMaxPool3d": ["fractional_max_pool3d_backward"],
    "MaxUnpool1d": ["max_unpool2d"],
    "MaxUnpool2d": ["max_unpool2d"],
    "MaxUnpool3d": ["max_unpool3d"],
    "interpolate": [
        "upsample_linear1d_backward",
        "upsample_bilinear2d_backward",
        "upsample_bicubic2d_backward",
        "upsample_trilinear3d_backward",
        "_upsample_bilinear2d_aa_backward",
        "_upsample_bicubic2d_aa_backward",
    ],
    "ReflectionPad1d": ["reflection_pad1d_backward"],
    "ReflectionPad2d": ["reflection_pad2d_backward"],
    "ReflectionPad3d": ["reflection_pad3d_backward"],
    "NLLLoss": ["nll_loss2d_forward"],  # The kernel for [rows, classes] is deterministic.
    "CTCLoss": ["_ctc_loss_backward"],
    "EmbeddingBag": ["_embedding_bag_backward", "_embedding_bag_dense_backward"],
    "put_": ["put"],
    "histc": ["histc"],
    "bincount": ["bincount"],
    "kthvalue": ["kthvalue"],
    "median": ["median", "nanmedian"],
    "grid_sample": ["grid_sampler_2d_backward", "grid_sampler_3d_backward"],
    "cumsum": ["cumsum"],
    "scatter_reduce": ["scatter_reduce"],
    "index_reduce": ["index_reduce"],
    "resize_": [],  # Only of quantized tensors, for which the CPU raises too.
}
_OPERATORS = {operator for operators in REFUSED.values() for operator in operators}
_MAX_MODE = 2


def _sums_floats(args, kwargs):
    dtype = kwargs.get("dtype") or args[0].dtype
    return dtype.is_floating_point or dtype.is_complex


# Those that are refused only for some arguments.
_ONLY_IF = {
    "cumsum": _sums_floats,
    "bincount": lambda args, _: len(args) > 1 and args[1] is not None,
    "median": lambda args, _: len(args) > 1,  # Given a dimension, it returns indices.
    "nanmedian": lambda args, _: len(args) > 1,
    "scatter_reduce": lambda args, _: args[4] == "prod",
    "_embedding_bag_backward": lambda args, _: args[8] == _MAX_MODE,
    "_embedding_bag_dense_backward": lambda args, _: args[7] == _MAX_MODE,
}
_CUBLAS = {"mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv"}
_CUBLAS |= {"dot", "vdot"}
_CUBLAS_MESSAGE = (
    "Deterministic behavior was enabled with either `torch.use_deterministic_algorithms(True)` or "
    "`at::Context::setDeterministicAlgorithms(true)`, but this operation is not deterministic "
    "because it uses CuBLAS and you have CUDA >= 10.2. To enable deterministic behavior in this "
    "case, you must set an environment variable before running your PyTorch application: "
    "CUBLAS_WORKSPACE_CONFIG=:4096:8 or CUBLAS_WORKSPACE_CONFIG=:16:8."
)
_first_product = {}


def check(name, args, kwargs):
    if name in _CUBLAS:
        _check_cublas()
    elif name in _OPERATORS and (name not in _ONLY_IF or _ONLY_IF[name](args, kwargs)):
        alert_not_deterministic(f"{name}_cuda")


def _check_cublas():
    # torch reads the variable once, at the first product, whether or not the mode is on by then.
    config = _first_product.setdefault("config", os.environ.get("CUBLAS_WORKSPACE_CONFIG"))
    if config in (":4096:8", ":16:8") or not torch.are_deterministic_algorithms_enabled():
        return
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(_CUBLAS_MESSAGE)
    warnings.warn(_CUBLAS_MESSAGE, stacklevel=2)
