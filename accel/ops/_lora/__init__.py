"""A linear layer with a LoRA adapter, as PEFT computes it under autocast or in one dtype."""

import torch
from torch import Tensor
from torch._C._nn import linear

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op
from accel.ops._lora import samples


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """`linear(x, weight, bias) + linear(linear(x * mask, a), b) * scale`. Dropout's own factor is part of `scale`."""
    result: Tensor = dispatch(LORA_LINEAR, x, weight, bias, a, b, mask, scale)
    return result


def _reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    return linear(x, weight, bias) + linear(linear(x if mask is None else x * mask, a), b) * scale


def _validate(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, mask: Tensor | None, scale: float
) -> None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        bias_shape = None if bias is None else list(bias.shape)
        shapes = f"x is {list(x.shape)}, weight is {list(weight.shape)}, bias is {bias_shape}"
        raise ValueError(f"lora_linear: the shapes do not fit together: {shapes}")
    if a.shape[1:] != weight.shape[1:] or b.shape != (len(weight), len(a)):
        shapes = f"weight is {list(weight.shape)}, a is {list(a.shape)}, b is {list(b.shape)}"
        raise ValueError(f"lora_linear: the shapes do not fit together: {shapes}")
    if mask is not None and (mask.shape != x.shape or mask.dtype != torch.bool):
        raise ValueError(f"lora_linear: the mask must be bool and of the shape {list(x.shape)}")
    if others := [t.dtype for t in (weight, bias, a, b) if t is not None and t.dtype != x.dtype]:
        raise TypeError(f"lora_linear: x is {x.dtype} but a parameter is {others[0]}")


LORA_LINEAR = register_op(
    Op(
        name="lora_linear",
        reference=_reference,
        validate=_validate,
        differentiable=("x", "weight", "bias", "a", "b"),
        indices=("mask",),
        optional=True,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
