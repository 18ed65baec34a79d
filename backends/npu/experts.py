"""`npu_grouped_matmul` has no backward, and does not say so: its gradients would stay None."""

from functools import partial
from typing import Any

import torch
import torch_npu
from torch import _VF, Tensor

from accel.backends.npu import limits
from accel.backends.npu.operators import made_contiguous
from accel.backends.npu.swiglu import swiglu_of_halves
from accel.ops.layouts import GroupedMatmul
from accel.plugin import Kernel, differentiable_backward

_ALONG_ROWS, _ALONG_DEPTH = 0, 2  # the operator's group types
_RUNNING_TOTALS, _COUNTS = 0, 1  # and its group list types


def _grouped(a: Tensor, b: Tensor, counts: Tensor, axis: int) -> Tensor:
    b = b if b.is_contiguous() or b.mT.is_contiguous() else b.contiguous()
    form = _COUNTS if len(counts) > 1 else _RUNNING_TOTALS  # it takes no single count, which is its own total
    results: list[Tensor] = torch_npu.npu_grouped_matmul(
        [a], [b], group_list=counts, group_list_type=form, split_item=3, group_type=axis
    )
    return results[0]


def _multiply(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return _grouped(rows, weight, counts, _ALONG_ROWS)


def _outer(a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    return _grouped(a.T, b, counts, _ALONG_DEPTH)


_GROUPED = GroupedMatmul(_multiply, _outer)


def _mlp(rows: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    # Not their running totals: an int64 cumsum runs on the AI CPU.
    counts = torch.histc(topk_ids.float(), len(down), -0.5, len(down) - 0.5).long()
    active = swiglu_of_halves(_GROUPED.linear(rows, gate_up, counts), -1, "experts")
    return _GROUPED.linear(active, down, counts)


def _permuted(x: Tensor, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in the order of their experts, and the row of each of `topk_ids`."""
    if limits.permutes(topk_ids, x):
        rows, unsort_indices = torch_npu.npu_moe_token_permute(x.contiguous(), topk_ids.contiguous())
        if rows.grad_fn:
            rows.grad_fn.register_prehook(made_contiguous)
            rows.grad_fn.register_hook(partial(_summed_by_token, unsort_indices.view(topk_ids.shape)))
        return rows, unsort_indices
    sort_indices = topk_ids.flatten().float().sort(stable=True).indices  # integers are sorted off the vector cores
    return x.index_select(0, sort_indices // topk_ids.shape[1]), sort_indices.float().sort().indices


def _summed_by_token(unsort_indices: Tensor, grad_inputs: Any, grad_outputs: Any) -> tuple[Tensor, ...] | None:
    """Under `create_graph=True`, this takes the place of the permutation's gradient, which has no derivative."""
    if not torch.is_grad_enabled() or grad_outputs[0] is None:
        return None
    return _by_token(grad_outputs[0], unsort_indices).sum(1), *grad_inputs[1:]


def _by_token(rows: Tensor, unsort_indices: Tensor) -> Tensor:
    return rows.index_select(0, unsort_indices.flatten()).view(*unsort_indices.shape, -1)


def _weighted_sum(results: Tensor, topk_weights: Tensor, unsort_indices: Tensor) -> Tensor:
    by_token = _by_token(results, unsort_indices.view(topk_weights.shape))
    return _VF.sum(by_token * topk_weights.unsqueeze(2), 1).to(results.dtype)


class _Unpermute(torch.autograd.Function):
    """`_weighted_sum` in one launch each way."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, topk_weights: Tensor, unsort_indices: Tensor) -> Any:
        ctx.save_for_backward(results, topk_weights, unsort_indices)
        return torch_npu.npu_moe_token_unpermute(results, unsort_indices, topk_weights)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        results, topk_weights, unsort_indices = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(differentiable_backward("experts", _weighted_sum, saved, ctx.needs_input_grad, grad_output))
        backward = torch.ops.npu.npu_moe_token_unpermute_grad
        return *backward(results, grad_output.contiguous(), unsort_indices, topk_weights), None


def grouped_experts(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    with torch.autocast("npu", enabled=False):
        rows, unsort_indices = _permuted(x, topk_ids)
        results = _mlp(rows, gate_up, down, topk_ids)
        if limits.permutes(topk_ids, x, topk_weights):
            total: Tensor = _Unpermute.apply(results, topk_weights.contiguous(), unsort_indices)
            return total
        return _weighted_sum(results, topk_weights, unsort_indices)


KERNEL = Kernel("experts", grouped_experts, refuses=limits.experts, composite=True)
