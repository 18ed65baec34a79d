"""For composite kernels and the loss, whose `autograd.Function` is their own."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import _VF, Tensor
from torch._C import _len_torch_dispatch_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from accel._registry._kernel import Gradients
from accel._registry._op import Args, as_tuple
from accel._report._record import note_refusal
from accel._report._refusal import Refusal

SECOND_DERIVATIVE = Refusal("unsupported", "the backward", "must itself be differentiable (create_graph=True)")
_MOST = 4  # gradients; an operator has a fixed number of results
_running: dict[int, Callable[[Tensor], Gradients]] = {}


def refuse_second_derivative(what: str, advice: str) -> None:
    """Raises if a backward runs under `create_graph=True`. Call it in a backward that autograd cannot differentiate.

    Without it, autograd would silently treat the gradients as constants.

    Args:
        what: The subject of the error message, such as "the experts op".
        advice: A sentence that tells the user what to do instead.

    Raises:
        RuntimeError: If gradients are enabled, as they are in a backward under `create_graph=True`.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(f"accel: {what} has no second derivative, which create_graph=True needs. {advice}")


def differentiable_backward(
    name: str, reference: Callable[..., Any], args: Args, needed: Sequence[bool], *grad_outputs: Tensor | None
) -> Gradients:
    """Computes gradients with the reference, for a backward to return under `create_graph=True`.

    The status lists this as a fallback.

    Args:
        name: The name of the op, for the status.
        reference: A function that computes the results of the forward from `args`, using operators that have second
            derivatives.
        args: The arguments that the forward saved. If no gradient depends on the values of an argument, any tensor of
            the same shape and dtype will do.
        needed: Whether each of `args` needs a gradient, as in `ctx.needs_input_grad`.
        *grad_outputs: The gradient of each result, or None for a result that the loss does not use.

    Returns:
        A differentiable gradient for each of `args`, or None where there is none.
    """
    note_refusal(name, SECOND_DERIVATIVE, next(arg.device for arg in args if isinstance(arg, Tensor)))
    return gradients_of(reference, args, needed, grad_outputs)


def gradients_of(
    reference: Callable[..., Any], args: Args, needed: Sequence[bool], grad_outputs: Sequence[Tensor | None]
) -> Gradients:
    """One for each of `args`. It is None where none is needed, or where only unused results depend on the argument."""
    create_graph, needed = torch.is_grad_enabled(), needed[: len(args)]
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        args = tuple(_as_variable(arg) if need else arg for arg, need in zip(args, needed, strict=True))
        pairs = zip(as_tuple(reference(*args)), grad_outputs, strict=True)
        used = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
        if not used:
            return [None] * len(args)
        results, given = zip(*used, strict=True)
        variables = [arg for arg, need in zip(args, needed, strict=True) if need]
        found = iter(torch.autograd.grad(results, variables, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _as_variable(tensor: Tensor) -> Tensor:
    """A view keeps the gradients apart where one argument is another, or was made from it."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def matmul_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Computes `torch.mm(a, b, out=out)` in a way that is safe under selective checkpointing.

    Selective checkpointing may keep the result of a matmul, so there the product is computed first and then copied.

    Args:
        out: The `[m, n]` matrix to write to, which may be a view of a larger tensor.
        a: The left matrix, of shape `[m, k]`.
        b: The right matrix, of shape `[k, n]`.
    """
    if is_selectively_checkpointed():
        out.copy_(a @ b)
    else:
        _VF.mm(a, b, out=out)


def is_selectively_checkpointed() -> bool:
    modes = _get_current_dispatch_mode_stack() if _len_torch_dispatch_stack() else ()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def saving_as_it_is() -> AbstractContextManager[None]:
    """For a graph that is gone a moment later. The caller's hooks would offload or checkpoint what it saves."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def _one_sample(grad_output: Tensor, key: int) -> tuple[Tensor, ...]:
    gradients = [*_running[key](grad_output), *[None] * _MOST][:_MOST]
    return tuple(grad_output.new_empty(1) if gradient is None else gradient for gradient in gradients)


# PyTorch calls an operator that has no batching rule once for each sample.
_library = torch.library.Library("accel", "FRAGMENT")
_library.define(f"backward_of_each_sample(Tensor grad_output, int key) -> ({', '.join(['Tensor'] * _MOST)})")
for _key in ("CompositeExplicitAutograd", "Autograd"):  # the backward may use autograd itself
    _library.impl("backward_of_each_sample", _one_sample, _key)


def sample_by_sample(backward: Callable[[Any, Tensor], Gradients]) -> Callable[[Any, Tensor], Gradients]:
    """Decorates a backward that reads raw memory, so that it also works with batched gradients.

    Under `is_grads_batched=True` or a vmap of `autograd.grad`, the backward is then called once for each sample.

    Args:
        backward: The backward of an `autograd.Function` with one output. Only its first four inputs may have gradients.

    Returns:
        The wrapped backward.
    """

    @functools.wraps(backward)
    def of_any_gradient(ctx: Any, grad_output: Tensor) -> Gradients:
        if torch._C._has_storage(grad_output):
            return backward(ctx, grad_output)
        run = functools.partial(backward, ctx)
        _running[id(run)] = run
        try:
            gradients = torch.ops.accel.backward_of_each_sample(grad_output, id(run))
        finally:
            del _running[id(run)]
        return tuple(gradients[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))

    return of_any_gradient
