"""A row is one token's visit to one expert. Sorted by expert, the rows make one grouped product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._dispatch._autograd import refuse_second_derivative
from accel._dispatch._composite import sample_by_sample


class Routing(NamedTuple):
    visits: Tensor
    """For each row, `token * k + slot`."""
    rows: Tensor
    """The inverse, as [tokens, k]."""
    ends: Tensor
    """Where each expert's rows end."""


def route(chosen: Tensor, count: int) -> Routing:
    """On the device, and the same every time."""
    # Short keys take a radix sort fewer passes.
    experts, visits = chosen.flatten().to(torch.int16 if count < 2**15 else torch.int32).sort(stable=True)
    numbers = torch.arange(max(count, len(visits)), device=chosen.device)
    ends = torch.searchsorted(experts, numbers[:count].to(experts.dtype), right=True, out_int32=True)
    rows = torch.empty_like(visits).scatter_(0, visits, numbers[: len(visits)])
    return Routing(visits, rows.view(chosen.shape), ends)


@dataclass(frozen=True)
class Grouped:
    """A backend's grouped products. Each takes the groups' bounds last, in a form of the backend's choosing."""

    multiply: Callable[[Tensor, Tensor, Any], Tensor]
    """[rows, k] and [groups, k, n] give [rows, n]."""
    outer: Callable[[Tensor, Tensor, Any], Tensor]
    """[rows, m] and [rows, n] give [groups, m, n], with zeros for a group without rows."""

    def linear(self, rows: Tensor, weight: Tensor, bounds: Any) -> Tensor:
        result: Tensor = _Linear.apply(rows, weight, bounds, self)
        return result

    def weight_gradient(self, dy: Tensor, rows: Tensor, weight: Tensor, bounds: Any) -> Tensor:
        """Laid out as the weight is, or autograd would copy it."""
        return self.outer(dy, rows, bounds) if weight.stride(2) == 1 else self.outer(rows, dy, bounds).mT


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bounds: Any, grouped: Grouped) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.bounds, ctx.grouped = bounds, grouped
        return grouped.multiply(rows, weight.mT, bounds)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the experts op", "Use accel.patch_all(skip='experts')")
        (rows, weight), dy = ctx.saved_tensors, dy.contiguous()
        drows = ctx.grouped.multiply(dy, weight, ctx.bounds) if ctx.needs_input_grad[0] else None
        return drows, None if rows is None else ctx.grouped.weight_gradient(dy, rows, weight, ctx.bounds), None, None
