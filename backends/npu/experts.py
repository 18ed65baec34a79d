"""`npu_grouped_matmul` has no backward, and does not say so: its gradients would stay None."""

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.backends.npu.operators import guard_backward
from accel.ops.layouts import GroupedMatmul
from accel.plugin import Kernel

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
    active = guard_backward(torch_npu.npu_swiglu(_GROUPED.linear(rows, gate_up, counts), -1))
    return _GROUPED.linear(active, down, counts)


def _permuted(x: Tensor, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in the order of their experts, and the row of each of `topk_ids`."""
    if limits.permutes(topk_ids, x):
        rows, unsort_indices = torch_npu.npu_moe_token_permute(x.contiguous(), topk_ids.contiguous())
        return guard_backward(rows), unsort_indices
    sort_indices = topk_ids.flatten().float().sort(stable=True).indices  # integers are sorted off the vector cores
    return x.index_select(0, sort_indices // topk_ids.shape[1]), sort_indices.float().sort().indices


def grouped_experts(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    with torch.autocast("npu", enabled=False):
        rows, unsort_indices = _permuted(x, topk_ids)
        results = _mlp(rows, gate_up, down, topk_ids)
        if limits.permutes(topk_ids, x, topk_weights):
            return guard_backward(torch_npu.npu_moe_token_unpermute(results, unsort_indices, topk_weights.contiguous()))
        by_token = results.index_select(0, unsort_indices).unflatten(0, topk_ids.shape)
        return torch.sum(by_token * topk_weights.unsqueeze(2), 1).to(x.dtype)


KERNEL = Kernel("experts", grouped_experts, refuses=limits.experts, composite=True)
