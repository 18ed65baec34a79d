"""`npu_grouped_matmul` has no backward, and does not say so: its gradients would stay None."""

import torch
import torch_npu
from torch import Tensor

from accel import Kernel
from accel.backends.npu import limits
from accel.backends.npu.operators import guard_backward
from accel.ops._experts.layout import Grouped

_ALONG_ROWS, _ALONG_DEPTH = 0, 2  # the operator's group types
_RUNNING_TOTALS, _COUNTS = 0, 1  # and its group list types


def _grouped(a: Tensor, b: Tensor, counts: Tensor, axis: int) -> Tensor:
    b = b if b.is_contiguous() or b.mT.is_contiguous() else b.contiguous()
    form = _COUNTS if len(counts) > 1 else _RUNNING_TOTALS  # it takes no single count, which is its own total
    results: list[Tensor] = torch_npu.npu_grouped_matmul(
        [a], [b], group_list=counts, group_list_type=form, split_item=3, group_type=axis
    )
    return results[0]


_GROUPED = Grouped(
    multiply=lambda rows, weight, counts: _grouped(rows, weight, counts, _ALONG_ROWS),
    outer=lambda a, b, counts: _grouped(a.T, b, counts, _ALONG_DEPTH),
)


def _mlp(rows: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    # Not their running totals: an int64 cumsum runs on the AI CPU.
    counts = torch.histc(chosen.float(), len(down), -0.5, len(down) - 0.5).long()
    active = guard_backward(torch_npu.npu_swiglu(_GROUPED.linear(rows, gate_up, counts), -1))
    return _GROUPED.linear(active, down, counts)


def _permuted(x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in the order of their experts, and the row of each of `chosen`."""
    if limits.permutes(chosen, x):
        rows, places = torch_npu.npu_moe_token_permute(x.contiguous(), chosen.contiguous())
        return guard_backward(rows), places
    visits = chosen.flatten().float().sort(stable=True).indices  # integers are sorted off the vector cores
    return x.index_select(0, visits // chosen.shape[1]), visits.float().sort().indices


def _experts(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    with torch.autocast("npu", enabled=False):
        rows, places = _permuted(x, chosen)
        results = _mlp(rows, gate_up, down, chosen)
        if limits.permutes(chosen, x, shares):
            return guard_backward(torch_npu.npu_moe_token_unpermute(results, places, shares.contiguous()))
        by_token = results.index_select(0, places).unflatten(0, chosen.shape)
        return torch.sum(by_token * shares.unsqueeze(2), 1).to(x.dtype)


KERNEL = Kernel("experts", _experts, refuses=limits.experts, composite=True)
