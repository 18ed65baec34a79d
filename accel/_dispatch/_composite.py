"""Backwards that work on raw memory, under `is_grads_batched` or a vmap of `autograd.grad`.

PyTorch calls an operator that has no batching rule once for each sample. So such a backward is run from within one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]
_MOST = 4  # gradients; an operator has a fixed number of results
_running: dict[int, Callable[[Tensor], Gradients]] = {}


def _one_sample(grad_output: Tensor, key: int) -> tuple[Tensor, ...]:
    gradients = [*_running[key](grad_output), *[None] * _MOST][:_MOST]
    return tuple(grad_output.new_empty(1) if gradient is None else gradient for gradient in gradients)


_library = torch.library.Library("accel", "FRAGMENT")
_library.define(f"backward_of_each_sample(Tensor grad_output, int key) -> ({', '.join(['Tensor'] * _MOST)})")
for _key in ("CompositeExplicitAutograd", "Autograd"):  # the backward may use autograd itself
    _library.impl("backward_of_each_sample", _one_sample, _key)


def sample_by_sample(backward: Callable[[Any, Tensor], Gradients]) -> Callable[[Any, Tensor], Gradients]:
    """For the backward of an `autograd.Function` with one output."""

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
