import math

import torch
import triton
import triton.language as tl

from accel._plan import Launch
from accel._rotary_layout import Geometry, kernels
from accel.backends.cuda.launch import TILE, WARPS, launcher, power_of_two, tiles

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_STRIDES = [
    *(f"{table}_{axis}" for table in ("cos", "sin") for axis in ("batch", "token")),
    *(f"{x}_{axis}" for x in ("q", "q_out", "k", "k_out") for axis in ("batch", "token", "head")),
]


@triton.jit
def _rounded(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return x.to(TYPE).to(tl.float32)


@triton.jit
def _halves(ptr: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.load(ptr, inside).to(tl.float32), tl.load(ptr + HALF, inside).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", *_STRIDES])
def rotary(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    tokens: tl.tensor,
    cos_batch: tl.tensor,
    cos_token: tl.tensor,
    sin_batch: tl.tensor,
    sin_token: tl.tensor,
    q_batch: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    q_out_batch: tl.tensor,
    q_out_token: tl.tensor,
    q_out_head: tl.tensor,
    k_batch: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    k_out_batch: tl.tensor,
    k_out_token: tl.tensor,
    k_out_head: tl.tensor,
    UNIT: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRODUCT: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A row is one head of one token. Within each batch, the tiles of q come first and those of k follow.

    Strides are in UNITs of elements. Triton widens accesses only for run-time strides that are multiples
    of 16, which 72 is not, and would compile again as batch and length made them so or not.
    """
    q_tiles = tl.cdiv(tokens.to(tl.int64) * Q_HEADS, ROWS).to(tl.int32)
    k_tiles = tl.cdiv(tokens.to(tl.int64) * K_HEADS, ROWS).to(tl.int32)
    batch = (tl.program_id(0) // (q_tiles + k_tiles)).to(tl.int64)
    tile = (tl.program_id(0) % (q_tiles + k_tiles)).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    if tile < q_tiles:
        token, head = row // Q_HEADS, row % Q_HEADS
        x_ptr = q_ptr + (batch * q_batch + token * q_token + head * q_head) * UNIT
        y_ptr = q_out_ptr + (batch * q_out_batch + token * q_out_token + head * q_out_head) * UNIT
    else:
        row -= q_tiles.to(tl.int64) * ROWS
        token, head = row // max(K_HEADS, 1), row % max(K_HEADS, 1)
        x_ptr = k_ptr + (batch * k_batch + token * k_token + head * k_head) * UNIT
        y_ptr = k_out_ptr + (batch * k_out_batch + token * k_out_token + head * k_out_head) * UNIT

    inside = (token < tokens) & (column < HALF)
    low, high = _halves(x_ptr + column, inside, HALF)
    cos_low, cos_high = _halves(cos_ptr + (batch * cos_batch + token * cos_token) * UNIT + column, inside, HALF)
    sin_low, sin_high = _halves(sin_ptr + (batch * sin_batch + token * sin_token) * UNIT + column, inside, HALF)
    if BACKWARD:
        new_low, new_high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
    else:
        new_low = _rounded(low * cos_low, PRODUCT) - _rounded(high * sin_low, PRODUCT)
        new_high = _rounded(high * cos_high, PRODUCT) + _rounded(low * sin_high, PRODUCT)
    tl.store(y_ptr + column, new_low, inside)
    tl.store(y_ptr + column + HALF, new_high, inside)


def _plan(g: Geometry, backward: bool) -> Launch:
    strides = [
        *g.cos_strides,
        *g.sin_strides,
        *g.q.strides,
        *g.q.output_strides,
        *g.k.strides,
        *g.k.output_strides,
    ]
    unit = math.gcd(8, *strides)
    columns = power_of_two(g.half)
    rows = TILE // columns
    return launcher(
        rotary,
        g.batches * (tiles(g.tokens * g.q.heads, rows) + tiles(g.tokens * g.k.heads, rows)),
        g.tokens,
        *(stride // unit for stride in strides),
        UNIT=unit,
        Q_HEADS=g.q.heads,
        K_HEADS=g.k.heads,
        HALF=g.half,
        ROWS=rows,
        COLUMNS=columns,
        PRODUCT=_TYPES[g.product],
        BACKWARD=backward,
        num_warps=WARPS,
    )


KERNELS = kernels(_plan, widest=2 * TILE)
