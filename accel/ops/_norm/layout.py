"""The three norms as one pass over rows. A residual adds a sum, and a bias makes it LayerNorm."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._registry._kernel import Needs
from accel.ops._rows import Rows, allocator


@dataclass(frozen=True)
class NormLayout:
    """A norm's forward. Strides go from row to row, and the outputs are contiguous."""

    rows: int
    width: int
    x_stride: int
    residual_stride: int
    total_dtype: torch.dtype
    out_dtype: torch.dtype
    new_out: Callable[[], Tensor]
    new_total: Callable[[], Tensor]

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> "NormLayout":
        """For the op's `x`, `weight` and any `residual`, with even rows."""
        rows = Rows.of(x)
        total_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        out_dtype = torch.promote_types(total_dtype, weight.dtype)
        return cls(
            rows=rows.height,
            width=rows.width,
            x_stride=rows.stride,
            residual_stride=0 if residual is None else Rows.of(residual).stride,
            total_dtype=total_dtype,
            out_dtype=out_dtype,
            new_out=allocator(x, out_dtype),
            new_total=allocator(x, total_dtype),
        )

    @staticmethod
    def why_no_gradient(x: Tensor, residual: Tensor, weight: Tensor, round_sum: bool) -> str | None:
        """Why a kernel that saves the sum of `x` and `residual` cannot serve, given `weight` and `round_sum`."""
        if not round_sum and torch.is_grad_enabled() and any(t.requires_grad for t in (x, residual, weight)):
            return "its backward has only the rounded sum"
        return None


@dataclass(frozen=True)
class NormGradLayout:
    """A norm's backward. `x` is what was normalised: the sum, if there was a residual."""

    rows: int
    width: int
    grad_out_stride: int
    grad_total_stride: int
    x_stride: int
    centred: bool
    """Whether it is LayerNorm."""
    parameters: int
    """How many gradients of parameters to give: none if all are frozen, else the weight's and any bias's."""
    new_grad_x: Callable[[], Tensor]

    @classmethod
    def of(
        cls, grad_out: Tensor, grad_total: Tensor | None, x: Tensor, bias: Tensor | None, needs: Needs
    ) -> "NormGradLayout":
        """For a backward's `grad_out`, any `grad_total` and `x`, with even rows, and its `bias` and `needs`."""
        rows, centred = Rows.of(x), bias is not None
        trained = needs.weight or (centred and needs.bias)
        return cls(
            rows=rows.height,
            width=rows.width,
            grad_out_stride=Rows.of(grad_out).stride,
            grad_total_stride=0 if grad_total is None else Rows.of(grad_total).stride,
            x_stride=rows.stride,
            centred=centred,
            parameters=(2 if centred else 1) if trained else 0,
            new_grad_x=allocator(x, x.dtype),
        )
