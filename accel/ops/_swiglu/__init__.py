from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import silu

from accel._dispatch._route import dispatcher
from accel._registry._op import Args, Make, Op, Widths


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape."""
    result: Tensor = _dispatch((gate, up))
    return result


def _reference(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def _validate(gate: Tensor, up: Tensor) -> None:
    if gate.shape != up.shape:
        raise ValueError(f"swiglu: gate is {list(gate.shape)} but up is {list(up.shape)}")


def _probe(make: Make, width: int) -> Args:
    rows = max(2, 2048 // width)
    return make(1, rows, width) * 3, make(1, rows, width)


def _samples(make: Make) -> dict[str, Args]:
    return {
        "width 6144": (make(2, 2, 6144), make(2, 2, 6144)),
        "one token": (make(1, 1, 9728), make(1, 1, 9728)),
        "vector": (make(3000), make(3000)),
        "odd width": (make(37, 75), make(37, 75)),
        "saturated gate": (make(8, 256) * 60, make(8, 256)),
        "halves of one tensor": tuple(make(5, 2 * 768).chunk(2, -1)),
        "transposed": (make(128, 20).T, make(20, 256)[:, ::2]),
        "expanded": (make(4, 512), make(1, 512).expand(4, 512)),
        "fp32 gate": (make(9, 256).float(), make(9, 256)),
        "fp32 up": (make(9, 256), make(9, 256).float()),
    }


def _bad_inputs(make: Make) -> dict[str, Args]:
    return {
        "other width": (make(4, 64), make(4, 32)),
        "broadcast": (make(4, 64), make(1, 64)),
        "same size, other shape": (make(4, 64), make(64, 4)),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"width {w.mlp}": lambda make, tokens: (make(1, tokens, w.mlp), make(1, tokens, w.mlp))}


_dispatch = dispatcher(
    Op(
        name="swiglu",
        parameters={"gate": "Tensor", "up": "Tensor"},
        reference=_reference,
        validate=_validate,
        differentiable=2,
        probe=_probe,
        samples=_samples,
        bad_inputs=_bad_inputs,
        workloads=_workloads,
    )
)
