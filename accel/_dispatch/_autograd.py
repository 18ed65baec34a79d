"""Make a kernel's forward and backward into one differentiable function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._context import PLAIN_TYPES, is_plain, transform
from accel._registry._hooks import Kernel
from accel._registry._op import Args, Op, as_tuple
from accel._support._log import note_fallback


def differentiable(op: Op, kernel: Kernel) -> Callable[..., Any]:
    if kernel.composite:
        return kernel.forward
    kernel_backward = kernel.backward
    assert kernel_backward is not None
    scalars = sum(not kind.startswith("Tensor") for kind in op.parameters.values())

    def forward(ctx: Any, *args: Any) -> Any:
        result = kernel.forward(*args)
        saved = op.saved(args, as_tuple(result))
        tensors, ctx.scalars = saved[: len(saved) - scalars], saved[len(saved) - scalars :]
        ctx.save_for_backward(*tensors)
        # The compiler's stand-in tensors are not plain, but it follows the kernel as a custom op.
        ctx.saved_kinds = _kinds(tensors) if type(args[0]) in PLAIN_TYPES else None
        if op.linear:
            pairs = zip(as_tuple(result), ctx.needs_input_grad, strict=False)
            ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return result

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # `loss.backward()` in a compiled function: a launch is not for tracing
            return torch.compiler.disable(backward)(ctx, *upstream)  # type: ignore[no-any-return]
        saved = (*ctx.saved_tensors, *ctx.scalars)
        needs = ctx.needs_input_grad[: op.differentiable]
        if op.sums:
            needs = needs[0] or needs[1], *needs[2:]
        if reason := ctx.saved_kinds and _beyond_kernels(upstream, saved[: len(ctx.saved_kinds)], ctx.saved_kinds):
            note_fallback(op.name, upstream[0].device, reason)
            gradients = _reference_backward(op, upstream, saved, needs)
        else:
            gradients = kernel_backward(*upstream, *saved, needs=needs)
        gradients = [gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)]
        return (*gradients[: op.sums], *gradients, *[None] * (len(op.parameters) - op.differentiable))

    # A class for each op, so that profiles and `grad_fn` name it.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"accel_{op.name}", (torch.autograd.Function,), methods)
    apply: Callable[..., Any] = function.apply
    return apply


def refuse_second_derivative(what: str, advice: str) -> None:
    """For a backward that autograd cannot follow, and would silently take for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"accel: {what} has no second derivative, which create_graph=True asks for. {advice}")


def _kinds(tensors: Sequence[Tensor | None]) -> list[Args]:
    return [() if t is None else (t.dtype, t.shape, t.device) for t in tensors]


def _beyond_kernels(upstream: Sequence[Tensor], saved: Args, saved_kinds: list[Args]) -> str | None:
    if torch.is_grad_enabled():
        return "the backward must itself be differentiable (create_graph=True)"
    if not all(is_plain(t) for t in (*upstream, *saved) if t is not None):
        return "the incoming gradient or a saved tensor is no plain tensor"
    if _kinds(saved) != saved_kinds:  # by saved_tensors_hooks, or by assigning to .data
        return "a saved tensor has changed its dtype, shape or device"
    return transform()


def _reference_backward(
    op: Op, upstream: Sequence[Tensor], saved: Args, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    # The gradient of a linear op is the same at every point, so zeros stand in for what was not saved.
    zeros = [torch.zeros(t.shape, dtype=t.dtype, device=t.device, requires_grad=True) for t in upstream if op.linear]
    args = [*zeros, *saved]
    with torch.enable_grad(), torch.autocast(upstream[0].device.type, enabled=False):
        # Views keep the gradients apart when one argument is the other, or was computed from it.
        args[: len(needs)] = [t if t is None else t.view_as(t) for t in args[: len(needs)]]
        leaves = [t for t, needed in zip(args, needs, strict=False) if needed]
        results = as_tuple(op.reference(*[torch.zeros_like(args[0])] * op.sums, *args))
    gradients = iter(torch.autograd.grad(results, leaves, upstream, create_graph=create_graph))
    return [next(gradients) if needed else None for needed in needs]
