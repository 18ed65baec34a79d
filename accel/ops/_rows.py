"""Tensors as rows, which is how most kernels see them."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

# What Inductor's code allocates with. Skipping the dispatcher saves a tenth of a one-token call.
_empty_strided_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


def has_dense_rows(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def has_even_rows(tensor: Tensor) -> bool:
    """Whether the rows are dense and one step apart, as those of a matrix or of a slice of its columns."""
    outer = _outer(tensor)
    return has_dense_rows(tensor) and all(step == n * inner for (_, step), (n, inner) in pairwise(outer))


def row_step(tensor: Tensor | None) -> int:
    """For a tensor with even rows, or an absent one."""
    if tensor is None:
        return 0
    outer = _outer(tensor)
    return outer[-1][1] if outer else tensor.shape[-1]


def _outer(tensor: Tensor) -> list[tuple[int, int]]:
    return [(n, step) for n, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if n > 1]


def rows_and_width(tensor: Tensor) -> tuple[int, int]:
    return tensor.numel() // tensor.shape[-1], tensor.shape[-1]


def output_strides(model: Tensor, *, same_order: bool = False) -> tuple[int, ...]:
    """For a dense tensor of `model`'s shape: contiguous, or with its axes in the `same_order`."""
    order = list(range(model.dim() - 1))
    if same_order and all(model.stride()):
        order.sort(key=model.stride, reverse=True)
    strides, step = [1] * model.dim(), model.shape[-1]
    for axis in reversed(order):
        strides[axis], step = step, step * model.shape[axis]
    return tuple(strides)


def allocator(model: Tensor, dtype: torch.dtype, *, same_order: bool = False) -> Callable[[], Tensor]:
    """Makes outputs of `model`'s shape on its device."""
    layout = tuple(model.shape), output_strides(model, same_order=same_order)
    if model.is_cpu and _empty_strided_cpu:
        return partial(_empty_strided_cpu, *layout, dtype)
    return partial(torch.empty_strided, *layout, dtype=dtype, device=model.device)
