"""RMSNorm, and both norms after a residual, from one kernel each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, WARPS, Launcher, Plan, power_of_two, resident_programs, tiles
from accel.ops.layouts import NormGradLayout, NormLayout, Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves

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
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    ROUND_SUM: tl.constexpr,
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
    else:
        # Stock rounds here.
        rounded = unit.to(x.dtype) if residual_ptr is None else unit.to(total_ptr.dtype.element_ty)
        out = rounded.to(tl.float32) * weight
    tl.store(out_ptr + row * WIDTH + column, out, mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    grad_out_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    grad_out_stride: tl.tensor,
    grad_total_stride: tl.tensor,
    x_stride: tl.tensor,
    CENTRED: tl.constexpr,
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
        scaled = grad_out * weight.to(tl.float32)
        if CENTRED:
            x, scaled = _centred(x, mask, WIDTH), _centred(scaled, mask, WIDTH)
            grad_bias += grad_out
        # With eps = 0, the rows past the end would give 0 * inf.
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        unit = x * scale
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


def _plan_forward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    round_sum: bool = True,
) -> Plan[NormLayout]:
    layout = NormLayout.of(x, weight, residual)
    tile = _tile(layout.width)
    programs = tiles(layout.rows, tile["ROWS"])
    return Plan(
        layout,
        Launcher(
            norm_forward,
            programs,
            eps=float(eps),
            rows=layout.rows,
            x_stride=layout.x_stride,
            residual_stride=layout.residual_stride,
            ROUND_SUM=round_sum,
            **tile,
        ),
    )


def _plan_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    needs: Needs,
    grad_total: Tensor | None = None,
    bias: Tensor | None = None,
) -> Plan[NormGradLayout]:
    layout = NormGradLayout.of(grad_out, grad_total, x, bias, needs)
    tile = _tile(layout.width)
    if layout.centred:  # with a second running sum, fewer would spill on Blackwell
        tile["num_warps"] = max(tile["num_warps"], 2 * WARPS)
    programs = min(tiles(layout.rows, tile["ROWS"]), resident_programs(x.device, tile["num_warps"]))
    return Plan(
        layout,
        Launcher(
            norm_backward,
            programs,
            eps=float(eps),
            rows=layout.rows,
            grad_out_stride=layout.grad_out_stride,
            grad_total_stride=layout.grad_total_stride,
            x_stride=layout.x_stride,
            CENTRED=int(layout.centred),
            **tile,
        ),
    )


def _plan_sum_backward(
    grad_out: Tensor,
    grad_total: Tensor,
    total: Tensor,
    weight: Tensor,
    eps: float,
    needs: Needs,
    bias: Tensor | None = None,
) -> Plan[NormGradLayout]:
    return _plan_backward(grad_out, total, weight, eps, needs, grad_total, bias)


def _gradients(
    plan: Plan[NormGradLayout], grad_out: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor
) -> Gradients:
    """Those of x, the weight and the bias."""
    layout, grad_x, partials = plan.layout, plan.layout.new_grad_x(), None
    if layout.parameters:
        partials = weight.new_empty(plan.launcher.programs, layout.parameters, layout.width, dtype=torch.float32)
    plan.launcher.launch(grad_out=grad_out, grad_total=grad_total, x=x, weight=weight, grad_x=grad_x, partials=partials)
    if partials is None:
        return grad_x, None, None
    summed = partials.sum(0).to(weight.dtype)
    return grad_x, summed[0], summed[1] if layout.centred else None


@planned(_plan_forward, x=Rows.are_even)
@saves("x", "weight", "eps")
def rms_norm_forward(plan: Plan[NormLayout], x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = plan.layout.new_out()
    plan.launcher.launch(x=x, weight=weight, out=out)
    return out


@planned(_plan_backward, grad_out=Rows.are_even, x=Rows.are_even)
def rms_norm_backward(
    plan: Plan[NormGradLayout], grad_out: Tensor, x: Tensor, weight: Tensor, eps: float, *, needs: Needs
) -> Gradients:
    grad_x, grad_weight, _ = _gradients(plan, grad_out, None, x, weight)
    return grad_x, grad_weight, None


@planned(_plan_forward, x=Rows.are_even, residual=Rows.are_even)
@saves("total", "weight", "eps")
def add_rms_norm_forward(
    plan: Plan[NormLayout], x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool
) -> tuple[Tensor, Tensor]:
    out, total = plan.layout.new_out(), plan.layout.new_total()
    plan.launcher.launch(x=x, residual=residual, weight=weight, out=out, total=total)
    return out, total


@planned(_plan_sum_backward, grad_out=Rows.are_even, grad_total=Rows.are_even, total=Rows.are_even)
def add_rms_norm_backward(
    plan: Plan[NormGradLayout],
    grad_out: Tensor,
    grad_total: Tensor,
    total: Tensor,
    weight: Tensor,
    eps: float,
    *,
    needs: Needs,
) -> Gradients:
    grad_x, grad_weight, _ = _gradients(plan, grad_out, grad_total, total, weight)
    return grad_x, grad_x, grad_weight, None, None


@planned(_plan_forward, x=Rows.are_even, residual=Rows.are_even)
@saves("total", "weight", "bias", "eps")
def add_layer_norm_forward(
    plan: Plan[NormLayout], x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    out, total = plan.layout.new_out(), plan.layout.new_total()
    plan.launcher.launch(x=x, residual=residual, weight=weight, bias=bias, out=out, total=total)
    return out, total


@planned(_plan_sum_backward, grad_out=Rows.are_even, grad_total=Rows.are_even, total=Rows.are_even)
def add_layer_norm_backward(
    plan: Plan[NormGradLayout],
    grad_out: Tensor,
    grad_total: Tensor,
    total: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    needs: Needs,
) -> Gradients:
    grad_x, grad_weight, grad_bias = _gradients(plan, grad_out, grad_total, total, weight)
    return grad_x, grad_x, grad_weight, grad_bias, None


def _refuses(x: Tensor, *others: object) -> str | None:
    return f"rows are wider than {_WIDEST}" if x.shape[-1] > _WIDEST else None


def _refuses_add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> str | None:
    return NormLayout.why_no_gradient(x, residual, weight, round_sum) or _refuses(x)


KERNELS = [
    Kernel("rms_norm", rms_norm_forward, rms_norm_backward, refuses=_refuses),
    Kernel("add_rms_norm", add_rms_norm_forward, add_rms_norm_backward, refuses=_refuses_add_rms),
    Kernel("add_layer_norm", add_layer_norm_forward, add_layer_norm_backward, refuses=_refuses),
]
