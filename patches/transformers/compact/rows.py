"""Comparing and gathering the rows of a tensor.

Digests and indices are int32 throughout `compact`, since an Ascend NPU leaves an int64 cumsum to its slow AI CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel._internal import at_least_float32

_AS_INTEGERS = {1: torch.uint8, 2: torch.int16}  # by size, and else int32


def digest(rows: Tensor) -> Tensor:
    """An int32 for each row of a matrix. Equal rows have equal digests, and whoever finds those must still compare."""
    if rows.is_floating_point():
        rows = rows.contiguous().view(_AS_INTEGERS.get(rows.element_size(), torch.int32))
    return rows.sum(-1, dtype=torch.int32)


def chained(digests: Tensor) -> Tensor:
    """At each place of the last axis, a digest of all up to there, in their order."""
    return running_total((digests + 1) * _factors(digests.shape[-1], digests.device))


def _factors(count: int, device: torch.device) -> Tensor:
    """Odd, and with no pattern, or rows of small ids would often collide. The squares just fit in int32."""
    linear = (numbered(count, device) + 1) * 28477 % 46337
    return linear * linear % 46337 * 46340 + linear * 2 + 1


def running_total(values: Tensor) -> Tensor:
    """Along the last axis."""
    return values.cumsum(-1, dtype=torch.int32)


def numbered(count: int, device: torch.device | str) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def earlier_equals(digests: Tensor) -> Tensor:
    """Along the last axis: the index of the nearest equal digest before each, or else its own index."""
    order = digests.float().sort(stable=True).indices  # an NPU sorts only floats on its AI cores
    in_order, own = digests.gather(-1, order), order.int()
    before = own.roll(1, -1)
    found = torch.where((before < own) & (in_order.roll(1, -1) == in_order), before, own)
    return found.gather(-1, order.float().argsort())


def after_the_backward(callback: Callable[[], None]) -> None:
    """From within one. What the callback raises comes out of the caller's `backward()`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`. Where a row is taken several times, its gradients are summed in fp32."""
    gathered: Tensor = _Gather.apply(rows, index.to(rows.device))
    return gathered


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = rows.shape, index
        ctx.set_materialize_grads(False)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, None]:
        if grad_output is None:
            return None, None
        wide = grad_output.to(at_least_float32(grad_output.dtype))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(grad_output.dtype), None
