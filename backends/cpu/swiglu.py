from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import Rows, allocator
from accel.plugin import Gradients, Kernel, Needs, planned, saves


def _launcher(function: str, gate: Tensor, up: Tensor, **more: int) -> Launcher:
    macros: Macros = {"GATE": gate.dtype, "UP": up.dtype, "OUT": torch.promote_types(gate.dtype, up.dtype)}
    rows, width, gate_stride = Rows.of(gate)
    return Launcher(
        "swiglu",
        function,
        macros,
        rows=rows,
        width=width,
        gate_stride=gate_stride,
        up_stride=Rows.of(up).stride,
        **more,
    )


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
    launcher = _launcher("forward", gate, up)
    return ForwardPlan(launcher, allocator(gate, torch.promote_types(gate.dtype, up.dtype)))


def _plan_backward(grad_out: Tensor, gate: Tensor, up: Tensor) -> BackwardPlan:
    launcher = _launcher("backward", gate, up, grad_out_stride=Rows.of(grad_out).stride)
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
