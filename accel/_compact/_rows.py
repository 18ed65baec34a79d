"""Comparing and gathering the rows of a tensor."""

from typing import Any

import torch
from torch import Tensor

from accel._registry._op import at_least_float32

_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(rows: Tensor) -> Tensor:
    """An int64 for each row of a matrix. Equal rows have equal digests, and whoever finds those must still compare."""
    bits = rows.contiguous().view(_AS_INTEGERS[rows.element_size()])
    return bits.sum(-1, dtype=torch.promote_types(bits.dtype, torch.int32)).long()  # a wider sum would copy the rows


def chained(digests: Tensor) -> Tensor:
    """At each place of the last axis, a digest of all up to there, in their order."""
    return ((digests + 1) * _factors(digests.shape[-1], digests.device)).cumsum(-1)


def _factors(count: int, device: torch.device) -> Tensor:
    return (torch.arange(1, count + 1, device=device) * 48271 % 65537) * 2 + 1


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`. Where a row is taken several times, its gradients are summed in fp32."""
    gathered: Tensor = _Gather.apply(rows, index.to(rows.device))
    return gathered


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = rows.shape, index
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        wide = grad_output.to(at_least_float32(grad_output.dtype))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(grad_output.dtype), None
