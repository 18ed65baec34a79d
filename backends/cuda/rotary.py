"""Both rotary ops, both ways, from one kernel."""

import math

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, TYPES, WARPS, Launcher, Plan, power_of_two, tiles
from accel.ops.layouts import RotaryLayout, Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves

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
        return f"heads are wider than {2 * TILE}"
    return "there are over 2**30 rows" if sum(x.numel() // x.shape[-1] for x in heads) > 2**30 else None


def _plan(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, upcast: bool, backward: bool = False
) -> Plan[RotaryLayout]:
    layout = RotaryLayout.of(q, k, cos, sin, upcast)
    unit, tile = math.gcd(8, *layout.strides.values()), head_tile(layout.half)
    programs = layout.batches * sum(
        tiles(layout.tokens * heads, tile["ROWS"]) for heads in (layout.q_heads, layout.k_heads)
    )
    strides = {name: stride // unit for name, stride in layout.strides.items()}
    return Plan(
        layout,
        Launcher(
            rotary,
            programs,
            tokens=layout.tokens,
            q_heads=layout.q_heads,
            k_heads=layout.k_heads,
            UNIT=unit,
            PRODUCT=TYPES[layout.product_dtype],
            BACKWARD=backward,
            **strides,
            **tile,
        ),
    )


def _plan_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Plan[RotaryLayout]:
    return _plan(x, None, cos, sin, upcast=False, backward=False)


def _plan_mul_backward(grad_out: Tensor, cos: Tensor, sin: Tensor) -> Plan[RotaryLayout]:
    return _plan(grad_out, None, cos, sin, upcast=False, backward=True)


def _plan_qk_backward(
    grad_q_out: Tensor, grad_k_out: Tensor, cos: Tensor, sin: Tensor, upcast: bool
) -> Plan[RotaryLayout]:
    return _plan(grad_q_out, grad_k_out, cos, sin, upcast, backward=True)


@planned(_plan_mul, x=Rows.are_dense, cos=Rows.are_dense, sin=Rows.are_dense)
@saves("cos", "sin")
def rotary_mul_forward(plan: Plan[RotaryLayout], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = plan.layout.new_q()
    plan.launcher.launch(q=x, k=x, cos=cos, sin=sin, q_out=out, k_out=out)  # k has no heads
    return out


@planned(_plan_mul_backward, grad_out=Rows.are_dense, cos=Rows.are_dense, sin=Rows.are_dense)
def rotary_mul_backward(
    plan: Plan[RotaryLayout], grad_out: Tensor, cos: Tensor, sin: Tensor, *, needs: Needs
) -> Gradients:
    grad_x = plan.layout.new_q()
    plan.launcher.launch(q=grad_out, k=grad_out, cos=cos, sin=sin, q_out=grad_x, k_out=grad_x)
    return grad_x, None, None


@planned(_plan, q=Rows.are_dense, k=Rows.are_dense, cos=Rows.are_dense, sin=Rows.are_dense)
@saves("cos", "sin", "upcast")
def rotary_qk_forward(
    plan: Plan[RotaryLayout], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool
) -> tuple[Tensor, Tensor]:
    q_out, k_out = plan.layout.new_q(), plan.layout.new_k()
    plan.launcher.launch(q=q, k=k, cos=cos, sin=sin, q_out=q_out, k_out=k_out)
    return q_out, k_out


@planned(
    _plan_qk_backward, grad_q_out=Rows.are_dense, grad_k_out=Rows.are_dense, cos=Rows.are_dense, sin=Rows.are_dense
)
def rotary_qk_backward(
    plan: Plan[RotaryLayout],
    grad_q_out: Tensor,
    grad_k_out: Tensor,
    cos: Tensor,
    sin: Tensor,
    upcast: bool,
    *,
    needs: Needs,
) -> Gradients:
    grad_q, grad_k = plan.layout.new_q(), plan.layout.new_k()
    plan.launcher.launch(q=grad_q_out, k=grad_k_out, cos=cos, sin=sin, q_out=grad_q, k_out=grad_k)
    return grad_q, grad_k, None, None, None


def _refuses_mul(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    return RotaryLayout.why_not(x, x, cos, sin) or beyond_limits(x)


def _refuses_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> str | None:
    return RotaryLayout.why_not(q, k, cos, sin) or beyond_limits(q, k)


KERNELS = [
    Kernel("rotary_mul", rotary_mul_forward, rotary_mul_backward, refuses=_refuses_mul),
    Kernel("rotary_qk", rotary_qk_forward, rotary_qk_backward, refuses=_refuses_qk),
]
