"""Inputs of SwiGLU, for checks, tests and benchmarks."""

from collections.abc import Callable

from accel._registry._op import Args, Make, Widths


def probe(make: Make, width: int) -> Args:
    rows = max(2, 2048 // width)
    return make(1, rows, width) * 3, make(1, rows, width)


def usual(make: Make) -> dict[str, Args]:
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


def bad(make: Make) -> dict[str, Args]:
    return {
        "other width": (make(4, 64), make(4, 32)),
        "broadcast": (make(4, 64), make(1, 64)),
        "same size, other shape": (make(4, 64), make(64, 4)),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"width {w.mlp}": lambda make, tokens: (make(1, tokens, w.mlp), make(1, tokens, w.mlp))}
