"""For processors without bf16 instructions, where PyTorch's bf16 matmul runs at a small part of its fp32 speed."""

from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from accel import Kernel
from accel.backends.cpu import build
from accel.backends.cpu.build import address


def multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, *, accumulate: bool = False) -> Tensor:
    """Writes `a @ b.T + bias` to the contiguous `out`, or adds it."""
    a, b = (t if 1 in t.stride() else t.contiguous() for t in (a, b))
    bias = None if bias is None else bias.contiguous()
    run, pack = build.function("matmul", "multiply", "P2qP2q2P5q", X=a.dtype, OUT=out.dtype)
    matrices = a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride(), address(bias), out.data_ptr()
    build.require_memory(run(pack(*matrices, a.shape[0], *b.shape, accumulate, get_num_threads())))
    return out


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, width = weight.shape
    return multiply(x.reshape(-1, width), weight, x.new_empty(*x.shape[:-1], outputs), bias)


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    outputs, width = weight.shape
    dy = dy.reshape(-1, outputs)
    return (
        multiply(dy, weight.T, x.new_empty(x.shape)) if needs[0] else None,
        multiply(dy.T, x.reshape(-1, width).T, weight.new_empty(weight.shape)) if needs[1] else None,
        dy.sum(0, dtype=torch.float32).to(dy.dtype) if needs[2] else None,
    )


KERNEL = Kernel("linear", _forward, _backward)
