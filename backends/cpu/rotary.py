"""Both rotary ops, from one function of rotary.cpp each way."""

from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros, Plan
from accel.ops.layouts import RotaryLayout, Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves


def _plan(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, upcast: bool, backward: bool = False
) -> Plan[RotaryLayout]:
    layout = RotaryLayout.of(q, k, cos, sin, upcast)
    macros: Macros = {"X": q.dtype, "TABLE": cos.dtype, "PRODUCT": layout.product_dtype, "OUT": layout.out_dtype}
    return Plan(
        layout,
        Launcher(
            "rotary",
            "backward" if backward else "forward",
            macros,
            batches=layout.batches,
            tokens=layout.tokens,
            half=layout.half,
            q_heads=layout.q_heads,
            k_heads=layout.k_heads,
            **layout.strides,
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
    return RotaryLayout.why_not(x, x, cos, sin)


def _refuses_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> str | None:
    return RotaryLayout.why_not(q, k, cos, sin)


KERNELS = [
    Kernel("rotary_mul", rotary_mul_forward, rotary_mul_backward, refuses=_refuses_mul),
    Kernel("rotary_qk", rotary_qk_forward, rotary_qk_backward, refuses=_refuses_qk),
]
