"""Matmuls where autograd and the plain operator are not enough."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from accel._dispatch._accuracy import maker, relative_error
from accel._dispatch._select import is_offered
from accel._registry._op import is_autocasting
from accel._support._log import note_fallback
from accel.ops._linear import linear

_SLICE = 4096


def is_slow(x: Tensor) -> bool:
    """Whether PyTorch's matmul of `x` is slow, which a backend shows by offering a `linear`."""
    if not (isinstance(x, Tensor) and is_offered("linear", x.device)):  # torch.fx passes proxies
        return False
    return (torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype) == torch.bfloat16


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, weight, bias) if is_slow(x) else functional.linear(x, weight, bias)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """`total = beta * total + a @ b`, without rounding the matmul to a narrower dtype than the total's."""
    if a.dtype != total.dtype and _has_wide_addmm(a.device, a.dtype):
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
        return
    if not beta:
        total.zero_()  # some of an NPU's paths would multiply what was there by 0
    if a.dtype == total.dtype:
        total.addmm_(a, b)
        return
    note_fallback("lm_head", a.device, "PyTorch has no matmul with an fp32 result here, so gradients are taken in fp32")
    for k in range(0, len(b), _SLICE):
        wide = b[k : k + _SLICE].to(total.dtype)
        for i in range(0, len(a), _SLICE):
            total[i : i + _SLICE].addmm_(a[i : i + _SLICE, k : k + _SLICE].to(wide), wide)


@functools.cache
def _has_wide_addmm(device: torch.device, dtype: torch.dtype) -> bool:
    """GPUs have one in recent releases. Like any kernel, it is checked before it is trusted."""
    make = maker(device, dtype)
    a, b, total = make(32, 48).T, make(32, 64), torch.full((48, 64), torch.nan, dtype=torch.float32, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    except (RuntimeError, TypeError):
        return False
    return relative_error(total, 2 * a.cpu().double() @ b.cpu().double()) < 1e-5
