"""The norms as one pass over rows. A residual adds a sum, a bias makes it LayerNorm, and a gate scales the result."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._registry._kernel import Needs
from accel.ops._rows import Rows, allocator


def _stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else Rows.of(tensor).stride


@dataclass(frozen=True)
class NormLayout:
    """The sizes, strides, dtypes and output allocators for the forward of a norm.

    Each stride is the distance from one row to the next. The outputs are contiguous.
    """

    rows: int
    width: int
    eps: float
    x_stride: int
    residual_stride: int
    gate_stride: int
    centred: bool
    """Whether the op is LayerNorm, which subtracts the mean."""
    zero_centred: bool
    """Whether the scale is 1 + weight. Nothing is then rounded before the end."""
    gated: bool
    round_sum: bool
    x_dtype: torch.dtype
    residual_dtype: torch.dtype | None
    weight_dtype: torch.dtype
    total_dtype: torch.dtype
    out_dtype: torch.dtype
    new_out: Callable[[], Tensor]
    new_total: Callable[[], Tensor]

    @classmethod
    def of(
        cls,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        bias: Tensor | None = None,
        gate: Tensor | None = None,
        round_sum: bool = True,
        zero_centred: bool = False,
    ) -> "NormLayout":
        """Returns the layout for the op's `x`, `weight` and `eps`, and any `residual`, `bias`, `gate` or `round_sum`.

        The tensors must pass `Rows.are_even`. With `zero_centred`, the scale is `1 + weight`.
        """
        rows = Rows.of(x)
        total_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        keeps_dtype = zero_centred or gate is not None
        out_dtype = total_dtype if keeps_dtype else torch.promote_types(total_dtype, weight.dtype)
        return cls(
            rows=rows.height,
            width=rows.width,
            eps=float(eps),
            x_stride=rows.stride,
            residual_stride=_stride(residual),
            gate_stride=_stride(gate),
            centred=bias is not None,
            zero_centred=zero_centred,
            gated=gate is not None,
            round_sum=round_sum,
            x_dtype=x.dtype,
            residual_dtype=None if residual is None else residual.dtype,
            weight_dtype=weight.dtype,
            total_dtype=total_dtype,
            out_dtype=out_dtype,
            new_out=allocator(x, out_dtype),
            new_total=allocator(x, total_dtype),
        )

    @staticmethod
    def why_no_gradient(x: Tensor, residual: Tensor, weight: Tensor, round_sum: bool) -> str | None:
        """Returns why saving the sum of `x` and `residual` is not enough, given `weight` and `round_sum`, or None."""
        if not round_sum and torch.is_grad_enabled() and any(t.requires_grad for t in (x, residual, weight)):
            return "the gradients need the unrounded sum, and the kernel saves only the rounded one"
        return None


@dataclass(frozen=True)
class NormGradLayout:
    """The sizes, strides, dtypes and output allocator for the backward of a norm.

    Here `x` is the tensor that was normalised, which is the sum if there was a residual.
    """

    rows: int
    width: int
    eps: float
    grad_out_stride: int
    grad_total_stride: int
    x_stride: int
    gate_stride: int
    centred: bool
    zero_centred: bool
    gated: bool
    summed: bool
    """Whether there was a residual."""
    parameters: int
    """The number of parameter gradients to compute. It is 0 if all are frozen, and otherwise 1, or 2 with a bias."""
    device: torch.device
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    out_dtype: torch.dtype
    new_grad_x: Callable[[], Tensor]

    @classmethod
    def of(
        cls,
        grad_out: Tensor,
        x: Tensor,
        weight: Tensor,
        eps: float,
        needs: Needs,
        grad_total: Tensor | None = None,
        bias: Tensor | None = None,
        gate: Tensor | None = None,
        zero_centred: bool = False,
    ) -> "NormGradLayout":
        """Returns the layout for `grad_out`, `x`, `weight`, `eps` and `needs`, and any `grad_total`, `bias` or `gate`.

        The tensors must pass `Rows.are_even`. With `zero_centred`, the scale is `1 + weight`.
        """
        rows, centred = Rows.of(x), bias is not None
        trained = needs.weight or (centred and needs.bias)
        return cls(
            rows=rows.height,
            width=rows.width,
            eps=float(eps),
            grad_out_stride=_stride(grad_out),
            grad_total_stride=_stride(grad_total),
            x_stride=rows.stride,
            gate_stride=_stride(gate),
            centred=centred,
            zero_centred=zero_centred,
            gated=gate is not None,
            summed=grad_total is not None,
            parameters=(2 if centred else 1) if trained else 0,
            device=x.device,
            x_dtype=x.dtype,
            weight_dtype=weight.dtype,
            out_dtype=grad_out.dtype,
            new_grad_x=allocator(x, x.dtype),
        )
