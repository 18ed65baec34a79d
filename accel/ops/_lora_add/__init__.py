"""What LoRA adapters add to their base layers' results, for a few rows in inference.

A projection is three tensors: the base layer's result, and the adapter's `a` and `b`, which may both be None. With
`autocast`, the matmuls run in the dtype of `x`, and otherwise in the adapter's. A result has its base's dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import _VF, Tensor
from torch._C._nn import linear

from accel._dispatch._route import dispatch, register_op
from accel._dispatch._select import is_offered
from accel._registry._casts import cast
from accel._registry._op import Op
from accel.ops._linear.matmul import project
from accel.ops._lora_add import samples
from accel.ops._lora_add.layout import projections
from accel.ops._swiglu import SWIGLU, swiglu

Term = tuple[Tensor | None, Tensor | None, float]
"""An adapter's `a`, `b` and scale."""


def lora_add(x: Tensor, bases: Sequence[Tensor], terms: Sequence[Term], autocast: bool) -> Sequence[Tensor]:
    """`base + linear(linear(x, a), b) * scale`, for one projection of `x` or for q, k and v."""
    op = LORA_ADD if len(bases) == 1 else LORA_ADD_QKV
    if not is_offered(op.name, x.device):
        return _by_matmuls(x, bases, terms, autocast)
    results = _dispatch(op, x, bases, terms, autocast)
    return (results,) if op is LORA_ADD else results


def lora_add_swiglu(x: Tensor, bases: Sequence[Tensor], terms: Sequence[Term], autocast: bool) -> Tensor:
    """`swiglu` of two such sums."""
    if not is_offered("lora_add_swiglu", x.device):
        return swiglu(*_by_matmuls(x, bases, terms, autocast))
    result: Tensor = _dispatch(LORA_ADD_SWIGLU, x, bases, terms, autocast)
    return result


def _dispatch(op: Op, x: Tensor, bases: Sequence[Tensor], terms: Sequence[Term], autocast: bool) -> Any:
    a, b, scales = zip(*terms, strict=True)
    return dispatch(op, x, *bases, *a, *b, *scales, autocast)


def _by_matmuls(x: Tensor, bases: Sequence[Tensor], terms: Sequence[Term], autocast: bool) -> list[Tensor]:
    """Where there is no kernel. The scale rides on the sum, and the projections share one cast of `x`."""
    results, inputs = [], {x.dtype: x}
    for base, (a, b, scale) in zip(bases, terms, strict=True):
        if a is None or b is None:
            results.append(base)
            continue
        dtype = x.dtype if autocast else a.dtype
        if dtype not in inputs:
            inputs[dtype] = x.to(dtype)
        update = project(project(inputs[dtype], cast(a, dtype)), cast(b, dtype))
        results.append(_VF.add(base, update, alpha=scale).to(base.dtype))
    return results


def _sum(x: Tensor, base: Tensor, a: Tensor | None, b: Tensor | None, scale: float, autocast: bool) -> Tensor:
    if a is None or b is None:
        return base.clone()
    dtype = x.dtype if autocast else a.dtype
    return (base + linear(linear(x.to(dtype), a.to(dtype)), b.to(dtype)) * scale).to(base.dtype)


def _swiglu_of_sums(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    gate_a: Tensor | None,
    up_a: Tensor | None,
    gate_b: Tensor | None,
    up_b: Tensor | None,
    gate_scale: float,
    up_scale: float,
    autocast: bool,
) -> Tensor:
    gate = _sum(x, gate, gate_a, gate_b, gate_scale, autocast)
    result: Tensor = SWIGLU.reference(gate, _sum(x, up, up_a, up_b, up_scale, autocast))
    return result


def _three_sums(
    x: Tensor,
    q_base: Tensor,
    k_base: Tensor,
    v_base: Tensor,
    q_a: Tensor | None,
    k_a: Tensor | None,
    v_a: Tensor | None,
    q_b: Tensor | None,
    k_b: Tensor | None,
    v_b: Tensor | None,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    autocast: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        _sum(x, q_base, q_a, q_b, q_scale, autocast),
        _sum(x, k_base, k_a, k_b, k_scale, autocast),
        _sum(x, v_base, v_a, v_b, v_scale, autocast),
    )


def _validate(x: Tensor, *rest: Any) -> None:
    for base, a, b, _ in projections(rest):
        if not base.dim() or base.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"lora_add: x is {list(x.shape)} but the output of a base layer is {list(base.shape)}")
        if a is None and b is None:
            continue
        if a is None or b is None or a.dtype != b.dtype:
            raise ValueError("lora_add: an adapter needs both a and b, in the same dtype")
        if a.shape[1:] != x.shape[-1:] or b.shape != (base.shape[-1], len(a)):
            shapes = f"its base is {list(base.shape)}, a is {list(a.shape)}, b is {list(b.shape)}"
            raise ValueError(f"lora_add: the shapes do not fit together: x is {list(x.shape)}, {shapes}")


def _validate_pair(x: Tensor, gate: Tensor, up: Tensor, *rest: Any) -> None:
    _validate(x, gate, up, *rest)
    SWIGLU.validate(gate, up)


def _register(name: str, reference: Callable[..., Any], inputs: samples.Inputs, **more: Any) -> Op:
    return register_op(
        Op(
            name=name,
            reference=reference,
            differentiable=(),
            optional=True,
            traits=samples.traits,
            probe=inputs.probe,
            samples=inputs.usual,
            bad_inputs=inputs.bad,
            workloads=inputs.workloads,
            **more,
        )
    )


LORA_ADD = _register("lora_add", _sum, samples.ONE, validate=_validate)
LORA_ADD_SWIGLU = _register("lora_add_swiglu", _swiglu_of_sums, samples.GATE_AND_UP, validate=_validate_pair)
LORA_ADD_QKV = _register("lora_add_qkv", _three_sums, samples.QKV, validate=_validate, outputs=("q", "k", "v"))
