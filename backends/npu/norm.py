from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel import Kernel
from accel._dispatch._context import PLAIN_TYPES
from accel.backends.npu import limits
from accel.backends.npu.operators import guard_backward, promoted
from accel.ops._norm.layout import refuses_unrounded_gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not 2 <= x.dim() <= 8:
        return rms_norm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)
    return guard_backward(torch_npu.npu_rms_norm(*promoted(x, weight), float(eps))[0])


class _AddRmsNorm(torch.autograd.Function):
    """The operator has no backward, but that of the plain norm serves, on the sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        y, inverse_rms, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight, inverse_rms)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = torch_npu.npu_rms_norm_backward(dy.contiguous(), *ctx.saved_tensors)
        dx += dtotal
        return dx, dx, dweight, None


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> tuple[Tensor, Tensor]:
    x, residual, weight = promoted(x, residual, weight)
    if limits.needs_gradient(x, residual, weight):
        y, total = _AddRmsNorm.apply(x, residual, weight, float(eps))
    else:
        y, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, float(eps))
    return guard_backward(y), total


def _add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, _, _, total = torch_npu.npu_add_layer_norm(*promoted(x, residual, weight, bias), float(eps), True)
    return guard_backward(y), total


def _refuses_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    if type(x) not in PLAIN_TYPES and limits.needs_gradient(x, residual, weight, bias):
        return "the compiler cannot trace npu_add_layer_norm's backward"
    return limits.add_layer_norm(x, residual, weight, bias, eps)


KERNELS = [
    Kernel("rms_norm", rms_norm, refuses=limits.rms_norm, composite=True),
    Kernel(
        "add_rms_norm",
        _add_rms_norm,
        refuses=lambda *args: limits.add_rms_norm(*args[:3]) or refuses_unrounded_gradient(*args),
        composite=True,
    ),
    Kernel("add_layer_norm", _add_layer_norm, refuses=_refuses_layer_norm, composite=True),
]
