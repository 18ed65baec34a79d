"""The first half of a vision MLP, for inference. Worth calling only where a matmul has GELU in its epilogue."""

from torch import Tensor
from torch._C import _nn

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, autocast
from accel.ops._linear import LINEAR
from accel.ops._linear_gelu import samples


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GELU, in its tanh approximation, of a projection."""
    result: Tensor = dispatch(LINEAR_GELU, *autocast(x, weight, bias))
    return result


def _reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _nn.gelu(_nn.linear(x, weight, bias), approximate="tanh")


LINEAR_GELU = register_op(
    Op(
        name="linear_gelu",
        reference=_reference,
        validate=LINEAR.validate,
        differentiable=(),
        optional=True,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
