from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.backends.npu.operators import promoted
from accel.ops.layouts import NormLayout
from accel.plugin import Kernel, differentiable_backward, find_op, is_plain


class _RmsNorm(torch.autograd.Function):
    """It saves and launches what the vendor's autograd does, but that has no second derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Any:
        out, inverse_rms = torch_npu.npu_rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_rms_gradients("rms_norm", ctx, ctx.needs_input_grad[:2], grad_out), None


def _rms_gradients(name: str, ctx: Any, needed: tuple[bool, bool], grad_out: Tensor) -> Any:
    x, weight, inverse_rms = ctx.saved_tensors
    if torch.is_grad_enabled():
        reference = partial(find_op("rms_norm").reference, eps=ctx.eps)
        return differentiable_backward(name, reference, (x, weight), needed, grad_out)
    return torch_npu.npu_rms_norm_backward(grad_out.contiguous(), x, weight, inverse_rms)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not 2 <= x.dim() <= 8:
        return rms_norm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)
    args = *promoted(x, weight), float(eps)
    out: Tensor = _RmsNorm.apply(*args) if limits.needs_gradient(x, weight) else torch_npu.npu_rms_norm(*args)[0]
    return out


class _AddRmsNorm(torch.autograd.Function):
    """The operator has no backward, but that of the plain norm serves, on the sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, inverse_rms, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight, inverse_rms)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return grad_total, grad_total, None, None
        grad_x, grad_weight = _rms_gradients("add_rms_norm", ctx, (True, ctx.needs_input_grad[2]), grad_out)
        if grad_total is not None:
            grad_x = grad_x + grad_total if torch.is_grad_enabled() else grad_x.add_(grad_total)
        return grad_x, grad_x, grad_weight, None


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> tuple[Tensor, Tensor]:
    x, residual, weight = promoted(x, residual, weight)
    if limits.needs_gradient(x, residual, weight):
        out, total = _AddRmsNorm.apply(x, residual, weight, float(eps))
    else:
        out, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, float(eps))
    return out, total


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        out, mean, inverse_std, total = torch_npu.npu_add_layer_norm(x, residual, weight, bias, eps, True)
        ctx.save_for_backward(x, residual, weight, bias, inverse_std, mean)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return grad_total, grad_total, None, None, None
        x, residual, weight, bias, inverse_std, mean = ctx.saved_tensors
        if torch.is_grad_enabled():
            name, args = "add_layer_norm", (x, residual, weight, bias, ctx.eps)
            reference, needed = find_op(name).reference, ctx.needs_input_grad
            return tuple(differentiable_backward(name, reference, args, needed, grad_out, grad_total))
        grad_total = None if grad_total is None else grad_total.contiguous()
        backward = torch.ops.npu.npu_add_layer_norm_backward
        return *backward(grad_out.contiguous(), x, residual, inverse_std, mean, weight, grad_total), None


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tensors = promoted(x, residual, weight, bias)
    if limits.needs_gradient(*tensors):
        out, total = _AddLayerNorm.apply(*tensors, float(eps))
    else:
        out, _, _, total = torch_npu.npu_add_layer_norm(*tensors, float(eps), True)
    return out, total


def _refuses_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> str | None:
    return limits.add_rms_norm(x, residual, weight) or NormLayout.why_no_gradient(x, residual, weight, round_sum)


def _refuses_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    if not is_plain(x) and limits.needs_gradient(x, residual, weight, bias):
        return "torch.compile cannot trace the backward of npu_add_layer_norm"
    return limits.add_layer_norm(x, residual, weight, bias, eps)


KERNELS = [
    Kernel("rms_norm", rms_norm, refuses=limits.rms_norm, composite=True),
    Kernel("add_rms_norm", add_rms_norm, refuses=_refuses_add_rms_norm, composite=True),
    Kernel("add_layer_norm", add_layer_norm, refuses=_refuses_layer_norm, composite=True),
]
