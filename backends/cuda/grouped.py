"""Grouped matmuls. PyTorch's are the faster where it has a kernel; elsewhere it reads the bounds on the host."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import launch, power_of_two, tiles
from accel.ops.layouts import GroupedMatmul


@triton.jit
def _bounds(group_ends_ptr: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tl.tensor:
    start = tl.load(group_ends_ptr + group - 1, (group > 0) & (group < groups), other=0)
    return start, tl.load(group_ends_ptr + group, group < groups, other=0)


@triton.jit
def add_matmul(total: tl.tensor, a: tl.tensor, b: tl.tensor, always: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        # One long chain of sums is less exact than stock's. The choice keeps the compiler from joining the two.
        return total + tl.where(always, tl.dot(a, b, input_precision="ieee"), 0.0)
    return tl.dot(a, b, total)


@triton.jit
def grouped_multiply(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    group_ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    groups: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    group_stride: tl.tensor,
    depth_stride: tl.tensor,
    width_stride: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The launch has room for a part-filled tile in each group. Programs past the last tile do nothing."""
    across = tl.cdiv(width, COLUMNS)
    tile, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    starts, ends = _bounds(group_ends_ptr, tl.arange(0, GROUPS), groups)
    heights = tl.cdiv(ends - starts, ROWS)
    is_before = tl.cumsum(heights, 0) <= tile
    group = tl.sum(is_before.to(tl.int32), 0)
    if group < groups:
        start, end = _bounds(group_ends_ptr, group, groups)
        row = (start + (tile - tl.sum(tl.where(is_before, heights, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]).to(
            tl.int64
        )
        columns_ptr = b_ptr + group.to(tl.int64) * group_stride + column.to(tl.int64) * width_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, depth, DEPTH):
            k = first + tl.arange(0, DEPTH)
            a = tl.load(a_ptr + row * depth + k[None, :], (row < end) & (k[None, :] < depth), other=0.0)
            b = tl.load(
                columns_ptr + k[:, None].to(tl.int64) * depth_stride, (k[:, None] < depth) & (column < width), other=0.0
            )
            total = add_matmul(total, a, b, first >= 0)
        tl.store(out_ptr + row * width + column, total, (row < end) & (column < width))


@triton.jit
def grouped_outer(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    group_ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    group, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row = tile // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, end = _bounds(group_ends_ptr, group, groups)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        k = (first + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(a_ptr + k[None, :] * height + row, (k[None, :] < end) & (row < height), other=0.0)
        b = tl.load(b_ptr + k[:, None] * width + column, (k[:, None] < end) & (column < width), other=0.0)
        total = add_matmul(total, a, b, first >= 0)
    tl.store(out_ptr + (group.to(tl.int64) * height + row) * width + column, total, (row < height) & (column < width))


def _tile(dtype: torch.dtype) -> dict[str, int]:
    side, depth = (64, 16) if dtype == torch.float32 else (128, 32)
    return {"ROWS": side, "COLUMNS": side, "DEPTH": depth, "num_warps": 8}


def _multiply(rows: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    (groups, depth, width), tile = weight.shape, _tile(rows.dtype)
    group_stride, depth_stride, width_stride = weight.stride()
    out = rows.new_empty(len(rows), width)
    programs = (len(rows) // tile["ROWS"] + min(groups, len(rows))) * tiles(width, tile["COLUMNS"])
    launch(
        grouped_multiply,
        programs,
        {"a": rows, "b": weight, "group_ends": group_ends, "out": out},
        groups=groups,
        depth=depth,
        width=width,
        group_stride=group_stride,
        depth_stride=depth_stride,
        width_stride=width_stride,
        GROUPS=power_of_two(groups),
        **tile,
    )
    return out


def _outer(a: Tensor, b: Tensor, group_ends: Tensor) -> Tensor:
    groups, height, width, tile = len(group_ends), a.shape[1], b.shape[1], _tile(a.dtype)
    out = a.new_empty(groups, height, width)
    programs = groups * tiles(height, tile["ROWS"]) * tiles(width, tile["COLUMNS"])
    launch(
        grouped_outer,
        programs,
        {"a": a, "b": b, "group_ends": group_ends, "out": out},
        groups=groups,
        height=height,
        width=width,
        **tile,
    )
    return out


def _pytorchs_multiply(rows: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weight, group_ends)


def _pytorchs_outer(a: Tensor, b: Tensor, group_ends: Tensor) -> Tensor:
    return torch._grouped_mm(a.T, b, group_ends)


_OURS = GroupedMatmul(_multiply, _outer)
_PYTORCHS = GroupedMatmul(_pytorchs_multiply, _pytorchs_outer)


def matmuls_for(*weights: Tensor) -> GroupedMatmul:
    return _for_bf16(weights[0].device) if all(map(_suits_pytorch, weights)) else _OURS


@functools.cache
def _for_bf16(device: torch.device) -> GroupedMatmul:
    if torch.__version__ < (2, 9) or torch.version.hip:  # type: ignore[operator]
        return _OURS
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9
    # On Blackwell, PyTorch's leaves the gradient of an idle expert unwritten.
    return {9: _PYTORCHS, 10: GroupedMatmul(_PYTORCHS.multiply, _outer)}.get(generation, _OURS)


def _suits_pytorch(weight: Tensor) -> bool:
    groups, height, width = weight.shape
    aligned = not (height % 8 or width % 8 or weight.data_ptr() % 16)
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    return weight.dtype == torch.bfloat16 and groups < 1024 and aligned and dense
