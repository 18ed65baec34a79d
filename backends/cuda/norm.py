import triton
import triton.language as tl
from torch import Tensor

from accel._dispatch._plan import Launch
from accel.backends.cuda.launch import TILE, WARPS, launcher, power_of_two, resident_programs, summed_parts, tiles
from accel.ops._norm.layout import kernels
from accel.ops._rows import row_step, rows_and_width

_WIDEST = 8192  # a row is held in registers, to be read only once, and a wider one would spill


@triton.jit
def _centred(x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    total_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    x_step: tl.tensor,
    residual_step: tl.tensor,
    ROUND_SUM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_step + column, inside, other=0.0)
    if residual_ptr is not None:
        x = x.to(tl.float32) + tl.load(residual_ptr + row * residual_step + column, inside, other=0.0).to(tl.float32)
        tl.store(total_ptr + row * WIDTH + column, x, inside)
        if ROUND_SUM:
            x = x.to(total_ptr.dtype.element_ty)
    wide = x.to(tl.float32)
    if bias_ptr is not None:
        wide = _centred(wide, inside, WIDTH)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    weight = tl.load(weight_ptr + column + 0 * row, inside, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        y = unit * weight + tl.load(bias_ptr + column + 0 * row, inside, other=0.0).to(tl.float32)
    else:
        # Stock rounds here.
        rounded = unit.to(x.dtype) if residual_ptr is None else unit.to(total_ptr.dtype.element_ty)
        y = rounded.to(tl.float32) * weight
    tl.store(y_ptr + row * WIDTH + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    dy_ptr: tl.tensor,
    dtotal_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    dy_step: tl.tensor,
    dtotal_step: tl.tensor,
    x_step: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program walks many tiles, and writes its own parts of the parameters' gradients, if they are wanted."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    within_tile = tl.arange(0, ROWS)[:, None]
    weight = tl.load(weight_ptr + column + 0 * within_tile, column < WIDTH, other=0.0)
    dweight, dbias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0).to(tl.int64) * ROWS):
        row = tl.cast(first, tl.int64) + within_tile
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + row * x_step + column, inside, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row * dy_step + column, inside, other=0.0).to(tl.float32)
        scaled = dy * weight.to(tl.float32)
        if CENTRED:
            x, scaled = _centred(x, inside, WIDTH), _centred(scaled, inside, WIDTH)
            dbias += dy
        # With eps = 0, the rows past the end would give 0 * inf.
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        unit = x * scale
        dx = (scaled - unit * (tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH)) * scale
        dweight += dy * unit
        if dtotal_ptr is not None:
            dx += tl.load(dtotal_ptr + row * dtotal_step + column, inside, other=0.0).to(tl.float32)
        tl.store(dx_ptr + row * WIDTH + column, dx, inside)
    if parts_ptr is not None:
        part_ptr = parts_ptr + program * (1 + CENTRED) * WIDTH + column
        tl.store(part_ptr, tl.sum(dweight, 0, keep_dims=True), column < WIDTH)
        if CENTRED:
            tl.store(part_ptr + WIDTH, tl.sum(dbias, 0, keep_dims=True), column < WIDTH)


def _tile(width: int) -> dict[str, int]:
    columns = power_of_two(width)
    warps = max(WARPS, columns // 512)
    return {"WIDTH": width, "ROWS": max(1, 2 * TILE // columns), "COLUMNS": columns, "num_warps": warps}


def _forward(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, round_sum: bool) -> Launch:
    rows, width = rows_and_width(x)
    tile, steps = _tile(width), map(row_step, (x, residual))
    run = launcher(norm_forward, tiles(rows, tile["ROWS"]), rows, *steps, ROUND_SUM=round_sum, **tile)
    return lambda *args: run(args[:6], float(args[6]))


def _backward(dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, centred: bool, vectors: int) -> Launch:
    rows, width = rows_and_width(x)
    tile = _tile(width)
    if centred:  # with a second running sum, fewer would spill on Blackwell
        tile["num_warps"] = max(tile["num_warps"], 2 * WARPS)
    programs = min(tiles(rows, tile["ROWS"]), resident_programs(x.device, tile["num_warps"]))
    run = launcher(norm_backward, programs, rows, *map(row_step, (dy, dtotal, x)), CENTRED=int(centred), **tile)
    return lambda *args: summed_parts(args[3], programs, vectors, lambda parts: run((*args[:5], parts), float(args[5])))


KERNELS = kernels(_forward, _backward, lambda x: f"rows are wider than {_WIDEST}" if x.shape[-1] > _WIDEST else None)
