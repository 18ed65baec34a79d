"""Qwen3.5's RMSNorm, alone, after a residual and before rotary. It scales by 1 + weight, and rounds only at the end."""

from collections.abc import Callable

from torch import _VF, Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._norm import RMS_NORM, validate_rows
from accel.ops._norm import samples as norm_samples
from accel.ops._rotary import ROTARY_MUL, ROTARY_QK
from accel.ops._zero_centred import samples


def zero_centred_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    result: Tensor = dispatch(ZERO_CENTRED_RMS_NORM, x, weight, eps)
    return result


def add_zero_centred_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum."""
    result: tuple[Tensor, Tensor] = dispatch(ADD_ZERO_CENTRED_RMS_NORM, x, residual, weight, eps)
    return result


def zero_centred_norm_rotary_qk(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """q and k are [..., heads, width]. Of each head, only as much turns as cos and sin are wide."""
    result: tuple[Tensor, Tensor] = dispatch(ZERO_CENTRED_NORM_ROTARY_QK, q, k, q_weight, k_weight, cos, sin, eps)
    return result


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _in_float32(RMS_NORM.reference, x, weight, eps)


def _in_float32(rms_norm: Callable[..., Tensor], x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = at_least_float32(x.dtype)
    return rms_norm(x.to(wide), 1 + weight.to(wide), eps).to(x.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _add_then_norm(RMS_NORM.reference, x, residual, weight, eps)


def _add_then_norm(
    rms_norm: Callable[..., Tensor], x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = residual + x
    return _in_float32(rms_norm, total, weight, eps), total


def _norm_rotary(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return _norm_then_rotary(RMS_NORM.reference, ROTARY_QK.reference, q, k, q_weight, k_weight, cos, sin, eps)


def _norm_then_rotary(
    rms_norm: Callable[..., Tensor],
    rotary_qk: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    q, k, turning = _in_float32(rms_norm, q, q_weight, eps), _in_float32(rms_norm, k, k_weight, eps), cos.shape[-1]
    q_turned, k_turned = rotary_qk(q[..., :turning], k[..., :turning], cos.unsqueeze(-2), sin.unsqueeze(-2), False)
    return _VF.cat([q_turned, q[..., turning:]], -1), _VF.cat([k_turned, k[..., turning:]], -1)


def _validate_add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    validate_rows("add_zero_centred_rms_norm", x, residual, weight)


def _validate_norm_rotary(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> None:
    for x, weight in ((q, q_weight), (k, k_weight)):
        RMS_NORM.validate(x, weight, eps)
        ROTARY_MUL.validate(x[..., : cos.shape[-1]], cos.unsqueeze(-2), sin.unsqueeze(-2))
    if q.shape[-1] != k.shape[-1]:
        shapes = f"q is {list(q.shape)} and k is {list(k.shape)}"
        raise ValueError(f"zero_centred_norm_rotary_qk: the head dimensions must be equal, but {shapes}")


ZERO_CENTRED_RMS_NORM = register_op(
    Op(
        name="zero_centred_rms_norm",
        reference=_norm,
        validate=RMS_NORM.validate,
        differentiable=("x", "weight"),
        built_from=("rms_norm",),
        composition=_in_float32,
        probe=norm_samples.rms_probe,
        samples=samples.norm_usual,
        bad_inputs=norm_samples.rms_bad,
        workloads=samples.norm_workloads,
    )
)

ADD_ZERO_CENTRED_RMS_NORM = register_op(
    Op(
        name="add_zero_centred_rms_norm",
        reference=_add_norm,
        validate=_validate_add_norm,
        differentiable=("x", "residual", "weight"),
        outputs=("out", "total"),
        sum_of=("x", "residual"),
        built_from=("rms_norm",),
        composition=_add_then_norm,
        probe=norm_samples.pair_probe,
        samples=norm_samples.pair_usual,
        bad_inputs=norm_samples.pair_bad,
        workloads=samples.add_norm_workloads,
    )
)

ZERO_CENTRED_NORM_ROTARY_QK = register_op(
    Op(
        name="zero_centred_norm_rotary_qk",
        reference=_norm_rotary,
        validate=_validate_norm_rotary,
        differentiable=("q", "k", "q_weight", "k_weight"),
        outputs=("q_out", "k_out"),
        built_from=("rms_norm", "rotary_qk"),
        composition=_norm_then_rotary,
        traits=samples.rotary_traits,
        probe=samples.rotary_probe,
        samples=samples.rotary_usual,
        bad_inputs=samples.rotary_bad,
        workloads=samples.rotary_workloads,
    )
)
