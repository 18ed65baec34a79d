from collections.abc import Callable

from torch import Tensor

from accel._dispatch._route import dispatcher
from accel._registry._op import Args, Make, Op, Widths, at_least_float32


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale each row of `x` to a root mean square of one, then by `weight`.

    The result has the wider of the two dtypes.
    """
    result: Tensor = _dispatch((x, weight, eps))
    return result


def _reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(at_least_float32(x.dtype))
    unit = wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
    return weight * unit.to(x.dtype)


def _validate(x: Tensor, weight: Tensor, eps: float) -> None:
    if weight.dim() != 1 or x.shape[-1:] != weight.shape:
        raise ValueError(
            "rms_norm: weight must be a vector as long as the last dimension of x, "
            f"but x is {list(x.shape)} and weight is {list(weight.shape)}"
        )


def _probe(make: Make, width: int) -> Args:
    # A large eps shows a kernel that ignores it.
    return make(1, max(3, 2048 // width), width), make(width), 0.1


def _samples(make: Make) -> dict[str, Args]:
    return {
        "hidden 2048": (make(2, 5, 2048), make(2048), 1e-6),
        "hidden 5120": (make(1, 3, 5120), make(5120), 1e-6),
        "heads of 128": (make(2, 9, 4, 128), make(128), 1e-6),
        "one token": (make(1, 1, 4096), make(4096), 1e-6),
        "vector": (make(2560), make(2560), 1e-5),
        "odd width": (make(37, 75), make(75), 1e-6),
        "squares beyond fp16": (make(8, 256) * 2000, make(256), 1e-6),
        "as small as eps": (make(8, 256) / 1000, make(256), 1e-6),
        "slice of wider rows": (make(9, 3, 128)[:, 1], make(128), 1e-6),
        "transposed": (make(128, 20).T, make(256)[::2], 1e-6),
        "expanded": (make(1, 512).expand(4, 512), make(512), 1e-6),
        "fp32 weight": (make(9, 256), make(256).float(), 1e-6),
        "fp32 input": (make(9, 256).float(), make(256), 1e-6),
    }


def _bad_inputs(make: Make) -> dict[str, Args]:
    return {
        "short weight": (make(4, 64), make(32), 1e-6),
        "weight of one": (make(4, 64), make(1), 1e-6),
        "matrix weight": (make(4, 64), make(4, 64), 1e-6),
        "scalars": (make(), make(), 1e-6),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {
        f"hidden {w.hidden}": lambda make, tokens: (make(1, tokens, w.hidden), make(w.hidden), 1e-6),
        f"{w.heads} heads of {w.head}": lambda make, tokens: (make(1, tokens, w.heads, w.head), make(w.head), 1e-6),
    }


_dispatch = dispatcher(
    Op(
        name="rms_norm",
        parameters={"x": "Tensor", "weight": "Tensor", "eps": "float"},
        reference=_reference,
        validate=_validate,
        differentiable=2,
        probe=_probe,
        samples=_samples,
        bad_inputs=_bad_inputs,
        workloads=_workloads,
    )
)

from accel.ops._norm.added import add_layer_norm as add_layer_norm, add_rms_norm as add_rms_norm  # noqa
