"""A gated MLP's activation."""

from torch import Tensor
from torch._C._nn import silu

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op
from accel.ops._swiglu import samples


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape."""
    result: Tensor = dispatch(SWIGLU, gate, up)
    return result


def _reference(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def _validate(gate: Tensor, up: Tensor) -> None:
    if gate.shape != up.shape:
        raise ValueError(f"swiglu: gate is {list(gate.shape)} but up is {list(up.shape)}")


SWIGLU = register_op(
    Op(
        name="swiglu",
        reference=_reference,
        validate=_validate,
        differentiable=("gate", "up"),
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
