"""Make a kernel's forward and backward into one differentiable function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._context import is_plain, transform
from accel._log import note_fallback
from accel._op import Args, Op, as_tuple
from accel._plugin import Kernel


def differentiable(op: Op, kernel: Kernel) -> Callable[..., Any]:
    if kernel.composite:
        return kernel.forward
    kernel_backward = kernel.backward
    assert kernel_backward is not None
    first_saved = op.differentiable if op.linear else 0
    tensors = list(op.parameters.values()).count("Tensor")

    def forward(ctx: Any, *args: Any) -> Any:
        result = kernel.forward(*args)
        ctx.save_for_backward(*args[first_saved:tensors])
        ctx.scalars = args[tensors:]
        ctx.plain = is_plain(args[0])
        if op.linear:
            pairs = zip(as_tuple(result), ctx.needs_input_grad, strict=False)
            ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return result

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = (*ctx.saved_tensors, *ctx.scalars)
        needs = ctx.needs_input_grad[: op.differentiable]
        # The compiler's stand-in tensors are not plain, but it follows the kernel as a custom op.
        if reason := ctx.plain and _beyond_kernels(upstream):
            note_fallback(op.name, upstream[0].device, reason)
            gradients = _reference_backward(op, upstream, saved, needs)
        else:
            gradients = kernel_backward(*upstream, *saved, needs=needs)
        return (*gradients, *[None] * (len(op.parameters) - op.differentiable))

    # A class for each op, so that profiles and `grad_fn` name it.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"accel_{op.name}", (torch.autograd.Function,), methods)
    apply: Callable[..., Any] = function.apply
    return apply


def _beyond_kernels(upstream: Sequence[Tensor]) -> str | None:
    if torch.is_grad_enabled():
        return "the backward must itself be differentiable (create_graph=True)"
    if not all(is_plain(t) and torch._C._has_storage(t) for t in upstream):
        return "the incoming gradient is batched or no plain tensor"
    return transform()


def _reference_backward(
    op: Op, upstream: Sequence[Tensor], saved: Args, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    # The gradient of a linear op is the same at every point, so zeros stand in for what was not saved.
    zeros = [torch.zeros(t.shape, dtype=t.dtype, device=t.device) for t in upstream if op.linear]
    args = [*zeros, *saved]
    with torch.enable_grad():
        # Views keep the gradients apart when one argument is the other, or was computed from it.
        leaves = [t.view_as(t).requires_grad_() for t in args[: op.differentiable]]
        results = as_tuple(op.reference(*leaves, *args[op.differentiable :]))
    gradients = torch.autograd.grad(results, leaves, upstream, create_graph=create_graph)
    return [gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)]
