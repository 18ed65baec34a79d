"""Every norm's forward and backward, for a backend that serves them all with one launch each way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from accel.ops._norm.layout import NormGradLayout, NormLayout
from accel.ops._rows import Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves

Launch = Callable[..., Any]
_EVEN_ROWS = dict.fromkeys(("x", "residual", "gate", "total", "grad_out", "grad_total"), Rows.are_even)


@dataclass(frozen=True)
class _Forward:
    layout: NormLayout
    launch: Launch


@dataclass(frozen=True)
class _Backward:
    layout: NormGradLayout
    launch: Launch


@saves("x", "weight", "eps")
def rms_norm_forward(plan: _Forward, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = plan.layout.new_out()
    plan.launch(x=x, weight=weight, out=out)
    return out


def rms_norm_backward(
    plan: _Backward, grad_out: Tensor, x: Tensor, weight: Tensor, eps: float, *, needs: Needs
) -> Gradients:
    grad_x, grad_weight, _ = _gradients(plan, grad_out=grad_out, x=x, weight=weight)
    return grad_x, grad_weight, None


@saves("total", "weight", "eps")
def add_rms_norm_forward(
    plan: _Forward, x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool
) -> tuple[Tensor, Tensor]:
    out, total = plan.layout.new_out(), plan.layout.new_total()
    plan.launch(x=x, residual=residual, weight=weight, out=out, total=total)
    return out, total


def add_rms_norm_backward(
    plan: _Backward, grad_out: Tensor, grad_total: Tensor, total: Tensor, weight: Tensor, eps: float, *, needs: Needs
) -> Gradients:
    grad_x, grad_weight, _ = _gradients(plan, grad_out=grad_out, grad_total=grad_total, x=total, weight=weight)
    return grad_x, grad_x, grad_weight, None, None


@saves("total", "weight", "eps")
def add_zero_centred_forward(
    plan: _Forward, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return add_rms_norm_forward(plan, x, residual, weight, eps, round_sum=True)


def add_zero_centred_backward(
    plan: _Backward, grad_out: Tensor, grad_total: Tensor, total: Tensor, weight: Tensor, eps: float, *, needs: Needs
) -> Gradients:
    grad_x, grad_weight, _ = _gradients(plan, grad_out=grad_out, grad_total=grad_total, x=total, weight=weight)
    return grad_x, grad_x, grad_weight, None


@saves("total", "weight", "bias", "eps")
def add_layer_norm_forward(
    plan: _Forward, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    out, total = plan.layout.new_out(), plan.layout.new_total()
    plan.launch(x=x, residual=residual, weight=weight, bias=bias, out=out, total=total)
    return out, total


def add_layer_norm_backward(
    plan: _Backward,
    grad_out: Tensor,
    grad_total: Tensor,
    total: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    needs: Needs,
) -> Gradients:
    grad_x, grad_weight, grad_bias = _gradients(plan, grad_out=grad_out, grad_total=grad_total, x=total, weight=weight)
    return grad_x, grad_x, grad_weight, grad_bias, None


@saves("x", "gate", "weight", "eps")
def gated_rms_norm_forward(plan: _Forward, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = plan.layout.new_out()
    plan.launch(x=x, gate=gate, weight=weight, out=out)
    return out


def gated_rms_norm_backward(
    plan: _Backward, grad_out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, needs: Needs
) -> Gradients:
    grad_gate = plan.layout.new_grad_x()
    grad_x, grad_weight, _ = _gradients(plan, grad_out=grad_out, x=x, gate=gate, weight=weight, grad_gate=grad_gate)
    return grad_x, grad_gate, grad_weight, None


def _gradients(plan: _Backward, **tensors: Tensor) -> Gradients:
    """Those of x, the weight and the bias."""
    grad_x = plan.layout.new_grad_x()
    grad_parameters = plan.launch(grad_x=grad_x, **tensors)
    if grad_parameters is None:
        return grad_x, None, None
    return grad_x, grad_parameters[0], grad_parameters[1] if plan.layout.centred else None


@dataclass(frozen=True)
class NormKernels:
    """Builds a kernel for each norm op from a backend's forward and backward launches, which take tensors by name.

    Args:
        forward: A function that returns the launch for a `NormLayout`. The launch reads `x`, `weight` and any
            `residual`, `bias` or `gate`. It writes `out` and any `total`.
        backward: A function that returns the launch for a `NormGradLayout`. The launch reads `grad_out`, `x`, `weight`
            and any `grad_total` or `gate`. It writes `grad_x` and any `grad_gate`. It returns the stacked gradients of
            the parameters, as many as the layout's `parameters` says, or None.
        widest: The largest last dimension that the launches support, or None for no limit.
    """

    forward: Callable[[NormLayout], Launch]
    backward: Callable[[NormGradLayout], Launch]
    widest: int | None = None

    def all(self) -> list[Kernel]:
        """Returns the kernels, for the backend's `load` to return."""
        return [
            self._kernel("rms_norm", rms_norm_forward, rms_norm_backward),
            self._kernel("add_rms_norm", add_rms_norm_forward, add_rms_norm_backward, self._refuses_unrounded),
            self._kernel("add_layer_norm", add_layer_norm_forward, add_layer_norm_backward),
            self._kernel("gated_rms_norm", gated_rms_norm_forward, gated_rms_norm_backward, self._refuses_gate),
            self._kernel("zero_centred_rms_norm", rms_norm_forward, rms_norm_backward),
            self._kernel("add_zero_centred_rms_norm", add_zero_centred_forward, add_zero_centred_backward),
        ]

    def _kernel(self, op: str, forward: Any, backward: Any, refuses: Any = None) -> Kernel:
        zero_centred = "zero_centred" in op
        return Kernel(
            op,
            planned(partial(self._plan_forward, zero_centred), **_EVEN_ROWS)(forward),
            planned(partial(self._plan_backward, zero_centred), **_EVEN_ROWS)(backward),
            refuses=refuses or self._refuses,
        )

    def _plan_forward(self, zero_centred: bool, **arguments: Any) -> _Forward:
        layout = NormLayout.of(**arguments, zero_centred=zero_centred)
        return _Forward(layout, self.forward(layout))

    def _plan_backward(self, zero_centred: bool, **arguments: Any) -> _Backward:
        if "total" in arguments:
            arguments["x"] = arguments.pop("total")
        layout = NormGradLayout.of(**arguments, zero_centred=zero_centred)
        return _Backward(layout, self.backward(layout))

    def _refuses(self, x: Tensor, *others: object) -> str | None:
        return f"the last dimension exceeds {self.widest}" if self.widest and x.shape[-1] > self.widest else None

    def _refuses_unrounded(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool
    ) -> str | None:
        return NormLayout.why_no_gradient(x, residual, weight, round_sum) or self._refuses(x)

    def _refuses_gate(self, x: Tensor, gate: Tensor, *others: object) -> str | None:
        return "x and the gate differ in dtype" if x.dtype != gate.dtype else self._refuses(x)
