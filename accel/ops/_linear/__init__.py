"""Projections. PyTorch's own are best on most devices, so patches call these only where a kernel is offered."""

from collections.abc import Callable

from torch import Tensor
from torch._C import _nn

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, autocast
from accel.ops._linear import samples
from accel.ops._swiglu import SWIGLU


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = dispatch(LINEAR, *autocast(x, weight, bias))
    return result


def linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """`swiglu` of two projections of `x`."""
    result: Tensor = dispatch(LINEAR_SWIGLU, *autocast(x, gate_weight, up_weight))
    return result


def linear_qkv(x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Three projections of `x`, for inference."""
    result: tuple[Tensor, Tensor, Tensor] = dispatch(LINEAR_QKV, *autocast(x, q_weight, k_weight, v_weight))
    return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _nn.linear(x, weight, bias)


def _linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return _project_then(SWIGLU.reference, x, gate_weight, up_weight)


def _linear_qkv(x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _nn.linear(x, q_weight), _nn.linear(x, k_weight), _nn.linear(x, v_weight)


def _project_then(
    swiglu: Callable[[Tensor, Tensor], Tensor], x: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Tensor:
    return swiglu(_nn.linear(x, gate_weight), _nn.linear(x, up_weight))


def _validate(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"linear: x is {list(x.shape)} but weight is {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: weight is {list(weight.shape)} but bias is {list(bias.shape)}")
    if others := [t.dtype for t in (weight, bias) if t is not None and t.dtype != x.dtype]:
        raise TypeError(f"linear: x is {x.dtype} but a parameter is {others[0]}")


def _validate_pair(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> None:
    _validate_each(x, gate_weight, up_weight)
    SWIGLU.validate(gate_weight, up_weight)


def _validate_each(x: Tensor, *weights: Tensor) -> None:
    for weight in weights:
        _validate(x, weight)


LINEAR = register_op(
    Op(
        name="linear",
        reference=_linear,
        validate=_validate,
        differentiable=("x", "weight", "bias"),
        read_for={"x": ("weight",), "weight": ("x",), "bias": ()},
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)

LINEAR_SWIGLU = register_op(
    Op(
        name="linear_swiglu",
        reference=_linear_swiglu,
        validate=_validate_pair,
        differentiable=("x", "gate_weight", "up_weight"),
        optional=True,
        built_from=("swiglu",),
        composition=_project_then,
        traits=samples.joint_traits,
        probe=samples.swiglu_probe,
        samples=samples.swiglu_usual,
        bad_inputs=samples.swiglu_bad,
        workloads=samples.swiglu_workloads,
    )
)

LINEAR_QKV = register_op(
    Op(
        name="linear_qkv",
        reference=_linear_qkv,
        validate=_validate_each,
        differentiable=(),
        outputs=("q", "k", "v"),
        optional=True,
        traits=samples.joint_traits,
        probe=samples.qkv_probe,
        samples=samples.qkv_usual,
        bad_inputs=samples.qkv_bad,
        workloads=samples.qkv_workloads,
    )
)
