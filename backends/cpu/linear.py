"""For processors without bf16 instructions, where PyTorch's bf16 matmul runs at a small part of its fp32 speed."""

import torch
from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros
from accel.plugin import Gradients, Kernel, Needs, saves


def multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, *, accumulate: bool = False) -> Tensor:
    """Writes `a @ b.T + bias` to the contiguous `out`, or adds it."""
    a, b = (t if 1 in t.stride() else t.contiguous() for t in (a, b))
    (a_row, a_column), (b_row, b_column), (n, depth) = a.stride(), b.stride(), b.shape
    strides = {"a_row": a_row, "a_column": a_column, "b_row": b_row, "b_column": b_column}
    macros: Macros = {"X": a.dtype, "OUT": out.dtype}
    launcher = Launcher("matmul", "multiply", macros, m=len(a), n=n, depth=depth, accumulate=accumulate, **strides)
    launcher.launch(a=a, b=b, bias=None if bias is None else bias.contiguous(), c=out)
    return out


@saves("x", "weight", "bias")
def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, width = weight.shape
    return multiply(x.reshape(-1, width), weight, x.new_empty(*x.shape[:-1], outputs), bias)


def linear_backward(grad_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, needs: Needs) -> Gradients:
    outputs, width = weight.shape
    grad_out = grad_out.reshape(-1, outputs)
    return (
        multiply(grad_out, weight.T, x.new_empty(x.shape)) if needs.x else None,
        multiply(grad_out.T, x.reshape(-1, width).T, weight.new_empty(weight.shape)) if needs.weight else None,
        grad_out.sum(0, dtype=torch.float32).to(grad_out.dtype) if needs.bias else None,
    )


KERNEL = Kernel("linear", linear_forward, linear_backward)
