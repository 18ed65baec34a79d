"""The matmuls take nearly all the time, so they go straight to their places, and idle experts are not visited."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from accel.backends.cpu import build, linear, swiglu
from accel.backends.cpu.launch import Launcher
from accel.ops.layouts import GroupedMatmul, Routing, has_few_expert_rows
from accel.plugin import (
    Kernel,
    NoGain,
    differentiable_backward,
    find_op,
    is_offered,
    is_plain,
    matmul_into,
    planned,
    sample_by_sample,
)

_MOST_TOKENS = 64  # of the decoding kernel, which multiplies an expert by two rows at a time
Groups = tuple[int, dict[int, slice]]  # the number of experts, and the rows of those that have any


def _matmul_for(x: Tensor) -> Callable[[Tensor, Tensor, Tensor], object]:
    if x.dtype == torch.bfloat16 and is_offered("linear", x.device) and not build.has_native_bf16():
        return lambda out, a, b: linear.multiply(a, b.T, out)
    return matmul_into


def _multiply(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    out, matmul = rows.new_empty(len(rows), weight.shape[2]), _matmul_for(rows)
    for expert, part in groups[1].items():
        matmul(out[part], rows[part], weight[expert])
    return out


def _outer(a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    num_experts, parts = groups
    out, matmul = a.new_empty(num_experts, a.shape[1], b.shape[1]), _matmul_for(a)
    for expert, matrix in enumerate(out):
        if part := parts.get(expert):
            matmul(matrix, a[part].T, b[part])
        else:
            matrix.zero_()
    return out


_GROUPED = GroupedMatmul(_multiply, _outer)


class _SwiGLU(torch.autograd.Function):
    """Around this backend's kernel, which the experts use even if the op is skipped."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gate, up)
        return swiglu.swiglu_forward(gate, up)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return tuple(differentiable_backward("experts", find_op("swiglu").reference, saved, needed, grad_output))
        return swiglu.swiglu_backward(grad_output, *saved, needs=None)


class _SumByToken(torch.autograd.Function):
    """Its backward is one gather. `embedding_bag` would save a pass, but it breaks ties unlike the decoding kernel."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routing: Routing) -> Tensor:
        ctx.save_for_backward(routing.sort_indices)
        tokens, ctx.k = routing.unsort_indices.shape
        return rows.index_select(0, routing.unsort_indices.flatten()).view(tokens, ctx.k, rows.shape[1]).sum(1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.index_select(0, ctx.saved_tensors[0] // ctx.k), None


def grouped_experts(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    routing = Routing.of(topk_ids, len(down))
    bounds = enumerate(pairwise([0, *routing.group_ends.tolist()]))
    groups = len(down), {expert: slice(start, end) for expert, (start, end) in bounds if start < end}
    with torch.autocast("cpu", enabled=False):
        rows = x.index_select(0, routing.sort_indices // topk_ids.shape[1])
        gate, up = _GROUPED.linear(rows, gate_up, groups).chunk(2, 1)
        # Weighted here, where the rows are narrowest, so that the second matmul's result need not be saved.
        row_weights = topk_weights.flatten()[routing.sort_indices, None].float()
        weighted = _SwiGLU.apply(gate.float(), up * row_weights).to(x.dtype)
        result: Tensor = _SumByToken.apply(_GROUPED.linear(weighted, down, groups), routing)
    return result


def _plan(x: Tensor, topk_weights: Tensor, down: Tensor) -> Launcher:
    (tokens, k), (experts, hidden, width) = topk_weights.shape, down.shape
    sizes = {"tokens": tokens, "k": k, "experts": experts, "hidden": hidden, "width": width}
    return Launcher("experts", "decode", {"X": x.dtype, "ROUTING": topk_weights.dtype}, **sizes)


@planned(_plan)
def decode_experts(
    launcher: Launcher, x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor
) -> Tensor:
    """One call, in which Python reads no value of a tensor."""
    out = x.new_empty(x.shape)
    launcher.launch(x=x, gate_up=gate_up, down=down, topk_weights=topk_weights, ids=topk_ids, out=out)
    return out


def _refuses_all_but_decoding(
    x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor
) -> str | None:
    if not (is_plain(x) and len(x) <= _MOST_TOKENS and has_few_expert_rows(x, topk_weights, gate_up, down, ids)):
        return NoGain("it is only for a few tokens, without gradients or torch.compile")
    return None if gate_up.is_contiguous() and down.is_contiguous() else NoGain("it needs contiguous weights")


KERNEL = Kernel("experts", grouped_experts, composite=True)
DECODING_KERNEL = Kernel("experts", decode_experts, refuses=_refuses_all_but_decoding)
