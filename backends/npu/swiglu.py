"""`npu_swiglu` takes gate and up as halves of one tensor."""

from typing import Any

import torch
import torch_npu
from torch import _VF, Tensor

from accel.backends.npu import limits
from accel.backends.npu.operators import promoted
from accel.plugin import Kernel, differentiable_backward, find_op, matmul_into


class _SwiGLU(torch.autograd.Function):
    """It saves and launches what the vendor's autograd does, but that has no second derivative."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, dim: int, name: str) -> Any:
        ctx.save_for_backward(gate_up)
        ctx.dim, ctx.op = dim, name
        return torch_npu.npu_swiglu(gate_up, dim)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_backward(ctx.op, _plainly, (gate_up, ctx.dim), (True, False), grad_output), None
        return torch.ops.npu.npu_swiglu_backward(grad_output.contiguous(), gate_up, ctx.dim), None, None


def _plainly(gate_up: Tensor, dim: int) -> Any:
    return find_op("swiglu").reference(*gate_up.chunk(2, dim))


def swiglu_of_halves(gate_up: Tensor, dim: int, name: str) -> Tensor:
    """`name` is that of the op which this is a part of."""
    needs_gradient = limits.needs_gradient(gate_up)
    out: Tensor = _SwiGLU.apply(gate_up, dim, name) if needs_gradient else torch_npu.npu_swiglu(gate_up, dim)
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return swiglu_of_halves(_VF.cat(promoted(gate, up), -1).contiguous(), -1, "swiglu")


def _project(rows: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """Each matmul is written straight to its half, so nothing is concatenated."""
    gate_up = rows.new_empty(2 * rows.shape[0], gate_weight.shape[0])
    for half, weight in zip(gate_up.chunk(2), (gate_weight, up_weight), strict=True):
        matmul_into(half, rows, weight.T)
    return gate_up


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[1:]) else None, gate_weight, up_weight)
        return _project(rows, gate_weight, up_weight)

    @staticmethod
    def backward(ctx: Any, grad_gate_up: Tensor) -> tuple[Tensor | None, ...]:
        (rows, gate_weight, up_weight), (grad_gate, grad_up), needs = (
            ctx.saved_tensors,
            grad_gate_up.chunk(2),
            ctx.needs_input_grad,
        )
        with torch.autocast("npu", enabled=False):  # CANN's addmm would move four times as much as add_
            return (
                (grad_gate @ gate_weight).add_(grad_up @ up_weight) if needs[0] else None,
                grad_gate.T @ rows if needs[1] else None,
                grad_up.T @ rows if needs[2] else None,
            )


def linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    project = _Project.apply if limits.needs_gradient(x, gate_weight, up_weight) else _project
    gate_up = project(x.reshape(-1, x.shape[-1]), gate_weight, up_weight)
    return swiglu_of_halves(gate_up, 0, "linear_swiglu").view(*x.shape[:-1], -1)


KERNELS = [
    Kernel("swiglu", swiglu, refuses=limits.swiglu, composite=True),
    Kernel("linear_swiglu", linear_swiglu, refuses=limits.linear_swiglu, composite=True),
]
