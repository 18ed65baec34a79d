"""CUDA's `_addmm_activation` on the CPU, whose own has the exact GELU, and rounds before it."""

import warnings

import torch
from torch.nn.functional import gelu

from rigs.formulas import require

_library = torch.library.Library("aten", "IMPL")


def _addmm_activation(bias, x, weight, *, beta=1, alpha=1, use_gelu=False):
    require(x.dim() == weight.dim() == 2 and bias.dtype == x.dtype == weight.dtype, "matrices of one dtype")
    with torch.autocast("cpu", enabled=False):
        total = torch.addmm(bias.float(), x.float(), weight.float(), beta=beta, alpha=alpha)
    return (gelu(total, approximate="tanh") if use_gelu else total.relu()).to(x.dtype)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that a kernel is being overridden
    _library.impl("_addmm_activation", _addmm_activation, "CPU")
