"""A row is one head of one token, held as two halves. Rows are counted in 32 bits, where division is cheap."""

import math

import torch
import triton
import triton.language as tl

from accel._dispatch._plan import Launch
from accel.backends.cuda.launch import TYPES, launcher, resident_programs, summed_parts, tiles
from accel.backends.cuda.rotary import beyond_limits, halves, head_tile, rotated, rounded
from accel.ops._norm_rotary.layout import Geometry, kernel

_SIZES = ["tokens", "table_rows", "q_heads", "k_heads", "q_step", "k_step"]


@triton.jit
def _load_tile(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    first: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    column: tl.tensor,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The rows at a root mean square of one, their scale, their weight, and where they and their tables are."""
    row = first + tl.arange(0, ROWS)[:, None]
    token, inside = row // heads, (row < tokens * heads) & (column < HALF)
    x_ptr += token.to(tl.int64) * step + (row % heads).to(tl.int64) * (2 * HALF) + column
    low, high = halves(x_ptr, inside, HALF)
    squares = tl.sum(low * low + high * high, 1, keep_dims=True)
    scale = tl.where(row < tokens * heads, tl.rsqrt(squares / (2 * HALF) + eps), 0.0)
    place, table_place = row.to(tl.int64) * (2 * HALF), (token % table_rows).to(tl.int64) * (2 * HALF)
    weight = halves(weight_ptr + column + 0 * row, inside, HALF)
    return low * scale, high * scale, scale, weight, place + column, table_place + column, inside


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
    q_step: tl.tensor,
    k_step: tl.tensor,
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
        x_ptr, weight_ptr, y_ptr, heads, step = q_ptr, q_weight_ptr, q_out_ptr, q_heads, q_step.to(tl.int64)
    else:
        x_ptr, weight_ptr, y_ptr, heads, step = k_ptr, k_weight_ptr, k_out_ptr, k_heads, k_step.to(tl.int64)
        tile -= q_tiles
    low, high, _, weight, place, table_place, inside = _load_tile(
        x_ptr, weight_ptr, tile * ROWS, eps, tokens, table_rows, heads, step * UNIT, column, HALF, ROWS
    )
    low = rounded(rounded(low, q_ptr.dtype.element_ty) * weight[0], NORMED)  # stock rounds at each step
    high = rounded(rounded(high, q_ptr.dtype.element_ty) * weight[1], NORMED)
    low, high = rotated(
        low, high, cos_ptr + table_place, sin_ptr + table_place, inside, HALF, q_out_ptr.dtype.element_ty, False
    )
    tl.store(y_ptr + place, low, inside)
    tl.store(y_ptr + place + HALF, high, inside)


@triton.jit(do_not_specialize=_SIZES)
def norm_rotary_backward(
    q_upstream_ptr: tl.tensor,
    k_upstream_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    q_step: tl.tensor,
    k_step: tl.tensor,
    UNIT: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each program walks many tiles of q and then of k, and writes its own parts of the weights' gradients."""
    column = tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
    for which in tl.static_range(2):
        if which == 0:
            dy_ptr, x_ptr, weight_ptr, dx_ptr = q_upstream_ptr, q_ptr, q_weight_ptr, dq_ptr
            heads, step = q_heads, q_step.to(tl.int64)
        else:
            dy_ptr, x_ptr, weight_ptr, dx_ptr = k_upstream_ptr, k_ptr, k_weight_ptr, dk_ptr
            heads, step = k_heads, k_step.to(tl.int64)
        dweight_low, dweight_high = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(tl.program_id(0) * ROWS, tokens * heads, tl.num_programs(0) * ROWS):
            low, high, scale, weight, place, table_place, inside = _load_tile(
                x_ptr, weight_ptr, first, eps, tokens, table_rows, heads, step * UNIT, column, HALF, ROWS
            )
            dlow, dhigh = halves(dy_ptr + place, inside, HALF)
            dlow, dhigh = rotated(
                dlow, dhigh, cos_ptr + table_place, sin_ptr + table_place, inside, HALF, tl.float32, True
            )
            dweight_low += dlow * low
            dweight_high += dhigh * high
            dlow, dhigh = dlow * weight[0], dhigh * weight[1]
            along_x = tl.sum(dlow * low + dhigh * high, 1, keep_dims=True) / (2 * HALF)
            tl.store(dx_ptr + place, (dlow - low * along_x) * scale, inside)
            tl.store(dx_ptr + place + HALF, (dhigh - high * along_x) * scale, inside)
        if parts_ptr is not None:
            part_ptr = parts_ptr + (2 * tl.program_id(0) + which) * (2 * HALF) + column
            tl.store(part_ptr, tl.sum(dweight_low, 0, keep_dims=True), column < HALF)
            tl.store(part_ptr + HALF, tl.sum(dweight_high, 0, keep_dims=True), column < HALF)


def _sizes_and_tile(g: Geometry) -> tuple[list[int], dict[str, int]]:
    unit = math.gcd(8, *g.steps)
    return [g.tokens, g.table_rows, *g.heads, *(step // unit for step in g.steps)], {"UNIT": unit, **head_tile(g.half)}


def _forward(g: Geometry) -> Launch:
    sizes, tile = _sizes_and_tile(g)
    programs = sum(tiles(g.tokens * heads, tile["ROWS"]) for heads in g.heads)
    run = launcher(norm_rotary_forward, programs, *sizes, NORMED=TYPES[g.normed], **tile)
    return lambda *args: run(args[:8], float(args[8]))


def _backward(g: Geometry, device: torch.device, weights: bool) -> Launch:
    sizes, tile = _sizes_and_tile(g)
    programs = min(tiles(g.tokens * max(g.heads), tile["ROWS"]), resident_programs(device, tile["num_warps"]))
    run = launcher(norm_rotary_backward, programs, *sizes, **tile)
    return lambda *args: summed_parts(
        args[4], programs, 2 * weights, lambda parts: run((*args[:10], parts), float(args[10]))
    )


KERNEL = kernel(_forward, _backward, beyond_limits)
