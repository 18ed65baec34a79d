"""A residual connection and the norm that follows it. Both ops return the normalised sum, and the sum."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from accel._dispatch._route import dispatcher
from accel._registry._op import OPS, Args, Make, Op, Widths, at_least_float32


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> tuple[Tensor, Tensor]:
    """transformers rounds the sum before it normalises it, and vLLM does not. Both round before the weight."""
    result: tuple[Tensor, Tensor] = _dispatch_rms((x, residual, weight, eps, round_sum))
    return result


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalised sum has the wider of the sum's dtype and the weight's, whatever autocast says."""
    result: tuple[Tensor, Tensor] = _dispatch_layer((x, residual, weight, bias, eps))
    return result


def _add_then_rms(
    rms_norm: Callable[..., Tensor], x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool
) -> tuple[Tensor, Tensor]:
    if round_sum:
        total = residual + x
        return rms_norm(total, weight, eps), total
    dtype = torch.promote_types(x.dtype, residual.dtype)
    wide = x.to(at_least_float32(dtype)) + residual
    return weight * rms_norm(wide, torch.ones_like(weight), eps).to(dtype), wide.to(dtype)


def _add_then_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = residual + x
    dtype = torch.promote_types(total.dtype, weight.dtype)
    return layer_norm(total.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps).to(dtype), total


def _validate(name: str, x: Tensor, residual: Tensor, *others: object) -> None:
    if x.shape != residual.shape:
        raise ValueError(f"{name}: x is {list(x.shape)} but residual is {list(residual.shape)}")
    for vector in others:
        if isinstance(vector, Tensor) and (vector.dim() != 1 or vector.shape != x.shape[-1:]):
            raise ValueError(f"{name}: x is {list(x.shape)}, but a vector for its rows is {list(vector.shape)}")


def _validate_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    _validate("add_layer_norm", x, residual, weight, bias)
    if weight.dtype != bias.dtype:
        raise TypeError("add_layer_norm: the weight and the bias must have one dtype")


def _inputs(make: Make, *shape: int) -> Args:
    # Off centre, to tell one norm from the other.
    return make(*shape) + 1, make(*shape), make(shape[-1])


def _strided_inputs(make: Make) -> Args:
    return make(9, 3, 128)[:, 1], make(128, 9).T, make(256)[::2]


def _rms_samples(make: Make) -> dict[str, Args]:
    return {
        "hidden 2560": (*_inputs(make, 2, 3, 2560), 1e-6, True),
        "one token": (*_inputs(make, 1, 1, 4096), 1e-6, True),
        "odd width": (*_inputs(make, 37, 75), 1e-6, True),
        "unrounded sum": (*_inputs(make, 5, 2048), 1e-6, False),
        "strided": (*_strided_inputs(make), 1e-6, True),
        "as under autocast": (make(9, 256), make(9, 256).float(), make(256).float(), 1e-6, True),
        "fp32 weight": (make(9, 256), make(9, 256), make(256).float(), 1e-6, True),
    }


def _layer_samples(make: Make) -> dict[str, Args]:
    return {
        "hidden 1152": (*_inputs(make, 7, 1152), make(1152), 1e-6),
        "odd width": (*_inputs(make, 2, 19, 75), make(75), 1e-6),
        "far off centre": (make(9, 256) + 30, make(9, 256), make(256), make(256), 1e-6),
        "strided": (*_strided_inputs(make), make(256)[::2], 1e-6),
        "fp32 weight": (make(9, 256), make(9, 256), make(256).float(), make(256).float(), 1e-6),
        "as under autocast": (make(9, 256), make(9, 256).float(), make(256).float(), make(256).float(), 1e-6),
    }


def _bad_inputs(make: Make, *rest: object) -> dict[str, Args]:
    return {
        "broadcast": (make(4, 64), make(1, 64), make(64), *rest),
        "short weight": (make(4, 64), make(4, 64), make(32), *rest),
    }


def _probe_inputs(make: Make, width: int) -> Args:
    return _inputs(make, max(3, 2048 // width), width)


def _rms_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"hidden {w.hidden}": lambda make, tokens: (*_inputs(make, 1, tokens, w.hidden), 1e-6, True)}


def _layer_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    width = w.vision_heads * w.vision_head
    return {f"vision {width}": lambda make, tokens: (*_inputs(make, tokens, width), make(width), 1e-6)}


_dispatch_rms = dispatcher(
    Op(
        name="add_rms_norm",
        parameters={"x": "Tensor", "residual": "Tensor", "weight": "Tensor", "eps": "float", "round_sum": "bool"},
        reference=partial(_add_then_rms, OPS["rms_norm"].reference),
        validate=partial(_validate, "add_rms_norm"),
        outputs=2,
        differentiable=3,
        sums=True,
        built_from=("rms_norm",),
        composition=_add_then_rms,
        probe=lambda make, width, round_sum: (*_probe_inputs(make, width), 0.1, round_sum),
        samples=_rms_samples,
        bad_inputs=lambda make: _bad_inputs(make, 1e-6, True),
        workloads=_rms_workloads,
    )
)

_dispatch_layer = dispatcher(
    Op(
        name="add_layer_norm",
        parameters={"x": "Tensor", "residual": "Tensor", "weight": "Tensor", "bias": "Tensor", "eps": "float"},
        reference=_add_then_layer,
        validate=_validate_layer,
        outputs=2,
        differentiable=4,
        sums=True,
        probe=lambda make, width: (*_probe_inputs(make, width), make(width), 0.1),
        samples=_layer_samples,
        bad_inputs=lambda make: _bad_inputs(make, make(64), 1e-6),
        workloads=_layer_workloads,
    )
)
