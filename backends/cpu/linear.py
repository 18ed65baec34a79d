"""PyTorch's matmul is slow in bf16 on processors without bf16 instructions, and in fp32 on a few rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.backends.cpu import build
from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import Rows, allocator
from accel.plugin import Gradients, Kernel, Needs, NoGain, planned, saves

_FEW_ROWS = 16  # where the CPU has bf16 instructions, on which more have not been measured


def _launcher(a: Tensor, b: Tensor, out_dtype: torch.dtype, *, accumulate: bool = False) -> Launcher:
    (a_row, a_column), (b_row, b_column), (n, depth) = a.stride(), b.stride(), b.shape
    strides = {"a_row": a_row, "a_column": a_column, "b_row": b_row, "b_column": b_column}
    macros: Macros = {"X": a.dtype, "OUT": out_dtype}
    return Launcher("matmul", "multiply", macros, m=len(a), n=n, depth=depth, accumulate=accumulate, **strides)


def _has_a_dense_axis(matrix: Tensor) -> bool:
    return matrix.dim() == 2 and 1 in matrix.stride()


def multiply(a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool = False) -> Tensor:
    """Writes `a @ b.T` to the contiguous `out`, or adds it."""
    a, b = (t if _has_a_dense_axis(t) else t.contiguous() for t in (a, b))
    _launcher(a, b, out.dtype, accumulate=accumulate).launch(a=a, b=b, c=out)
    return out


@dataclass(frozen=True)
class LinearPlan:
    launcher: Launcher
    new_out: Callable[[], Tensor]


def _plan(x: Tensor, weight: Tensor) -> LinearPlan:
    outputs, width = weight.shape
    like_out = x[..., :1].expand(*x.shape[:-1], outputs)
    return LinearPlan(_launcher(x.view(-1, width), weight, x.dtype), allocator(like_out, x.dtype))


@planned(_plan, x=lambda x: _has_a_dense_axis(x) or Rows.are_even(x), weight=_has_a_dense_axis)
@saves("x", "weight", "bias")
def linear_forward(plan: LinearPlan, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = plan.new_out()
    plan.launcher.launch(a=x, b=weight, bias=bias, c=out)
    return out


def linear_backward(grad_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, needs: Needs) -> Gradients:
    outputs, width = weight.shape
    grad_out = grad_out.reshape(-1, outputs)
    return (
        multiply(grad_out, weight.T, x.new_empty(x.shape)) if needs.x else None,
        multiply(grad_out.T, x.reshape(-1, width).T, weight.new_empty(weight.shape)) if needs.weight else None,
        grad_out.sum(0, dtype=torch.float32).to(grad_out.dtype) if needs.bias else None,
    )


def _refuses(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if x.dtype == torch.float32 and not build.has_fma():
        return NoGain("in fp32 it needs an x86 CPU with fused multiply-add")
    return None


def _refuses_all_but_decoding(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if x.dtype != torch.float32 or x.numel() > _FEW_ROWS * x.shape[-1]:
        return NoGain(f"PyTorch's matmul is slow only for matrices of up to {_FEW_ROWS} rows in fp32")
    return _refuses(x, weight, bias)


KERNEL = Kernel("linear", linear_forward, linear_backward, refuses=_refuses)
DECODING_KERNEL = Kernel("linear", linear_forward, refuses=_refuses_all_but_decoding)
