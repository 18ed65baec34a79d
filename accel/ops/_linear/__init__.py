"""Projections. PyTorch's own are best on most devices, so patches call these only where a kernel is offered."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from accel._dispatch._route import dispatcher
from accel._registry._op import OPS, Args, Make, Op, Widths, autocast
from accel.ops import _swiglu  # noqa: F401  (an op is defined after its parts)

FEW_ROWS = 8  # up to here, a product is bound by reading the weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = _dispatch_linear(autocast(x, weight, bias))
    return result


def linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """`swiglu` of two projections of `x`."""
    result: Tensor = _dispatch_swiglu(autocast(x, gate_weight, up_weight))
    return result


def _project_then(
    swiglu: Callable[[Tensor, Tensor], Tensor], x: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Tensor:
    return swiglu(functional.linear(x, gate_weight), functional.linear(x, up_weight))


def _validate(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"linear: x is {list(x.shape)} but weight is {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: weight is {list(weight.shape)} but bias is {list(bias.shape)}")
    if others := [t.dtype for t in (weight, bias) if t is not None and t.dtype != x.dtype]:
        raise TypeError(f"linear: x is {x.dtype} but a parameter is {others[0]}")


def _validate_pair(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> None:
    _validate(x, gate_weight)
    _validate(x, up_weight)
    OPS["swiglu"].validate(gate_weight, up_weight)


def _weight(make: Make, outputs: int, width: int) -> Tensor:
    return make(outputs, width) / math.sqrt(width)


def _probe(make: Make, width: int, few_rows: bool) -> Args:
    return make(3 if few_rows else FEW_ROWS + 5, width), _weight(make, 70, width), make(70)


def _samples(make: Make) -> dict[str, Args]:
    return {
        "odd sizes": (make(2, 19, 300), _weight(make, 75, 300), make(75)),
        "one token": (make(1, 1, 2048), _weight(make, 130, 2048), None),
        "a few tokens": (make(7, 77), _weight(make, 203, 77), make(203)),
        "vector": (make(64), _weight(make, 256, 64), make(256)),
        "many rows": (make(1100, 24), _weight(make, 40, 24), None),
        "many columns": (make(20, 24), _weight(make, 1100, 24), make(1100)),
        "transposed": (make(96, 20).T, _weight(make, 96, 50).T, make(100)[::2]),
        "slices": (make(20, 3, 64)[:, 1], _weight(make, 48, 128)[:, ::2], None),
    }


def _pair_inputs(make: Make, outputs: int, *shape: int) -> Args:
    return make(*shape), _weight(make, outputs, shape[-1]), _weight(make, outputs, shape[-1])


def _pair_samples(make: Make) -> dict[str, Args]:
    return {
        "text": _pair_inputs(make, 96, 2, 9, 128),
        "one token": _pair_inputs(make, 768, 1, 1, 256),
        "transposed": (make(64, 20).T, _weight(make, 64, 50).T, _weight(make, 50, 64)),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    outputs = w.kv_heads * w.head  # the smallest projection, since stock can take minutes over the others
    return {
        f"{w.hidden} to {outputs}": lambda make, tokens: (
            make(tokens, w.hidden),
            _weight(make, outputs, w.hidden),
            None,
        )
    }


def _pair_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"{w.hidden} to {w.mlp}": lambda make, tokens: _pair_inputs(make, w.mlp, 1, tokens, w.hidden)}


_dispatch_linear = dispatcher(
    Op(
        name="linear",
        parameters={"x": "Tensor", "weight": "Tensor", "bias": "Tensor?"},
        reference=functional.linear,
        validate=_validate,
        differentiable=3,
        optional=True,
        traits=lambda x, *_: (bool(x.numel() <= FEW_ROWS * x.shape[-1]),),
        probe=_probe,
        samples=_samples,
        bad_inputs=lambda make: {
            "other width": (make(4, 64), make(8, 32), None),
            "short bias": (make(4, 64), make(8, 64), make(4)),
        },
        workloads=_workloads,
    )
)

_dispatch_swiglu = dispatcher(
    Op(
        name="linear_swiglu",
        parameters={"x": "Tensor", "gate_weight": "Tensor", "up_weight": "Tensor"},
        reference=partial(_project_then, OPS["swiglu"].reference),
        validate=_validate_pair,
        differentiable=3,
        optional=True,
        built_from=("swiglu",),
        composition=_project_then,
        probe=lambda make, width: _pair_inputs(make, 128, 16, width),
        samples=_pair_samples,
        bad_inputs=lambda make: {"unequal weights": (make(4, 64), make(8, 64), make(4, 64))},
        workloads=_pair_workloads,
    )
)
