"""Every norm, from one kernel each way."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, WARPS, Launcher, power_of_two, resident_programs, tiles
from accel.ops.layouts import NormGradLayout, NormKernels, NormLayout

_WIDEST = 8192  # a row is held in registers, to be read only once, and a wider one would spill


@triton.jit
def _centred(x: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    gate_stride: tl.tensor,
    ROUND_SUM: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0)
    if residual_ptr is not None:
        x = x.to(tl.float32) + tl.load(residual_ptr + row * residual_stride + column, mask, other=0.0).to(tl.float32)
        tl.store(total_ptr + row * WIDTH + column, x, mask)
        if ROUND_SUM:
            x = x.to(total_ptr.dtype.element_ty)
    wide = x.to(tl.float32)
    if bias_ptr is not None:
        wide = _centred(wide, mask, WIDTH)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    weight = tl.load(weight_ptr + column + 0 * row, mask, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        out = unit * weight + tl.load(bias_ptr + column + 0 * row, mask, other=0.0).to(tl.float32)
    elif ZERO_CENTRED:
        out = unit * (1 + weight)
    else:
        # Stock rounds here.
        rounded = unit.to(x.dtype) if residual_ptr is None else unit.to(total_ptr.dtype.element_ty)
        out = rounded.to(tl.float32) * weight
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + row * gate_stride + column, mask, other=0.0).to(tl.float32)
        out *= gate / (1 + tl.exp(-gate))
    tl.store(out_ptr + row * WIDTH + column, out, mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    grad_out_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    grad_out_stride: tl.tensor,
    grad_total_stride: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    CENTRED: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program walks many tiles, and writes its own partial sums of the parameters' gradients, if wanted."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    within_tile = tl.arange(0, ROWS)[:, None]
    weight = tl.load(weight_ptr + column + 0 * within_tile, column < WIDTH, other=0.0)
    grad_weight, grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0).to(tl.int64) * ROWS):
        row = tl.cast(first, tl.int64) + within_tile
        mask = (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
        grad_out = tl.load(grad_out_ptr + row * grad_out_stride + column, mask, other=0.0).to(tl.float32)
        if CENTRED:
            x = _centred(x, mask, WIDTH)
        # With eps = 0, the rows past the end would give 0 * inf.
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        unit = x * scale
        if gate_ptr is not None:
            gate = tl.load(gate_ptr + row * gate_stride + column, mask, other=0.0).to(tl.float32)
            sigmoid = 1 / (1 + tl.exp(-gate))
            grad_gate = grad_out * unit * weight.to(tl.float32) * (sigmoid * (1 + gate * (1 - sigmoid)))
            tl.store(grad_gate_ptr + row * WIDTH + column, grad_gate, mask)
            grad_out *= gate * sigmoid
        scaled = grad_out * (1 + weight.to(tl.float32) if ZERO_CENTRED else weight.to(tl.float32))
        if CENTRED:
            scaled = _centred(scaled, mask, WIDTH)
            grad_bias += grad_out
        grad_x = (scaled - unit * (tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH)) * scale
        grad_weight += grad_out * unit
        if grad_total_ptr is not None:
            grad_x += tl.load(grad_total_ptr + row * grad_total_stride + column, mask, other=0.0).to(tl.float32)
        tl.store(grad_x_ptr + row * WIDTH + column, grad_x, mask)
    if partials_ptr is not None:
        partial_ptr = partials_ptr + program * (1 + CENTRED) * WIDTH + column
        tl.store(partial_ptr, tl.sum(grad_weight, 0, keep_dims=True), column < WIDTH)
        if CENTRED:
            tl.store(partial_ptr + WIDTH, tl.sum(grad_bias, 0, keep_dims=True), column < WIDTH)


def _tile(width: int) -> dict[str, int]:
    columns = power_of_two(width)
    warps = max(WARPS, columns // 512)
    return {"WIDTH": width, "ROWS": max(1, 2 * TILE // columns), "COLUMNS": columns, "num_warps": warps}


def _forward(layout: NormLayout) -> Callable[..., None]:
    tile = _tile(layout.width)
    return Launcher(
        norm_forward,
        tiles(layout.rows, tile["ROWS"]),
        eps=layout.eps,
        rows=layout.rows,
        x_stride=layout.x_stride,
        residual_stride=layout.residual_stride,
        gate_stride=layout.gate_stride,
        ROUND_SUM=layout.round_sum,
        ZERO_CENTRED=layout.zero_centred,
        **tile,
    ).launch


def _backward(layout: NormGradLayout) -> Callable[..., Tensor | None]:
    tile = _tile(layout.width)
    if layout.centred:  # with a second running sum, fewer would spill on Blackwell
        tile["num_warps"] = max(tile["num_warps"], 2 * WARPS)
    launcher = Launcher(
        norm_backward,
        min(tiles(layout.rows, tile["ROWS"]), resident_programs(layout.device, tile["num_warps"])),
        eps=layout.eps,
        rows=layout.rows,
        grad_out_stride=layout.grad_out_stride,
        grad_total_stride=layout.grad_total_stride,
        x_stride=layout.x_stride,
        gate_stride=layout.gate_stride,
        CENTRED=int(layout.centred),
        ZERO_CENTRED=layout.zero_centred,
        **tile,
    )
    return partial(_launch_backward, launcher, layout)


def _launch_backward(launcher: Launcher, layout: NormGradLayout, weight: Tensor, **tensors: Tensor) -> Tensor | None:
    partials = None
    if layout.parameters:
        partials = weight.new_empty(launcher.programs, layout.parameters, layout.width, dtype=torch.float32)
    launcher.launch(weight=weight, partials=partials, **tensors)
    return None if partials is None else partials.sum(0).to(weight.dtype)


KERNELS = NormKernels(_forward, _backward, _WIDEST).all()
