from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.backends.npu.norm import rms_norm
from accel.backends.npu.operators import promoted
from accel.ops.layouts import RotaryLayout
from accel.plugin import Kernel, differentiable_backward, find_op


class _Rotate(torch.autograd.Function):
    """The vendor's autograd saves x, which only the gradients of cos and sin would need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return torch_npu.npu_rotary_mul(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grad_output.contiguous()
        args = grad_output.detach(), *ctx.saved_tensors  # the first stands for x, with its shape and dtype
        if torch.is_grad_enabled():
            reference = find_op("rotary_mul").reference
            return tuple(differentiable_backward("rotary_mul", reference, args, ctx.needs_input_grad, grad_output))
        return torch_npu.npu_rotary_mul_backward(grad_output, *args)[0], None, None


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # [batch, tokens, heads, width] is how attention's tensors lie in memory, so nothing is copied.
    # It is also the layout that stays fast for heads of 72.
    order = RotaryLayout.axes(x, x, cos)
    shape = x.shape
    x, cos, sin = (t[(None,) * (4 - t.dim())].permute(*order, 3) for t in promoted(x, cos, sin))
    if cos.shape[1] != x.shape[1]:  # the operator does not broadcast along the tokens
        cos, sin = (t.expand(-1, x.shape[1], -1, -1).contiguous() for t in (cos, sin))
    rotate = _Rotate.apply if limits.needs_gradient(x) else torch_npu.npu_rotary_mul
    out: Tensor = rotate(x, cos, sin)
    return out.movedim((0, 1, 2), order).view(shape)


def norm_rotary_qk(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    q, k, cos, sin = rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps), cos.unsqueeze(-2), sin.unsqueeze(-2)
    if not k.dim() == cos.dim() == sin.dim() == 4 or limits.apply_rotary_pos_emb(q, k, cos, sin):
        return rotary_mul(q, cos, sin), rotary_mul(k, cos, sin)
    # One launch for both. It has no backward, and overwrites q and k, which are the norms' results and so ours.
    q, k = torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin)
    return q, k


KERNELS = [
    Kernel("rotary_mul", rotary_mul, refuses=limits.rotary_mul, composite=True),
    Kernel("norm_rotary_qk", norm_rotary_qk, refuses=limits.norm_rotary_qk, composite=True),
]
