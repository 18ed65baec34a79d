"""The norms of q and k, then their rotation."""

from collections.abc import Callable

from torch import Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op
from accel.ops._norm import RMS_NORM
from accel.ops._norm_rotary import samples
from accel.ops._rotary import ROTARY_MUL, ROTARY_QK


def norm_rotary_qk(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """RMSNorm of each head, then rotary. q and k are [..., heads, width], and cos and sin [..., width]."""
    result: tuple[Tensor, Tensor] = dispatch(NORM_ROTARY_QK, q, k, q_weight, k_weight, cos, sin, eps)
    return result


def _reference(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return _in_turn(RMS_NORM.reference, ROTARY_QK.reference, q, k, q_weight, k_weight, cos, sin, eps)


def _in_turn(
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
    q, k = rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps)
    return rotary_qk(q, k, cos.unsqueeze(-2), sin.unsqueeze(-2), False)


def _validate(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> None:
    for x, weight in ((q, q_weight), (k, k_weight)):
        RMS_NORM.validate(x, weight, eps)
        ROTARY_MUL.validate(x, cos.unsqueeze(-2), sin.unsqueeze(-2))


NORM_ROTARY_QK = register_op(
    Op(
        name="norm_rotary_qk",
        reference=_reference,
        validate=_validate,
        differentiable=("q", "k", "q_weight", "k_weight"),
        outputs=("q_out", "k_out"),
        built_from=("rms_norm", "rotary_qk"),
        composition=_in_turn,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
