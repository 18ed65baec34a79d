from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel import Kernel
from accel._layout import allocator, has_even_rows, row_step, rows_and_width
from accel._plan import Launch, planned
from accel.backends.cuda import launch as launching
from accel.backends.cuda.launch import TILE, WARPS, launcher, power_of_two, tiles

_WIDEST = 8192  # a row is held in registers, to be read only once, and a wider one would spill


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    x_step: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_step + column, inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column + 0 * row, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    unit = (x * scale).to(x_ptr.dtype.element_ty)  # stock rounds here
    tl.store(y_ptr + row * WIDTH + column, unit.to(tl.float32) * weight, inside)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    dy_step: tl.tensor,
    x_step: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program walks many tiles, and writes its own fp32 part of the weight's gradient, if one is wanted."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    within_tile = tl.arange(0, ROWS)[:, None]
    weight = tl.load(weight_ptr + column + 0 * within_tile, column < WIDTH, other=0.0)
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0).to(tl.int64) * ROWS):
        row = tl.cast(first, tl.int64) + within_tile
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + row * x_step + column, inside, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row * dy_step + column, inside, other=0.0).to(tl.float32)
        # With eps = 0, the rows past the end would give 0 * inf.
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        unit, scaled = x * scale, dy * weight.to(tl.float32)
        along_x = tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH
        tl.store(dx_ptr + row * WIDTH + column, (scaled - unit * along_x) * scale, inside)
        if dweight_ptr is not None:
            dweight += dy * unit
    if dweight_ptr is not None:
        tl.store(dweight_ptr + program * WIDTH + column, tl.sum(dweight, 0, keep_dims=True), column < WIDTH)


def _tile(width: int) -> dict[str, int]:
    columns = power_of_two(width)
    warps = max(WARPS, columns // 512)
    return {"WIDTH": width, "ROWS": max(1, 2 * TILE // columns), "COLUMNS": columns, "num_warps": warps}


def _resident_programs(device: torch.device, warps: int) -> int:
    """As many as run at once. More would only add parts to the weight's gradient."""
    return launching.processors(device) * max(1, 16 // warps)


@planned(has_even_rows)
def _forward(x: Tensor, weight: Tensor, eps: float) -> Launch:
    rows, width = rows_and_width(x)
    tile = _tile(width)
    run = launcher(rms_norm_forward, tiles(rows, tile["ROWS"]), rows, row_step(x), **tile)
    new_y = allocator(x, torch.promote_types(x.dtype, weight.dtype))

    def launch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = new_y()
        run(x, weight, y, float(eps))
        return y

    return launch


@planned(has_even_rows)
def _backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float, *, needs: Sequence[bool]) -> Launch:
    rows, width = rows_and_width(x)
    tile = _tile(width)
    programs = min(tiles(rows, tile["ROWS"]), _resident_programs(x.device, tile["num_warps"]))
    run = launcher(rms_norm_backward, programs, rows, row_step(dy), row_step(x), **tile)
    new_dx = allocator(x, x.dtype)

    def launch(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor | None]:
        dx = new_dx()
        parts = x.new_empty(programs, width, dtype=torch.float32) if needs[1] else None
        run(dy, x, weight, dx, parts, float(eps))
        return dx, None if parts is None else parts.sum(0).to(weight.dtype)

    return launch


def _refuses(x: Tensor, weight: Tensor, eps: float) -> str | None:
    return f"rows are wider than {_WIDEST}" if x.shape[-1] > _WIDEST else None


KERNEL = Kernel("rms_norm", _forward, _backward, refuses=_refuses)
