"""The norm after a delta rule: RMSNorm, times the SiLU of a gate. The result has the dtype of `x`."""

from collections.abc import Callable

from torch import Tensor
from torch._C._nn import silu

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._norm import RMS_NORM, samples, validate_rows


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    result: Tensor = dispatch(GATED_RMS_NORM, x, gate, weight, eps)
    return result


def _reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm_then_gate(RMS_NORM.reference, x, gate, weight, eps)


def _norm_then_gate(rms_norm: Callable[..., Tensor], x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (rms_norm(x, weight, eps) * silu(gate.to(at_least_float32(gate.dtype)))).to(x.dtype)


def _validate(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    validate_rows("gated_rms_norm", x, gate, weight, other_name="gate")


GATED_RMS_NORM = register_op(
    Op(
        name="gated_rms_norm",
        reference=_reference,
        validate=_validate,
        differentiable=("x", "gate", "weight"),
        built_from=("rms_norm",),
        composition=_norm_then_gate,
        probe=samples.pair_probe,
        samples=samples.pair_usual,
        bad_inputs=samples.pair_bad,
        workloads=samples.gated_workloads,
    )
)
