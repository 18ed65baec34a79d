"""A gated MLP's activation."""

from torch import Tensor
from torch._C._nn import silu

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op
from accel.ops._swiglu import samples


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Computes `silu(gate) * up`, the activation of a gated MLP.

    Args:
        gate: The output of the gate projection, of any shape.
        up: The output of the up projection, of the same shape.

    Returns:
        A tensor of that shape, in the promoted dtype of the two inputs.

    Raises:
        TypeError: If an argument is not a tensor.
        ValueError: If the shapes differ.
    """
    result: Tensor = dispatch(SWIGLU, gate, up)
    return result


def _reference(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def _validate(gate: Tensor, up: Tensor) -> None:
    if gate.shape != up.shape:
        raise ValueError(f"swiglu: the shapes must match, but gate is {list(gate.shape)} and up is {list(up.shape)}")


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
