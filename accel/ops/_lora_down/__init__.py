"""An adapter's first matmul after dropout, and its gradients. A kernel applies the mask as it reads or writes."""

import torch
from torch import _VF, Tensor

from accel._dispatch._route import dispatch, register_op
from accel._dispatch._select import is_offered
from accel._registry._op import Op
from accel.ops._linear.matmul import project
from accel.ops._lora_down import samples


def lora_down(x: Tensor, a: Tensor, mask: Tensor) -> Tensor:
    """`(x * mask) @ a.T`, for x and a bool mask of [rows, width] and `a` of [rank, width]. It has no gradient."""
    low: Tensor = dispatch(LORA_DOWN, x, a, mask) if is_offered("lora_down", x.device) else _forward(x, a, mask)
    return low


def lora_down_grad(
    x: Tensor, a: Tensor, mask: Tensor, grad_low: Tensor, grad_x: Tensor | None, accumulate: bool
) -> Tensor:
    """Returns the gradient of `a`. That of x is written to the contiguous `grad_x`, or added if `accumulate`."""
    args = x, a, mask, grad_low, grad_x, accumulate
    grad_a: Tensor = dispatch(LORA_DOWN_GRAD, *args) if is_offered("lora_down_grad", x.device) else _backward(*args)
    return grad_a


def _forward(x: Tensor, a: Tensor, mask: Tensor) -> Tensor:
    return project(x * mask, a)


def _backward(x: Tensor, a: Tensor, mask: Tensor, grad_low: Tensor, grad_x: Tensor | None, accumulate: bool) -> Tensor:
    if grad_x is not None and accumulate:
        grad_x += project(grad_low, a.T).mul_(mask)
    elif grad_x is not None:
        _VF.mul(project(grad_low, a.T), mask, out=grad_x)
    return project(grad_low.T, (x * mask).T)


def _validate(x: Tensor, a: Tensor, mask: Tensor) -> None:
    if x.dim() != 2 or a.shape[1:] != x.shape[1:] or mask.shape != x.shape:
        shapes = f"x is {list(x.shape)}, a is {list(a.shape)}, the mask is {list(mask.shape)}"
        raise ValueError(f"lora_down: the shapes do not fit together: {shapes}")
    if a.dtype != x.dtype or mask.dtype != torch.bool:
        raise TypeError("lora_down: x and a must have the same dtype, and the mask must be bool")


def _validate_grad(
    x: Tensor, a: Tensor, mask: Tensor, grad_low: Tensor, grad_x: Tensor | None, accumulate: bool
) -> None:
    _validate(x, a, mask)
    if (grad_low.shape, grad_low.dtype) != ((len(x), len(a)), x.dtype):
        raise ValueError(f"lora_down_grad: grad_low must be {[len(x), len(a)]}, in x's dtype")
    if grad_x is not None and not ((grad_x.shape, grad_x.dtype) == (x.shape, x.dtype) and grad_x.is_contiguous()):
        raise ValueError("lora_down_grad: grad_x must be contiguous, with x's shape and dtype")


LORA_DOWN = register_op(
    Op(
        name="lora_down",
        reference=_forward,
        validate=_validate,
        differentiable=(),
        indices=("mask",),
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)

LORA_DOWN_GRAD = register_op(
    Op(
        name="lora_down_grad",
        reference=_backward,
        validate=_validate_grad,
        differentiable=(),
        indices=("mask",),
        writes=("grad_x",),
        optional=True,
        traits=samples.traits,
        probe=samples.grad_probe,
        samples=samples.grad_usual,
        bad_inputs=samples.grad_bad,
        workloads=samples.grad_workloads,
    )
)
