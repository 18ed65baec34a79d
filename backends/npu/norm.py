from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.backends.npu.operators import guard_backward, promoted
from accel.ops.layouts import NormLayout
from accel.plugin import Kernel, is_plain


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not 2 <= x.dim() <= 8:
        return rms_norm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)
    return guard_backward(torch_npu.npu_rms_norm(*promoted(x, weight), float(eps))[0])


class _AddRmsNorm(torch.autograd.Function):
    """The operator has no backward, but that of the plain norm serves, on the sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, inverse_rms, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight, inverse_rms)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = torch_npu.npu_rms_norm_backward(grad_out.contiguous(), *ctx.saved_tensors)
        grad_x += grad_total
        return grad_x, grad_x, grad_weight, None


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> tuple[Tensor, Tensor]:
    x, residual, weight = promoted(x, residual, weight)
    if limits.needs_gradient(x, residual, weight):
        out, total = _AddRmsNorm.apply(x, residual, weight, float(eps))
    else:
        out, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, float(eps))
    return guard_backward(out), total


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, _, _, total = torch_npu.npu_add_layer_norm(*promoted(x, residual, weight, bias), float(eps), True)
    return guard_backward(out), total


def _refuses_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> str | None:
    return limits.add_rms_norm(x, residual, weight) or NormLayout.why_no_gradient(x, residual, weight, round_sum)


def _refuses_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    if not is_plain(x) and limits.needs_gradient(x, residual, weight, bias):
        return "the compiler cannot trace npu_add_layer_norm's backward"
    return limits.add_layer_norm(x, residual, weight, bias, eps)


KERNELS = [
    Kernel("rms_norm", rms_norm, refuses=limits.rms_norm, composite=True),
    Kernel("add_rms_norm", add_rms_norm, refuses=_refuses_add_rms_norm, composite=True),
    Kernel("add_layer_norm", add_layer_norm, refuses=_refuses_layer_norm, composite=True),
]
