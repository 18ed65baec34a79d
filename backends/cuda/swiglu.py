from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, WARPS, Launcher, power_of_two, tiles
from accel.ops.layouts import Rows, allocator
from accel.plugin import Gradients, Kernel, Needs, planned, saves


@triton.jit
def _place(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def swiglu_forward_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = _place(rows, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + row * gate_stride + column, mask).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, mask).to(tl.float32)
    silu = (gate / (1 + tl.exp(-gate))).to(gate_ptr.dtype.element_ty)  # stock rounds here
    tl.store(out_ptr + row * width + column, silu.to(tl.float32) * up, mask)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward_kernel(
    grad_out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    grad_out_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = _place(rows, width, ROWS, COLUMNS)
    grad_out = tl.load(grad_out_ptr + row * grad_out_stride + column, mask).to(tl.float32)
    gate = tl.load(gate_ptr + row * gate_stride + column, mask).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(grad_gate_ptr + row * width + column, grad_out * up * (sigmoid * (1 + gate * (1 - sigmoid))), mask)
    tl.store(grad_up_ptr + row * width + column, grad_out * (gate * sigmoid), mask)


def _launcher(kernel: Any, gate: Tensor, up: Tensor, **more: int) -> Launcher:
    rows, width, gate_stride = Rows.of(gate)
    columns = min(power_of_two(width), TILE)
    programs = tiles(rows, TILE // columns) * tiles(width, columns)
    sizes = {"rows": rows, "width": width, "gate_stride": gate_stride, "up_stride": Rows.of(up).stride, **more}
    return Launcher(kernel, programs, **sizes, ROWS=TILE // columns, COLUMNS=columns, num_warps=WARPS)


@dataclass(frozen=True)
class ForwardPlan:
    launcher: Launcher
    new_out: Callable[[], Tensor]


@dataclass(frozen=True)
class BackwardPlan:
    launcher: Launcher
    new_grad_gate: Callable[[], Tensor]
    new_grad_up: Callable[[], Tensor]


def _plan_forward(gate: Tensor, up: Tensor) -> ForwardPlan:
    launcher = _launcher(swiglu_forward_kernel, gate, up)
    return ForwardPlan(launcher, allocator(gate, torch.promote_types(gate.dtype, up.dtype)))


def _plan_backward(grad_out: Tensor, gate: Tensor, up: Tensor) -> BackwardPlan:
    launcher = _launcher(swiglu_backward_kernel, gate, up, grad_out_stride=Rows.of(grad_out).stride)
    return BackwardPlan(launcher, allocator(gate, gate.dtype), allocator(up, up.dtype))


@planned(_plan_forward, gate=Rows.are_even, up=Rows.are_even)
@saves("gate", "up")
def swiglu_forward(plan: ForwardPlan, gate: Tensor, up: Tensor) -> Tensor:
    out = plan.new_out()
    plan.launcher.launch(gate=gate, up=up, out=out)
    return out


@planned(_plan_backward, grad_out=Rows.are_even, gate=Rows.are_even, up=Rows.are_even)
def swiglu_backward(plan: BackwardPlan, grad_out: Tensor, gate: Tensor, up: Tensor, *, needs: Needs) -> Gradients:
    grad_gate, grad_up = plan.new_grad_gate(), plan.new_grad_up()
    plan.launcher.launch(grad_out=grad_out, gate=gate, up=up, grad_gate=grad_gate, grad_up=grad_up)
    return grad_gate, grad_up


KERNEL = Kernel("swiglu", swiglu_forward, swiglu_backward)
