"""Rotary's tensors as [batch, tokens, heads, width], whatever the order of their axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.ops._rows import allocator, output_strides


@dataclass(frozen=True)
class RotaryLayout:
    """The sizes, strides, dtypes and output allocators for `rotary_qk`, or for `rotary_mul` as a q without a k.

    The backward has the same layout, with gradients in place of q and k.
    """

    batches: int
    tokens: int
    half: int
    """Half of the head dimension."""
    q_heads: int
    k_heads: int
    strides: dict[str, int]
    """The strides by tensor and axis, with keys such as `q_out_token`. A broadcast axis has the stride 0.

    The tensors are q, k, q_out, k_out, cos and sin. The axes are batch, token and head.
    """
    x_dtype: torch.dtype
    table_dtype: torch.dtype
    product_dtype: torch.dtype
    """The dtype to which stock rounds `x * cos`."""
    out_dtype: torch.dtype
    new_q: Callable[[], Tensor]
    new_k: Callable[[], Tensor]

    @classmethod
    def of(cls, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, upcast: bool) -> "RotaryLayout":
        """Returns the layout for the op's `q`, `k` (or None), `cos`, `sin` and `upcast`.

        The tensors must pass `Rows.are_dense`, and `why_not` must have accepted them.
        """
        other = q if k is None else k
        order = cls.axes(q, other, cos)
        out_dtype = q.dtype if upcast else torch.promote_types(q.dtype, cos.dtype)
        strides = _strides("cos", cos, cos.stride(), order[:2]) | _strides("sin", sin, sin.stride(), order[:2])
        for name, x in (("q", q), ("k", other)):
            # Stock keeps the order of the axes too, which spares attention a transposing copy.
            strides |= _strides(name, x, x.stride(), order)
            strides |= _strides(f"{name}_out", x, output_strides(x, same_order=True), order)
        batches, tokens, q_heads = (_padded(q.shape, 1)[axis] for axis in order)
        return cls(
            batches=batches,
            tokens=tokens,
            half=q.shape[-1] // 2,
            q_heads=q_heads,
            k_heads=0 if k is None else _padded(k.shape, 1)[order[2]],
            strides=strides,
            x_dtype=q.dtype,
            table_dtype=cos.dtype,
            product_dtype=torch.float32 if upcast else out_dtype,
            out_dtype=out_dtype,
            new_q=allocator(q, out_dtype, same_order=True),
            new_k=allocator(other, out_dtype, same_order=True),
        )

    @staticmethod
    def axes(q: Tensor, k: Tensor, cos: Tensor) -> tuple[int, int, int]:
        """Returns the batch, token and head axes of `q`, `k` and `cos`, once they are broadcast to four dimensions."""
        heads = _axis_of_heads(q, k, cos)
        assert heads is not None, "why_not refuses these"
        batch, tokens = (axis for axis in range(3) if axis != heads)
        return batch, tokens, heads

    @staticmethod
    def why_not(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
        """Returns why `q`, `k`, `cos` and `sin` do not fit this layout, or None. For `rotary_mul`, pass x twice."""
        if cos.shape != sin.shape or cos.dtype != sin.dtype:
            return "cos and sin differ in shape or dtype"
        if q.dtype != k.dtype or q.dim() != k.dim():
            return "q and k differ in dtype or in their number of dimensions"
        if q.dim() > 4:
            return "the input has more than four dimensions"
        for x in (q, k):
            sizes = zip(cos.shape[::-1], x.shape[::-1], strict=False)
            if cos.dim() > x.dim() or any(size != 1 and size != full for size, full in sizes):
                return "cos and sin are larger than the tensor that they rotate"
        if _axis_of_heads(q, k, cos) is None:
            return "the input has no head axis along which cos and sin are shared"
        return None


def _axis_of_heads(q: Tensor, k: Tensor, cos: Tensor) -> int | None:
    """cos is the same for all heads, and q and k differ only in their number."""
    q_shape, k_shape, cos_shape = (_padded(t.shape, 1) for t in (q, k, cos))
    fitting = [
        axis
        for axis in range(3)
        if cos_shape[axis] == 1 and all(q_shape[other] == k_shape[other] for other in range(3) if other != axis)
    ]
    # In every common layout the heads come after the batch, even if there is only one.
    several = [axis for axis in fitting if axis > 0 and q_shape[axis] > 1]
    return (several or fitting)[-1] if fitting else None


def _strides(name: str, x: Tensor, strides: Sequence[int], order: Sequence[int]) -> dict[str, int]:
    shape, strides = _padded(x.shape, 1), _padded(strides, 0)
    named = zip(("batch", "token", "head"), order, strict=False)
    return {f"{name}_{along}": strides[axis] if shape[axis] > 1 else 0 for along, axis in named}


def _padded(values: Sequence[int], fill: int) -> tuple[int, ...]:
    """A shape or strides extended to four dimensions, as broadcasting would."""
    return (fill,) * (4 - len(values)) + tuple(values)
