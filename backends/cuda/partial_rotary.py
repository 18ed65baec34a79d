"""The zero-centred norms of q and k, with rotary on the first part of each head.

That part is too narrow to be held as two halves. So a row is a whole head, and each element of the part also loads
the one that it turns with, from the cache.
"""

import math
from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, WARPS, Launcher, power_of_two, resident_programs, tiles
from accel.backends.cuda.norm_rotary import launch_backward
from accel.backends.cuda.rotary import beyond_limits, rounded
from accel.ops.layouts import NormRotaryLayout, norm_rotary_kernel

_SIZES = ["tokens", "table_rows", "q_heads", "k_heads", "q_stride", "k_stride"]


@triton.jit
def _load(ptr: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(ptr, mask, other=other).to(tl.float32)


@triton.jit
def _place(
    first: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile's rows and their tables, its columns and their partners, what lies within, and what turns."""
    row, column = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    table = (row // heads % table_rows).to(tl.int64) * (2 * HALF)
    mask = (row < tokens * heads) & (column < WIDTH)
    return row.to(tl.int64), table, column, (column + HALF) % (2 * HALF), mask, mask & (column < 2 * HALF)


@triton.jit(do_not_specialize=_SIZES)
def partial_rotary_forward(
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
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The tiles of q come first, and those of k follow."""
    tile, q_tiles = tl.program_id(0), tl.cdiv(tokens * q_heads, ROWS)
    if tile < q_tiles:
        x_ptr, weight_ptr, out_ptr, heads, stride = q_ptr, q_weight_ptr, q_out_ptr, q_heads, q_stride.to(tl.int64)
    else:
        x_ptr, weight_ptr, out_ptr, heads, stride = k_ptr, k_weight_ptr, k_out_ptr, k_heads, k_stride.to(tl.int64)
        tile -= q_tiles
    row, table, column, partner, mask, turns = _place(
        tile * ROWS, tokens, table_rows, heads, WIDTH, HALF, ROWS, COLUMNS
    )
    x_ptr, weight_ptr = x_ptr + row * stride * UNIT, weight_ptr + 0 * row
    x = _load(x_ptr + column, mask)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    own = x * scale * (1 + _load(weight_ptr + column, mask))
    other = _load(x_ptr + partner, turns) * scale * (1 + _load(weight_ptr + partner, turns))
    # Stock rounds at each step.
    own = rounded(own, q_ptr.dtype.element_ty) * _load(cos_ptr + table + column, turns, 1.0)
    other = rounded(other, q_ptr.dtype.element_ty) * _load(sin_ptr + table + column, turns)
    own, other = rounded(own, q_out_ptr.dtype.element_ty), rounded(other, q_out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * WIDTH + column, own + tl.where(column < HALF, -other, other), mask)


@triton.jit(do_not_specialize=_SIZES)
def partial_rotary_backward(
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
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program walks many tiles of q and then of k, and writes its own partial sums of the weights' gradients."""
    for which in tl.static_range(2):
        if which == 0:
            grad_out_ptr, x_ptr, weight_ptr, grad_x_ptr = grad_q_out_ptr, q_ptr, q_weight_ptr, grad_q_ptr
            heads, stride = q_heads, q_stride.to(tl.int64)
        else:
            grad_out_ptr, x_ptr, weight_ptr, grad_x_ptr = grad_k_out_ptr, k_ptr, k_weight_ptr, grad_k_ptr
            heads, stride = k_heads, k_stride.to(tl.int64)
        grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(tl.program_id(0) * ROWS, tokens * heads, tl.num_programs(0) * ROWS):
            row, table, column, partner, mask, turns = _place(
                first, tokens, table_rows, heads, WIDTH, HALF, ROWS, COLUMNS
            )
            x = _load(x_ptr + row * stride * UNIT + column, mask)
            # With eps = 0, the rows past the end would give 0 * inf.
            scale = tl.where(row < tokens * heads, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
            unit = x * scale
            own = _load(grad_out_ptr + row * WIDTH + column, mask) * _load(cos_ptr + table + column, turns, 1.0)
            other = _load(grad_out_ptr + row * WIDTH + partner, turns) * _load(sin_ptr + table + partner, turns)
            grad_normed = own + tl.where(column < HALF, other, -other)
            grad_weight += grad_normed * unit
            scaled = grad_normed * (1 + _load(weight_ptr + column + 0 * row, mask))
            along_x = tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH
            tl.store(grad_x_ptr + row * WIDTH + column, (scaled - unit * along_x) * scale, mask)
        if partials_ptr is not None:
            columns = tl.arange(0, COLUMNS)
            partial_ptr = partials_ptr + (2 * tl.program_id(0) + which) * WIDTH + columns
            tl.store(partial_ptr, tl.sum(grad_weight, 0), columns < WIDTH)


def _numbers(layout: NormRotaryLayout) -> dict[str, int]:
    unit, columns = math.gcd(8, layout.q_head_stride, layout.k_head_stride), power_of_two(layout.width)
    return {
        "tokens": layout.tokens,
        "table_rows": layout.table_rows,
        "q_heads": layout.q_heads,
        "k_heads": layout.k_heads,
        "q_stride": layout.q_head_stride // unit,
        "k_stride": layout.k_head_stride // unit,
        "UNIT": unit,
        "WIDTH": layout.width,
        "HALF": layout.half,
        "ROWS": max(1, TILE // columns),
        "COLUMNS": columns,
    }


def _forward(layout: NormRotaryLayout) -> Callable[..., None]:
    numbers = _numbers(layout)
    programs = sum(tiles(layout.tokens * heads, numbers["ROWS"]) for heads in (layout.q_heads, layout.k_heads))
    return Launcher(partial_rotary_forward, programs, eps=layout.eps, **numbers).launch


def _backward(layout: NormRotaryLayout) -> Callable[..., Tensor | None]:
    numbers, rows = _numbers(layout), layout.tokens * max(layout.q_heads, layout.k_heads)
    programs = min(tiles(rows, numbers["ROWS"]), resident_programs(layout.device, WARPS))
    return partial(launch_backward, Launcher(partial_rotary_backward, programs, eps=layout.eps, **numbers))


KERNEL = norm_rotary_kernel(_forward, _backward, beyond_limits, zero_centred=True)
