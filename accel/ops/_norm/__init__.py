"""RMSNorm, and a residual connection with the norm that follows it. Those return the normalised sum, and the sum."""

from collections.abc import Callable

import torch
from torch import _VF, Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._norm import samples


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm over the last dimension: `weight * x / sqrt(mean(x ** 2) + eps)`.

    Args:
        x: The input, of shape `[..., width]`. It is normalised in at least fp32.
        weight: The scale, of shape `[width]`.
        eps: The constant that is added to the mean square.

    Returns:
        A tensor of the shape of `x`, in the promoted dtype of `x` and `weight`.

    Raises:
        TypeError: If `x` or `weight` is not a tensor, or `eps` is not a number.
        ValueError: If `weight` is not a vector as long as the last dimension of `x`.
    """
    result: Tensor = dispatch(RMS_NORM, x, weight, eps)
    return result


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> tuple[Tensor, Tensor]:
    """transformers rounds the sum before it normalises it, and vLLM does not. Both round before the weight."""
    result: tuple[Tensor, Tensor] = dispatch(ADD_RMS_NORM, x, residual, weight, eps, round_sum)
    return result


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalised sum has the wider of the sum's dtype and the weight's, whatever autocast says."""
    result: tuple[Tensor, Tensor] = dispatch(ADD_LAYER_NORM, x, residual, weight, bias, eps)
    return result


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(at_least_float32(x.dtype))
    unit = wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
    return weight * unit.to(x.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> tuple[Tensor, Tensor]:
    return _add_then_rms(_rms_norm, x, residual, weight, eps, round_sum)


def _add_then_rms(
    rms_norm: Callable[..., Tensor], x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool
) -> tuple[Tensor, Tensor]:
    if round_sum:
        total = residual + x
        return rms_norm(total, weight, eps), total
    dtype = torch.promote_types(x.dtype, residual.dtype)
    wide = x.to(at_least_float32(dtype)) + residual
    return weight * rms_norm(wide, _VF.ones_like(weight), eps).to(dtype), wide.to(dtype)


def _add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = residual + x
    dtype = torch.promote_types(total.dtype, weight.dtype)
    return _VF.layer_norm(total.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps).to(dtype), total


def _validate_rms(x: Tensor, weight: Tensor, eps: float) -> None:
    if weight.dim() != 1 or x.shape[-1:] != weight.shape:
        raise ValueError(
            "rms_norm: weight must be a vector as long as the last dimension of x, "
            f"but x is {list(x.shape)} and weight is {list(weight.shape)}"
        )


def _validate_add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> None:
    validate_rows("add_rms_norm", x, residual, weight)


def _validate_add_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    validate_rows("add_layer_norm", x, residual, weight, bias)
    if weight.dtype != bias.dtype:
        raise TypeError("add_layer_norm: the weight and the bias must have the same dtype")


def validate_rows(name: str, x: Tensor, other: Tensor, *vectors: Tensor, other_name: str = "residual") -> None:
    if x.shape != other.shape:
        raise ValueError(f"{name}: x is {list(x.shape)} but {other_name} is {list(other.shape)}, and they must match")
    for vector in vectors:
        if vector.dim() != 1 or vector.shape != x.shape[-1:]:
            shapes = f"x is {list(x.shape)} and one of them is {list(vector.shape)}"
            raise ValueError(f"{name}: a weight or bias must be as long as the last dimension of x, but {shapes}")


RMS_NORM = register_op(
    Op(
        name="rms_norm",
        reference=_rms_norm,
        validate=_validate_rms,
        differentiable=("x", "weight"),
        probe=samples.rms_probe,
        samples=samples.rms_usual,
        bad_inputs=samples.rms_bad,
        workloads=samples.rms_workloads,
    )
)

ADD_RMS_NORM = register_op(
    Op(
        name="add_rms_norm",
        reference=_add_rms_norm,
        validate=_validate_add_rms,
        differentiable=("x", "residual", "weight"),
        outputs=("out", "total"),
        sum_of=("x", "residual"),
        built_from=("rms_norm",),
        composition=_add_then_rms,
        probe=samples.add_rms_probe,
        samples=samples.add_rms_usual,
        bad_inputs=samples.add_rms_bad,
        workloads=samples.add_rms_workloads,
    )
)

ADD_LAYER_NORM = register_op(
    Op(
        name="add_layer_norm",
        reference=_add_layer_norm,
        validate=_validate_add_layer,
        differentiable=("x", "residual", "weight", "bias"),
        outputs=("out", "total"),
        sum_of=("x", "residual"),
        probe=samples.add_layer_probe,
        samples=samples.add_layer_usual,
        bad_inputs=samples.add_layer_bad,
        workloads=samples.add_layer_workloads,
    )
)
