from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros, Plan
from accel.ops.layouts import NormRotaryLayout
from accel.plugin import Gradients, Kernel, Needs, planned, saves

_WIDEST = 2048  # a head is kept on the stack


def _launcher(function: str, layout: NormRotaryLayout, q: Tensor, weight: Tensor, cos: Tensor, eps: float) -> Launcher:
    macros: Macros = {"X": q.dtype, "WEIGHT": weight.dtype, "TABLE": cos.dtype}
    macros |= {"NORMED": layout.normed_dtype, "OUT": layout.out_dtype}
    return Launcher(
        "norm_rotary",
        function,
        macros,
        eps=eps,
        tokens=layout.tokens,
        table_rows=layout.table_rows,
        half=layout.half,
        q_heads=layout.q_heads,
        k_heads=layout.k_heads,
        q_stride=layout.q_stride,
        k_stride=layout.k_stride,
    )


def _plan_forward(q: Tensor, k: Tensor, q_weight: Tensor, cos: Tensor, eps: float) -> Plan[NormRotaryLayout]:
    layout = NormRotaryLayout.of(q, k, q_weight, cos, backward=False)
    return Plan(layout, _launcher("forward", layout, q, q_weight, cos, eps))


def _plan_backward(q: Tensor, k: Tensor, q_weight: Tensor, cos: Tensor, eps: float) -> Plan[NormRotaryLayout]:
    layout = NormRotaryLayout.of(q, k, q_weight, cos, backward=True)
    return Plan(layout, _launcher("backward", layout, q, q_weight, cos, eps))


@planned(_plan_forward, q=NormRotaryLayout.has_even_tokens, k=NormRotaryLayout.has_even_tokens)
@saves("q", "k", "q_weight", "k_weight", "cos", "sin", "eps")
def norm_rotary_qk_forward(
    plan: Plan[NormRotaryLayout],
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    q_out, k_out = plan.layout.new_q(), plan.layout.new_k()
    plan.launcher.launch(q=q, k=k, q_weight=q_weight, k_weight=k_weight, cos=cos, sin=sin, q_out=q_out, k_out=k_out)
    return q_out, k_out


@planned(_plan_backward, q=NormRotaryLayout.has_even_tokens, k=NormRotaryLayout.has_even_tokens)
def norm_rotary_qk_backward(
    plan: Plan[NormRotaryLayout],
    grad_q_out: Tensor,
    grad_k_out: Tensor,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    *,
    needs: Needs,
) -> Gradients:
    grad_q, grad_k = plan.layout.new_q(), plan.layout.new_k()
    grad_weights = q_weight.new_empty(2, len(q_weight)) if needs.q_weight or needs.k_weight else None
    plan.launcher.launch(
        grad_q_out=grad_q_out,
        grad_k_out=grad_k_out,
        q=q,
        k=k,
        q_weight=q_weight,
        k_weight=k_weight,
        cos=cos,
        sin=sin,
        grad_q=grad_q,
        grad_k=grad_k,
        grad_weights=grad_weights,
    )
    grad_q_weight, grad_k_weight = (None, None) if grad_weights is None else grad_weights.unbind()
    return grad_q, grad_k, grad_q_weight, grad_k_weight, None, None, None


def _refuses(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> str | None:
    if reason := NormRotaryLayout.why_not(q, k, q_weight, k_weight, cos, sin):
        return reason
    return f"heads are wider than {_WIDEST}" if q.shape[-1] > _WIDEST else None


KERNEL = Kernel("norm_rotary_qk", norm_rotary_qk_forward, norm_rotary_qk_backward, refuses=_refuses)
