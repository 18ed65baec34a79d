"""RMSNorm, and both norms after a residual, from one function of norm.cpp each way."""

import torch
from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros, Plan
from accel.ops.layouts import NormGradLayout, NormLayout, Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves


def _macros(x: Tensor, residual: Tensor | None, weight: Tensor, *, centred: bool, round_sum: bool) -> Macros:
    other = x.dtype if residual is None else residual.dtype
    total = torch.promote_types(x.dtype, other)
    types = {"X": x.dtype, "RESIDUAL": other, "SUM": total, "OUT": torch.promote_types(total, weight.dtype)}
    return {**types, "WEIGHT": weight.dtype, "ADD": residual is not None, "CENTRED": centred, "ROUND_SUM": round_sum}


def _plan_forward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    round_sum: bool = True,
) -> Plan[NormLayout]:
    layout = NormLayout.of(x, weight, residual)
    macros = _macros(x, residual, weight, centred=bias is not None, round_sum=round_sum)
    return Plan(
        layout,
        Launcher(
            "norm",
            "forward",
            macros,
            eps=eps,
            width=layout.width,
            rows=layout.rows,
            x_stride=layout.x_stride,
            residual_stride=layout.residual_stride,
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
    macros = _macros(x, grad_total, weight, centred=layout.centred, round_sum=True)
    return Plan(
        layout,
        Launcher(
            "norm",
            "backward",
            macros,
            eps=eps,
            width=layout.width,
            rows=layout.rows,
            grad_out_stride=layout.grad_out_stride,
            grad_total_stride=layout.grad_total_stride,
            x_stride=layout.x_stride,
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
    layout, grad_x = plan.layout, plan.layout.new_grad_x()
    summed = weight.new_empty(layout.parameters, layout.width) if layout.parameters else None
    plan.launcher.launch(
        grad_out=grad_out, grad_total=grad_total, x=x, weight=weight, grad_x=grad_x, grad_parameters=summed
    )
    if summed is None:
        return grad_x, None, None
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


def _refuses_add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> str | None:
    return NormLayout.why_no_gradient(x, residual, weight, round_sum)


KERNELS = [
    Kernel("rms_norm", rms_norm_forward, rms_norm_backward),
    Kernel("add_rms_norm", add_rms_norm_forward, add_rms_norm_backward, refuses=_refuses_add_rms),
    Kernel("add_layer_norm", add_layer_norm_forward, add_layer_norm_backward),
]
