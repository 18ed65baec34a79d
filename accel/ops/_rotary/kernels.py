"""The forwards and backwards of both rotary ops, for a backend that has one launch each way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from accel.ops._rotary.layout import RotaryLayout
from accel.ops._rows import Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves

Launch = Callable[..., None]
LaunchFor = Callable[[RotaryLayout], Launch]
Limit = Callable[..., str | None]


@dataclass(frozen=True)
class _Plan:
    layout: RotaryLayout
    launch: Launch


@saves("cos", "sin")
def rotary_mul_forward(plan: _Plan, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = plan.layout.new_q()
    plan.launch(q=x, k=x, cos=cos, sin=sin, q_out=out, k_out=out)  # k has no heads
    return out


def rotary_mul_backward(plan: _Plan, x: Tensor, cos: Tensor, sin: Tensor, *, needs: Needs) -> Gradients:
    """Rotary is linear, so a backward is a forward with the other launch. Here `x` is the incoming gradient."""
    return rotary_mul_forward(plan, x, cos, sin), None, None


@saves("cos", "sin", "upcast")
def rotary_qk_forward(
    plan: _Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool
) -> tuple[Tensor, Tensor]:
    q_out = plan.layout.new_q()
    k_out = plan.layout.new_k()
    plan.launch(q=q, k=k, cos=cos, sin=sin, q_out=q_out, k_out=k_out)
    return q_out, k_out


def rotary_qk_backward(
    plan: _Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool, *, needs: Needs
) -> Gradients:
    """Here `q` and `k` are the incoming gradients."""
    return *rotary_qk_forward(plan, q, k, cos, sin, upcast), None, None, None


def rotary_kernels(forward: LaunchFor, backward: LaunchFor, limit: Limit = lambda *heads: None) -> list[Kernel]:
    """Returns the kernels of `rotary_mul` and `rotary_qk`, built from a backend's forward and backward launches.

    Args:
        forward: A function that returns the launch for a `RotaryLayout`. The launch takes tensors by name. It reads
            `q`, `k`, `cos` and `sin`, and writes `q_out` and `k_out`.
        backward: The corresponding function for the backward. Its launch receives the incoming gradients as `q` and
            `k`.
        limit: A function that takes x, or q and k, and returns the reason why they are too large, or None.
    """
    dense = dict.fromkeys(["x", "q", "k", "cos", "sin"], Rows.are_dense)
    return [
        Kernel(
            "rotary_mul",
            planned(partial(_plan_mul, forward), **dense)(rotary_mul_forward),
            planned(partial(_plan_mul, backward), **dense)(rotary_mul_backward),
            refuses=lambda x, cos, sin: RotaryLayout.why_not(x, x, cos, sin) or limit(x),
        ),
        Kernel(
            "rotary_qk",
            planned(partial(_plan_qk, forward), **dense)(rotary_qk_forward),
            planned(partial(_plan_qk, backward), **dense)(rotary_qk_backward),
            refuses=lambda q, k, cos, sin, upcast: RotaryLayout.why_not(q, k, cos, sin) or limit(q, k),
        ),
    ]


def _plan_mul(launch_for: LaunchFor, x: Tensor, cos: Tensor, sin: Tensor) -> _Plan:
    return _plan_qk(launch_for, x, None, cos, sin, upcast=False)


def _plan_qk(launch_for: LaunchFor, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, upcast: bool) -> _Plan:
    layout = RotaryLayout.of(q, k, cos, sin, upcast)
    return _Plan(layout, launch_for(layout))
