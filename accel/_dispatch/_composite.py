"""For composite kernels and the loss, whose `autograd.Function` is their own."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from accel._registry._kernel import Gradients

_MOST = 4  # gradients; an operator has a fixed number of results
_running: dict[int, Callable[[Tensor], Gradients]] = {}


def refuse_second_derivative(what: str, advice: str) -> None:
    """Raises under `create_graph=True`. For a backward that autograd cannot follow, and would take for a constant.

    Args:
        what: The subject of the message, such as "the experts op".
        advice: A sentence on what to do instead.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(f"accel: {what} has no second derivative, which create_graph=True asks for. {advice}")


def matmul_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """`torch.mm(a, b, out=out)`, made safe for selective checkpointing, which may keep a matmul's result.

    Args:
        out: Where to write, which may be part of a larger tensor.
        a: The left matrix.
        b: The right matrix.
    """
    if is_selectively_checkpointed():
        out.copy_(a @ b)
    else:
        torch.mm(a, b, out=out)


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
    """Lets a backward that works on raw memory run under `is_grads_batched`, or a vmap of `autograd.grad`.

    Args:
        backward: That of an `autograd.Function` with one output, and gradients for its first four inputs at most.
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
