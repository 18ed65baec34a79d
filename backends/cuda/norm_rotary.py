"""A row is one head of one token, held as two halves. Rows are counted in 32 bits, where division is cheap."""

import math
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TYPES, Launcher, resident_programs, tiles
from accel.backends.cuda.rotary import beyond_limits, halves, head_tile, rotated, rounded
from accel.ops.layouts import NormRotaryLayout, norm_rotary_kernel

_SIZES = ["tokens", "table_rows", "q_heads", "k_heads", "q_stride", "k_stride"]


@triton.jit
def _load_tile(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    first: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    heads: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The rows at a root mean square of one, their scale, their weight, and where they and their tables are."""
    row = first + tl.arange(0, ROWS)[:, None]
    token, mask = row // heads, (row < tokens * heads) & (column < HALF)
    x_ptr += token.to(tl.int64) * stride + (row % heads).to(tl.int64) * (2 * HALF) + column
    low, high = halves(x_ptr, mask, HALF)
    squares = tl.sum(low * low + high * high, 1, keep_dims=True)
    scale = tl.where(row < tokens * heads, tl.rsqrt(squares / (2 * HALF) + eps), 0.0)
    offset, table_offset = row.to(tl.int64) * (2 * HALF), (token % table_rows).to(tl.int64) * (2 * HALF)
    weight = halves(weight_ptr + column + 0 * row, mask, HALF)
    return low * scale, high * scale, scale, weight, offset + column, table_offset + column, mask


@triton.jit(do_not_specialize=_SIZES)
def norm_rotary_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    NORMED: tl.constexpr,
    UNIT: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """The tiles of q come first, and those of k follow."""
    column = tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
    tile, q_tiles = tl.program_id(0), tl.cdiv(tokens * q_heads, ROWS)
    if tile < q_tiles:
        x_ptr, weight_ptr, out_ptr, heads, stride = q_ptr, q_weight_ptr, q_out_ptr, q_heads, q_stride.to(tl.int64)
    else:
        x_ptr, weight_ptr, out_ptr, heads, stride = k_ptr, k_weight_ptr, k_out_ptr, k_heads, k_stride.to(tl.int64)
        tile -= q_tiles
    low, high, _, weight, offset, table_offset, mask = _load_tile(
        x_ptr, weight_ptr, tile * ROWS, eps, tokens, table_rows, heads, stride * UNIT, column, HALF, ROWS
    )
    low = rounded(rounded(low, q_ptr.dtype.element_ty) * weight[0], NORMED)  # stock rounds at each step
    high = rounded(rounded(high, q_ptr.dtype.element_ty) * weight[1], NORMED)
    low, high = rotated(
        low, high, cos_ptr + table_offset, sin_ptr + table_offset, mask, HALF, q_out_ptr.dtype.element_ty, False
    )
    tl.store(out_ptr + offset, low, mask)
    tl.store(out_ptr + offset + HALF, high, mask)


@triton.jit(do_not_specialize=_SIZES)
def norm_rotary_backward(
    grad_q_out_ptr: tl.tensor,
    grad_k_out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    UNIT: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each program walks many tiles of q and then of k, and writes its own partial sums of the weights' gradients."""
    column = tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
    for which in tl.static_range(2):
        if which == 0:
            grad_out_ptr, x_ptr, weight_ptr, grad_x_ptr = grad_q_out_ptr, q_ptr, q_weight_ptr, grad_q_ptr
            heads, stride = q_heads, q_stride.to(tl.int64)
        else:
            grad_out_ptr, x_ptr, weight_ptr, grad_x_ptr = grad_k_out_ptr, k_ptr, k_weight_ptr, grad_k_ptr
            heads, stride = k_heads, k_stride.to(tl.int64)
        grad_weight_low, grad_weight_high = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(tl.program_id(0) * ROWS, tokens * heads, tl.num_programs(0) * ROWS):
            low, high, scale, weight, offset, table_offset, mask = _load_tile(
                x_ptr, weight_ptr, first, eps, tokens, table_rows, heads, stride * UNIT, column, HALF, ROWS
            )
            grad_low, grad_high = halves(grad_out_ptr + offset, mask, HALF)
            grad_low, grad_high = rotated(
                grad_low, grad_high, cos_ptr + table_offset, sin_ptr + table_offset, mask, HALF, tl.float32, True
            )
            grad_weight_low += grad_low * low
            grad_weight_high += grad_high * high
            grad_low, grad_high = grad_low * weight[0], grad_high * weight[1]
            along_x = tl.sum(grad_low * low + grad_high * high, 1, keep_dims=True) / (2 * HALF)
            tl.store(grad_x_ptr + offset, (grad_low - low * along_x) * scale, mask)
            tl.store(grad_x_ptr + offset + HALF, (grad_high - high * along_x) * scale, mask)
        if partials_ptr is not None:
            partial_ptr = partials_ptr + (2 * tl.program_id(0) + which) * (2 * HALF) + column
            tl.store(partial_ptr, tl.sum(grad_weight_low, 0, keep_dims=True), column < HALF)
            tl.store(partial_ptr + HALF, tl.sum(grad_weight_high, 0, keep_dims=True), column < HALF)


def _numbers(layout: NormRotaryLayout) -> dict[str, int]:
    unit = math.gcd(8, layout.q_stride, layout.k_stride)
    return {
        "tokens": layout.tokens,
        "table_rows": layout.table_rows,
        "q_heads": layout.q_heads,
        "k_heads": layout.k_heads,
        "q_stride": layout.q_stride // unit,
        "k_stride": layout.k_stride // unit,
        "UNIT": unit,
        **head_tile(layout.half),
    }


def _forward(layout: NormRotaryLayout) -> Callable[..., None]:
    numbers = _numbers(layout)
    programs = sum(tiles(layout.tokens * heads, numbers["ROWS"]) for heads in (layout.q_heads, layout.k_heads))
    return Launcher(norm_rotary_forward, programs, eps=layout.eps, NORMED=TYPES[layout.normed_dtype], **numbers).launch


def _backward(layout: NormRotaryLayout) -> Callable[..., Tensor | None]:
    numbers, rows = _numbers(layout), layout.tokens * max(layout.q_heads, layout.k_heads)
    programs = min(tiles(rows, numbers["ROWS"]), resident_programs(layout.device, numbers["num_warps"]))
    return partial(launch_backward, Launcher(norm_rotary_backward, programs, eps=layout.eps, **numbers))


def launch_backward(launcher: Launcher, trained: bool, q_weight: Tensor, **tensors: Tensor) -> Tensor | None:
    partials = q_weight.new_empty(launcher.programs, 2, len(q_weight), dtype=torch.float32) if trained else None
    launcher.launch(q_weight=q_weight, partials=partials, **tensors)
    return None if partials is None else partials.sum(0).to(q_weight.dtype)


KERNEL = norm_rotary_kernel(_forward, _backward, beyond_limits, zero_centred=False)
