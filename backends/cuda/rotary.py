"""Both rotary ops, both ways, from one kernel."""

import math
from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, TYPES, WARPS, Launcher, power_of_two, tiles
from accel.ops.layouts import RotaryLayout, rotary_kernels

_STRIDES = [
    *(f"{table}_{axis}" for table in ("cos", "sin") for axis in ("batch", "token")),
    *(f"{x}_{axis}" for x in ("q", "q_out", "k", "k_out") for axis in ("batch", "token", "head")),
]


@triton.jit
def rounded(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return x.to(TYPE).to(tl.float32)


@triton.jit
def halves(ptr: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.load(ptr, mask, other=0.0).to(tl.float32), tl.load(ptr + HALF, mask, other=0.0).to(tl.float32)


@triton.jit
def rotated(
    low: tl.tensor,
    high: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    mask: tl.tensor,
    HALF: tl.constexpr,
    PRODUCT: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:
    cos_low, cos_high = halves(cos_ptr, mask, HALF)
    sin_low, sin_high = halves(sin_ptr, mask, HALF)
    if BACKWARD:
        new_low, new_high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
    else:
        new_low = rounded(low * cos_low, PRODUCT) - rounded(high * sin_low, PRODUCT)
        new_high = rounded(high * cos_high, PRODUCT) + rounded(low * sin_high, PRODUCT)
    return new_low, new_high


@triton.jit(do_not_specialize=["tokens", "q_heads", "k_heads", *_STRIDES])
def rotary(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    tokens: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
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
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    PRODUCT: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A row is one head of one token. Within each batch, the tiles of q come first and those of k follow.

    Strides are in UNITs of elements. Triton widens accesses only for run-time strides that are multiples
    of 16, which 72 is not, and would compile again as batch and length made them so or not.
    """
    q_tiles, k_tiles = tl.cdiv(tokens * q_heads, ROWS), tl.cdiv(tokens * k_heads, ROWS)
    batch = (tl.program_id(0) // (q_tiles + k_tiles)).to(tl.int64)
    tile = tl.program_id(0) % (q_tiles + k_tiles)  # rows are counted in 32 bits, where division is cheap
    # One width of access for both halves, or Triton would reshuffle them through shared memory.
    column = tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    if tile < q_tiles:
        token, head = (row // q_heads).to(tl.int64), (row % q_heads).to(tl.int64)
        x_ptr = q_ptr + (batch * q_batch + token * q_token + head * q_head) * UNIT
        out_ptr = q_out_ptr + (batch * q_out_batch + token * q_out_token + head * q_out_head) * UNIT
    else:
        row -= q_tiles * ROWS
        token, head = (row // k_heads).to(tl.int64), (row % k_heads).to(tl.int64)
        x_ptr = k_ptr + (batch * k_batch + token * k_token + head * k_head) * UNIT
        out_ptr = k_out_ptr + (batch * k_out_batch + token * k_out_token + head * k_out_head) * UNIT

    mask = (token < tokens) & (column < HALF)
    low, high = halves(x_ptr + column, mask, HALF)
    cos_ptr += (batch * cos_batch + token * cos_token) * UNIT + column
    sin_ptr += (batch * sin_batch + token * sin_token) * UNIT + column
    low, high = rotated(low, high, cos_ptr, sin_ptr, mask, HALF, PRODUCT, BACKWARD)
    tl.store(out_ptr + column, low, mask)
    tl.store(out_ptr + column + HALF, high, mask)


def head_tile(half: int) -> dict[str, int]:
    columns = power_of_two(half)
    return {"HALF": half, "ROWS": TILE // columns, "COLUMNS": columns, "VECTOR": math.gcd(8, half), "num_warps": WARPS}


def beyond_limits(*heads: Tensor) -> str | None:
    if heads[0].shape[-1] > 2 * TILE:
        return f"the head dimension exceeds {2 * TILE}"
    return "tokens times heads exceeds 2**30" if sum(x.numel() // x.shape[-1] for x in heads) > 2**30 else None


def _launch_for(layout: RotaryLayout, backward: bool) -> Callable[..., None]:
    unit = math.gcd(8, *layout.strides.values())
    strides = {name: stride // unit for name, stride in layout.strides.items()}
    tile = head_tile(layout.half)
    tiles_per_batch = sum(tiles(layout.tokens * heads, tile["ROWS"]) for heads in (layout.q_heads, layout.k_heads))
    return Launcher(
        rotary,
        layout.batches * tiles_per_batch,
        tokens=layout.tokens,
        q_heads=layout.q_heads,
        k_heads=layout.k_heads,
        UNIT=unit,
        PRODUCT=TYPES[layout.product_dtype],
        BACKWARD=backward,
        **strides,
        **tile,
    ).launch


KERNELS = rotary_kernels(partial(_launch_for, backward=False), partial(_launch_for, backward=True), beyond_limits)
