"""Every norm, from one function of norm.cpp each way."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import NormGradLayout, NormKernels, NormLayout


def _shared_macros(layout: NormLayout | NormGradLayout) -> Macros:
    types: Macros = {"X": layout.x_dtype, "WEIGHT": layout.weight_dtype, "OUT": layout.out_dtype}
    return types | {"CENTRED": layout.centred, "ZERO_CENTRED": layout.zero_centred, "GATED": layout.gated}


def _forward(layout: NormLayout) -> Callable[..., None]:
    macros = _shared_macros(layout) | {"RESIDUAL": layout.residual_dtype or layout.x_dtype, "SUM": layout.total_dtype}
    macros |= {"ADD": layout.residual_dtype is not None, "ROUND_SUM": layout.round_sum}
    return Launcher(
        "norm",
        "forward",
        macros,
        eps=layout.eps,
        width=layout.width,
        rows=layout.rows,
        x_stride=layout.x_stride,
        residual_stride=layout.residual_stride,
        gate_stride=layout.gate_stride,
    ).launch


def _backward(layout: NormGradLayout) -> Callable[..., Tensor | None]:
    macros = _shared_macros(layout) | {"RESIDUAL": layout.x_dtype, "SUM": layout.x_dtype}
    macros |= {"ADD": layout.summed, "ROUND_SUM": True}
    launcher = Launcher(
        "norm",
        "backward",
        macros,
        eps=layout.eps,
        width=layout.width,
        rows=layout.rows,
        grad_out_stride=layout.grad_out_stride,
        grad_total_stride=layout.grad_total_stride,
        x_stride=layout.x_stride,
        gate_stride=layout.gate_stride,
    )
    return partial(_launch_backward, launcher, layout)


def _launch_backward(launcher: Launcher, layout: NormGradLayout, weight: Tensor, **tensors: Tensor) -> Tensor | None:
    grad_parameters = weight.new_empty(layout.parameters, layout.width) if layout.parameters else None
    launcher.launch(weight=weight, grad_parameters=grad_parameters, **tensors)
    return grad_parameters


KERNELS = NormKernels(_forward, _backward).all()
