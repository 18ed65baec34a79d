"""A second derivative for fused attention, whose kernels have none, while a model's eager attention has.

The kernel runs between two nodes that pass an ordinary backward on untouched. Under `create_graph=True` the later one
takes the gradients on the math path, and the earlier one drops the kernel's. So any kernel will do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._composite import differentiable_backward
from accel._dispatch._conditions import is_plain, transform

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def twice_differentiable(op: str, attend: Attend, math: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend(q, k, v)`. `math` gives the same by plain operators. Nothing is kept but q, k and v, as kernels do."""
    has_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if is_dynamo_compiling() or not has_gradient or transform() or not all(map(is_plain, (q, k, v))):
        return attend(q, k, v)
    result: Tensor = _After.apply(attend(*_Before.apply(q, k, v)), q, k, v, op, math)
    return result


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *qkv: Tensor) -> tuple[Tensor, ...]:
        aliases = tuple(t.detach() for t in qkv)
        ctx.mark_non_differentiable(*(t for t, needed in zip(aliases, ctx.needs_input_grad, strict=True) if not needed))
        ctx.set_materialize_grads(False)
        return aliases

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, None) if torch.is_grad_enabled() else gradients


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, op: str, math: Attend) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.set_materialize_grads(False)
        ctx.op, ctx.math = op, math
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None or not torch.is_grad_enabled():
            return grad_output, None, None, None, None, None
        gradients = differentiable_backward(ctx.op, ctx.math, ctx.saved_tensors, ctx.needs_input_grad[1:4], grad_output)
        return grad_output, *gradients, None, None
