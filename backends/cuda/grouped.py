"""Grouped products. PyTorch's are the faster where it has a kernel; elsewhere it reads the bounds on the host."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import launch, power_of_two, tiles
from accel.ops._experts.layout import Grouped


@triton.jit
def _bounds(ends_ptr: tl.tensor, group: tl.tensor, count: tl.tensor) -> tl.tensor:
    start = tl.load(ends_ptr + group - 1, (group > 0) & (group < count), other=0)
    return start, tl.load(ends_ptr + group, group < count, other=0)


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, always: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        # One long chain of sums is less exact than stock's. The choice keeps the compiler from joining the two.
        return total + tl.where(always, tl.dot(a, b, input_precision="ieee"), 0.0)
    return tl.dot(a, b, total)


@triton.jit
def grouped_multiply(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    group_step: tl.tensor,
    depth_step: tl.tensor,
    width_step: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The launch has room for a part-filled tile in each group. Programs past the last tile do nothing."""
    across = tl.cdiv(width, COLUMNS)
    tile, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    starts, ends = _bounds(ends_ptr, tl.arange(0, GROUPS), count)
    heights = tl.cdiv(ends - starts, ROWS)
    is_before = tl.cumsum(heights, 0) <= tile
    group = tl.sum(is_before.to(tl.int32), 0)
    if group < count:
        start, end = _bounds(ends_ptr, group, count)
        row = (start + (tile - tl.sum(tl.where(is_before, heights, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]).to(
            tl.int64
        )
        columns_ptr = b_ptr + group.to(tl.int64) * group_step + column.to(tl.int64) * width_step
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, depth, DEPTH):
            k = first + tl.arange(0, DEPTH)
            a = tl.load(a_ptr + row * depth + k[None, :], (row < end) & (k[None, :] < depth), other=0.0)
            b = tl.load(
                columns_ptr + k[:, None].to(tl.int64) * depth_step, (k[:, None] < depth) & (column < width), other=0.0
            )
            total = _add_product(total, a, b, first >= 0)
        tl.store(out_ptr + row * width + column, total, (row < end) & (column < width))


@triton.jit
def grouped_outer(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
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
    start, end = _bounds(ends_ptr, group, count)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        k = (first + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(a_ptr + k[None, :] * height + row, (k[None, :] < end) & (row < height), other=0.0)
        b = tl.load(b_ptr + k[:, None] * width + column, (k[:, None] < end) & (column < width), other=0.0)
        total = _add_product(total, a, b, first >= 0)
    tl.store(out_ptr + (group.to(tl.int64) * height + row) * width + column, total, (row < height) & (column < width))


def _tile(dtype: torch.dtype) -> dict[str, int]:
    side, depth = (64, 16) if dtype == torch.float32 else (128, 32)
    return {"ROWS": side, "COLUMNS": side, "DEPTH": depth, "num_warps": 8}


def _multiply(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    (count, _, width), tile = weight.shape, _tile(rows.dtype)
    out = rows.new_empty(len(rows), width)
    programs = (len(rows) // tile["ROWS"] + min(count, len(rows))) * tiles(width, tile["COLUMNS"])
    sizes = *weight.shape, *weight.stride()
    launch(grouped_multiply, programs, (rows, weight, ends, out), *sizes, GROUPS=power_of_two(count), **tile)
    return out


def _outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out, tile = a.new_empty(len(ends), a.shape[1], b.shape[1]), _tile(a.dtype)
    programs = len(ends) * tiles(a.shape[1], tile["ROWS"]) * tiles(b.shape[1], tile["COLUMNS"])
    launch(grouped_outer, programs, (a, b, ends, out), *out.shape, **tile)
    return out


_OURS = Grouped(_multiply, _outer)
_PYTORCHS = Grouped(
    lambda a, b, ends: torch._grouped_mm(a, b, ends), lambda a, b, ends: torch._grouped_mm(a.T, b, ends)
)


def products_for(*weights: Tensor) -> Grouped:
    return _for_bf16(weights[0].device) if all(map(_suits_pytorch, weights)) else _OURS


@functools.cache
def _for_bf16(device: torch.device) -> Grouped:
    if torch.__version__ < (2, 9) or torch.version.hip:  # type: ignore[operator]
        return _OURS
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9
    # On Blackwell, PyTorch's leaves the gradient of an idle expert unwritten.
    return {9: _PYTORCHS, 10: Grouped(_PYTORCHS.multiply, _outer)}.get(generation, _OURS)


def _suits_pytorch(weight: Tensor) -> bool:
    count, height, width = weight.shape
    aligned = not (height % 8 or width % 8 or weight.data_ptr() % 16)
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    return weight.dtype == torch.bfloat16 and count < 1024 and aligned and dense
