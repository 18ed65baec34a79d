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
    """A tensor as a matrix, whose rows lie along its last dimension."""

    height: int
    width: int
    stride: int
    """From one row to the next, in elements."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        """For a `tensor` whose rows `are_even`."""
        width, outer = tensor.shape[-1], _outer(tensor)
        return cls(tensor.numel() // width, width, outer[-1][1] if outer else width)

    @staticmethod
    def are_dense(tensor: Tensor) -> bool:
        """Whether each row of the `tensor` is contiguous."""
        return tensor.stride(-1) == 1 or tensor.shape[-1] == 1

    @staticmethod
    def are_even(tensor: Tensor) -> bool:
        """Whether the rows of the `tensor` are dense and one stride apart, as in a slice of a matrix's columns."""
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
    """A function that makes a new output at each call, for a plan to keep.

    Args:
        like: Gives the shape and the device. It is not held on to.
        dtype: The output's.
        same_order: Keep the order that `like`'s axes have in memory. Otherwise the output is contiguous.
    """
    shape, strides = tuple(like.shape), output_strides(like, same_order=same_order)
    if like.is_cpu and _empty_strided_cpu:
        return partial(_empty_strided_cpu, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=like.device)
