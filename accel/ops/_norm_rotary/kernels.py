"""The forward and backward of the q and k norms with rotary, for a backend that has one launch each way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from accel.ops._norm_rotary.layout import NormRotaryLayout
from accel.ops._rows import Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves

Launch = Callable[..., Any]
Limit = Callable[[Tensor, Tensor], str | None]


@dataclass(frozen=True)
class _Plan:
    layout: NormRotaryLayout
    launch: Launch


@saves("q", "k", "q_weight", "k_weight", "cos", "sin", "eps")
def norm_rotary_qk_forward(
    plan: _Plan, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    q_out, k_out = plan.layout.new_q(), plan.layout.new_k()
    plan.launch(q=q, k=k, q_weight=q_weight, k_weight=k_weight, cos=cos, sin=sin, q_out=q_out, k_out=k_out)
    return q_out, k_out


def norm_rotary_qk_backward(
    plan: _Plan,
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
    grad_weights = plan.launch(
        needs.q_weight or needs.k_weight,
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
    )
    grad_q_weight, grad_k_weight = (None, None) if grad_weights is None else grad_weights.unbind()
    return grad_q, grad_k, grad_q_weight, grad_k_weight, None, None, None


def norm_rotary_kernel(
    forward: Callable[[NormRotaryLayout], Launch],
    backward: Callable[[NormRotaryLayout], Launch],
    limit: Limit,
    *,
    zero_centred: bool,
) -> Kernel:
    """Returns the kernel that normalises and rotates q and k, built from a backend's forward and backward launches.

    Args:
        forward: A function that returns the launch for a `NormRotaryLayout`. The launch takes the op's tensors by name,
            and writes `q_out` and `k_out`.
        backward: The corresponding function for the backward. Its launch first takes whether the weights are trained,
            and if so returns their stacked gradients. It reads `grad_q_out`, `grad_k_out` and the op's tensors, and
            writes `grad_q` and `grad_k`.
        limit: A function that takes q and k, and returns the reason why they are too large, or None.
        zero_centred: Whether the kernel is for `zero_centred_norm_rotary_qk`, whose q has a gate after each head.
    """
    fits = Rows.are_even if zero_centred else NormRotaryLayout.has_even_tokens
    return Kernel(
        "zero_centred_norm_rotary_qk" if zero_centred else "norm_rotary_qk",
        planned(partial(_plan, forward, zero_centred, False), q=fits, k=fits)(norm_rotary_qk_forward),
        planned(partial(_plan, backward, zero_centred, True), q=fits, k=fits)(norm_rotary_qk_backward),
        refuses=partial(_refuses, limit),
    )


def _plan(
    launch_for: Callable[[NormRotaryLayout], Launch],
    zero_centred: bool,
    backward: bool,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    cos: Tensor,
    eps: float,
) -> _Plan:
    layout = NormRotaryLayout.of(q, k, q_weight, cos, eps, zero_centred=zero_centred, backward=backward)
    return _Plan(layout, launch_for(layout))


def _refuses(
    limit: Limit, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> str | None:
    return NormRotaryLayout.why_not(q, k, q_weight, k_weight, cos, sin) or limit(q, k)
