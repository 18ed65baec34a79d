"""Shapes that a delta net's step refuses. A kernel would write outside the states."""

import torch
from torch import Tensor

from accel.ops._delta_step.layout import are_dense_windows


def validate_conv(x: Tensor, weight: Tensor, states: Tensor, last: Tensor | None) -> None:
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        raise ValueError(f"conv_step: x is {list(x.shape)}, but the weight is {list(weight.shape)}")
    _validate_states("conv_step", x, states, weight.shape, last)
    if not are_dense_windows(states):
        raise ValueError("conv_step: the states must be contiguous, although their last two axes may be swapped")


def validate_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    last: Tensor | None,
) -> None:
    is_grouped = q.dim() == v.dim() == 4 and q.shape[:2] == v.shape[:2] and q.shape[2] and not v.shape[2] % q.shape[2]
    if not is_grouped or k.shape != q.shape:
        raise ValueError(f"delta_rule_step: q is {list(q.shape)}, but k is {list(k.shape)} and v is {list(v.shape)}")
    if not (a.shape == b.shape == v.shape[:3] and a_log.shape == dt_bias.shape == v.shape[2:3]):
        raise ValueError(f"delta_rule_step: each gate and its weight needs a value for each head of v {list(v.shape)}")
    _validate_states("delta_rule_step", q, states, (v.shape[2], q.shape[3], v.shape[3]), last)
    if not states.is_contiguous():
        raise ValueError("delta_rule_step: the states must be contiguous")


def _validate_states(op: str, x: Tensor, states: Tensor, shape: tuple[int, ...], last: Tensor | None) -> None:
    rows, tokens = x.shape[:2]
    if states.shape[:1] != (rows,) or states.shape[2:] != shape:
        raise ValueError(f"{op}: the states must be [{rows}, slots, *{list(shape)}], not {list(states.shape)}")
    if not 0 < tokens <= states.shape[1]:
        raise ValueError(f"{op}: the number of tokens must be from 1 to the {states.shape[1]} slots, not {tokens}")
    if last is not None and (last.shape != (rows,) or last.dtype != torch.int64):
        raise ValueError(f"{op}: last must be [{rows}] in int64, not {list(last.shape)} in {last.dtype}")
