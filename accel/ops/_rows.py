"""Tensors as rows, which is how most kernels see them."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# What Inductor's code allocates with. Skipping the dispatcher saves a tenth of a one-token call.
_empty_strided_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


class Rows(NamedTuple):
    """Describes a tensor as a matrix whose rows lie along its last dimension.

    Attributes:
        height: The number of rows.
        width: The length of a row.
        stride: The distance from one row to the next, in elements.
    """

    height: int
    width: int
    stride: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        """Returns the description of a `tensor` that passes `are_even`."""
        width, outer = tensor.shape[-1], _outer(tensor)
        return cls(tensor.numel() // width, width, outer[-1][1] if outer else width)

    @staticmethod
    def are_dense(tensor: Tensor) -> bool:
        """Returns whether each row of the `tensor` is contiguous."""
        return tensor.stride(-1) == 1 or tensor.shape[-1] == 1

    @staticmethod
    def are_even(tensor: Tensor) -> bool:
        """Returns whether the rows of the `tensor` are contiguous and evenly spaced, as in a slice of columns."""
        nested = all(stride == size * inner for (_, stride), (size, inner) in pairwise(_outer(tensor)))
        return Rows.are_dense(tensor) and nested


def _outer(tensor: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each leading axis that has several elements."""
    return [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]


def output_strides(like: Tensor, *, same_order: bool = False) -> tuple[int, ...]:
    order = list(range(like.dim() - 1))
    if same_order and all(like.stride()):
        order.sort(key=like.stride, reverse=True)
    strides, stride = [1] * like.dim(), like.shape[-1]
    for axis in reversed(order):
        strides[axis] = stride
        stride *= like.shape[axis]
    return tuple(strides)


def allocator(like: Tensor, dtype: torch.dtype, *, same_order: bool = False) -> Callable[[], Tensor]:
    """Returns a function that allocates a new output at each call. A plan can keep that function.

    Args:
        like: A tensor with the shape and device of the output. No reference to it is kept.
        dtype: The dtype of the output.
        same_order: Whether the output keeps the order that the axes of `like` have in memory. Otherwise it is
            contiguous.
    """
    shape, strides = tuple(like.shape), output_strides(like, same_order=same_order)
    if like.is_cpu and _empty_strided_cpu:
        return partial(_empty_strided_cpu, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=like.device)
