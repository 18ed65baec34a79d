"""`npu_swiglu` takes gate and up as halves of one tensor."""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel import Kernel
from accel.backends.npu import limits
from accel.backends.npu.operators import guard_backward, promoted
from accel.ops._linear.matmul import product_into


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return guard_backward(torch_npu.npu_swiglu(torch.cat(promoted(gate, up), -1).contiguous(), -1))


def _project(rows: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """Each product is written straight to its half, so nothing is concatenated."""
    both = rows.new_empty(2 * rows.shape[0], gate_weight.shape[0])
    for half, weight in zip(both.chunk(2), (gate_weight, up_weight), strict=True):
        product_into(half, rows, weight.T)
    return both


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[1:]) else None, gate_weight, up_weight)
        return _project(rows, gate_weight, up_weight)

    @staticmethod
    def backward(ctx: Any, dboth: Tensor) -> tuple[Tensor | None, ...]:
        (rows, gate_weight, up_weight), (dgate, dup), needs = ctx.saved_tensors, dboth.chunk(2), ctx.needs_input_grad
        with torch.autocast("npu", enabled=False):
            return (
                torch.addmm(dgate @ gate_weight, dup, up_weight) if needs[0] else None,
                dgate.T @ rows if needs[1] else None,
                dup.T @ rows if needs[2] else None,
            )


def _linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    project = _Project.apply if limits.needs_gradient(x, gate_weight, up_weight) else _project
    both = project(x.reshape(-1, x.shape[-1]), gate_weight, up_weight)
    return guard_backward(torch_npu.npu_swiglu(both, 0)).view(*x.shape[:-1], -1)


KERNELS = [
    Kernel("swiglu", _swiglu, refuses=limits.swiglu, composite=True),
    Kernel("linear_swiglu", _linear_swiglu, refuses=limits.linear_swiglu, composite=True),
]
