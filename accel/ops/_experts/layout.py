"""A row is one token at one of its top-k experts. Sorted by expert, the rows make one grouped matmul."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._dispatch._composite import sample_by_sample

_FEW_ROWS, _FEW_FOR_EACH_EXPERT = 1024, 16


def has_few_expert_rows(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> bool:
    """Returns whether a call of `experts` is as small as a decoding step. Such calls have their own first-use check.

    The call must need no gradient, and have at most 1024 rows in all and 16 rows per expert on average. Each choice of
    an expert by a token is one row.

    Args:
        x: The hidden states, of shape `[tokens, hidden]`.
        topk_weights: The weights from the router, of shape `[tokens, k]`.
        gate_up: The gate and up projections, of shape `[experts, 2 * intermediate, hidden]`.
        down: The down projections, of shape `[experts, hidden, intermediate]`.
        topk_ids: The chosen experts, of shape `[tokens, k]`.
    """
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, topk_weights, gate_up, down)):
        return False
    return bool(topk_ids.numel() <= min(_FEW_ROWS, _FEW_FOR_EACH_EXPERT * len(down)))


class Routing(NamedTuple):
    """The order of the rows in an MoE block, where each of a token's k choices is one row, sorted by expert.

    Attributes:
        sort_indices: The choice that each row stands for, as `token * k + slot`.
        unsort_indices: The row of each token and slot, of shape `[tokens, k]`.
        group_ends: The index at which the rows of each expert end, in int32.
    """

    sort_indices: Tensor
    unsort_indices: Tensor
    group_ends: Tensor

    @classmethod
    def of(cls, topk_ids: Tensor, num_experts: int) -> "Routing":
        """Returns the routing for `topk_ids`, whose values are below `num_experts`, by a stable sort on the device."""
        # Short keys take a radix sort fewer passes.
        keys = topk_ids.flatten().to(torch.int16 if num_experts < 2**15 else torch.int32)
        sorted_ids, sort_indices = keys.sort(stable=True)
        numbers = torch.arange(max(num_experts, len(keys)), device=keys.device)
        group_ends = torch.searchsorted(sorted_ids, numbers[:num_experts].to(keys.dtype), right=True, out_int32=True)
        unsort_indices = torch.empty_like(sort_indices).scatter_(0, sort_indices, numbers[: len(keys)])
        return cls(sort_indices, unsort_indices.view(topk_ids.shape), group_ends)


@dataclass(frozen=True)
class GroupedMatmul:
    """A differentiable grouped linear layer, built from two grouped matmuls of a backend.

    Each matmul takes a description of the groups as its last argument, in a form that the backend chooses.

    Args:
        multiply: Multiplies `[rows, k]` by `[groups, k, n]`, and returns `[rows, n]`.
        outer: Multiplies `[rows, m]` and `[rows, n]` within each group, and returns `[groups, m, n]`. A group without
            rows gets zeros.
    """

    multiply: Callable[[Tensor, Tensor, Any], Tensor]
    outer: Callable[[Tensor, Tensor, Any], Tensor]

    def linear(self, rows: Tensor, weight: Tensor, groups: Any) -> Tensor:
        """Multiplies `rows` by the transposed `weight` of their expert in `groups`, with gradients of any order."""
        result: Tensor = _Linear.apply(rows, weight, groups, self)
        return result

    def weight_gradient(self, grad_output: Tensor, rows: Tensor, weight: Tensor, groups: Any) -> Tensor:
        """Returns the gradient of `weight`, from `grad_output` and `rows` in their `groups`.

        It has the memory layout of `weight`, because autograd would otherwise copy it.
        """
        if weight.stride(2) == 1:
            return self.outer(grad_output, rows, groups)
        return self.outer(rows, grad_output, groups).mT


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, groups: Any, matmul: GroupedMatmul) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.groups, ctx.matmul = groups, matmul
        return matmul.multiply(rows, weight.mT, groups)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        matmul, groups, needs = ctx.matmul, ctx.groups, ctx.needs_input_grad
        if torch.is_grad_enabled():  # create_graph=True. The two matmuls are each other's derivatives.
            grad_rows = matmul.linear(grad_output, weight.mT, groups) if needs[0] else None
            grad_weight = _Outer.apply(grad_output, rows, groups, matmul) if needs[1] else None
        else:
            grad_rows = matmul.multiply(grad_output, weight, groups) if needs[0] else None
            grad_weight = matmul.weight_gradient(grad_output, rows, weight, groups) if needs[1] else None
        return grad_rows, grad_weight, None, None


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, groups: Any, matmul: GroupedMatmul) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.groups, ctx.matmul = groups, matmul
        return matmul.outer(a, b, groups)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), grad_output = ctx.saved_tensors, grad_output.contiguous()
        grad_a = ctx.matmul.linear(b, grad_output, ctx.groups) if ctx.needs_input_grad[0] else None
        grad_b = ctx.matmul.linear(a, grad_output.mT, ctx.groups) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None, None
