"""What the kernels of a delta net's step share: all but the launch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from accel._dispatch._plan import planned
from accel._registry._kernel import Kernel
from accel.ops._decode_attention.layout import NewTokens
from accel.ops._rows import allocator

L2_EPS = 1e-6
_WIDEST_WINDOW, _WIDEST_HEAD = 8, 256
_DENSE = dict.fromkeys("qkv", NewTokens.are_dense)
Planner = Callable[[Mapping[str, torch.dtype], Mapping[str, float]], Any]
Plan = tuple[Any, Callable[[], Tensor]]  # a launcher, and what makes the output


def delta_step_kernels(plan_conv: Planner, plan_rule: Planner) -> list[Kernel]:
    """Returns the kernels of `conv_step` and `delta_rule_step`, built from a backend's plan for each.

    Args:
        plan_conv: A function that takes a dict of dtypes and a dict of sizes. It returns an object whose `launch` takes
            the op's tensors and `out` by name. All tensors except the states are contiguous.
        plan_rule: The corresponding function for `delta_rule_step`. All tensors except q, k and v are contiguous. Those
            three share a dtype, and so do a and b.
    """

    def conv_plan(x: Tensor, weight: Tensor, states: Tensor) -> Plan:
        rows, slots, channels, window = states.shape
        sizes = {"rows": rows, "tokens": x.shape[1], "slots": slots, "channels": channels, "window": window}
        sizes |= {"channel_stride": states.stride(2), "tap_stride": states.stride(3)}
        return plan_conv({"x": x.dtype, "weight": weight.dtype, "states": states.dtype}, sizes), allocator(x, x.dtype)

    def rule_plan(q: Tensor, k: Tensor, v: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor) -> Plan:
        rows, slots, heads, key_dim, value_dim = states.shape
        dtypes = {"q": q.dtype, "a": a.dtype, "a_log": a_log.dtype, "dt_bias": dt_bias.dtype, "states": states.dtype}
        sizes: dict[str, float] = {"rows": rows, "tokens": q.shape[1], "slots": slots, "heads": heads}
        sizes |= {"heads_per_key": heads // q.shape[2], "key_dim": key_dim, "value_dim": value_dim}
        sizes |= {"q_stride": NewTokens.stride(q), "k_stride": NewTokens.stride(k), "v_stride": NewTokens.stride(v)}
        return plan_rule(dtypes, sizes | {"scale": key_dim**-0.5, "eps": L2_EPS}), allocator(v, q.dtype)

    return [
        Kernel("conv_step", planned(conv_plan, states=are_dense_windows)(conv_step_forward), refuses=_why_not_conv),
        Kernel("delta_rule_step", planned(rule_plan, **_DENSE)(delta_rule_step_forward), refuses=_why_not_rule),
    ]


def are_dense_windows(states: Tensor) -> bool:
    return states.is_contiguous() or states.mT.is_contiguous()


def conv_step_forward(plan: Plan, x: Tensor, weight: Tensor, states: Tensor, last: Tensor | None) -> Tensor:
    launcher, new_out = plan
    out = new_out()
    launcher.launch(x=x, weight=weight, states=states, last=last, out=out)
    return out


def delta_rule_step_forward(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    last: Tensor | None,
) -> Tensor:
    launcher, new_out = plan
    out = new_out()
    launcher.launch(q=q, k=k, v=v, a=a, b=b, a_log=a_log, dt_bias=dt_bias, states=states, last=last, out=out)
    return out


def _why_not_conv(x: Tensor, weight: Tensor, *_: object) -> str | None:
    return f"the convolution is wider than {_WIDEST_WINDOW}" if weight.shape[1] > _WIDEST_WINDOW else None


def _why_not_rule(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, *_: object) -> str | None:
    if not (q.dtype == k.dtype == v.dtype and a.dtype == b.dtype):
        return "q, k and v differ in dtype, or a and b do"
    return f"the head dimension exceeds {_WIDEST_HEAD}" if max(q.shape[3], v.shape[3]) > _WIDEST_HEAD else None
