"""Inputs of `linear_gelu`, for checks, tests and benchmarks."""

import math
from collections.abc import Callable

from accel._registry._op import Args, Make, Widths


def _inputs(make: Make, outputs: int, *shape: int) -> Args:
    return make(*shape), make(outputs, shape[-1]) / math.sqrt(shape[-1]), make(outputs)


def probe(make: Make, width: int) -> Args:
    return _inputs(make, 128, 24, width)


def usual(make: Make) -> dict[str, Args]:
    return {
        "patches": _inputs(make, 96, 24, 1, 144),
        "odd sizes": _inputs(make, 75, 7, 300),
        "transposed": (make(96, 20).T, make(96, 50).T / 10, make(100)[::2]),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    width = w.vision_heads * w.vision_head
    return {f"{width} to {4 * width}": lambda make, tokens: _inputs(make, 4 * width, tokens, width)}


def bad(make: Make) -> dict[str, Args]:
    return {"other width": (make(4, 64), make(8, 32), make(8)), "short bias": (make(4, 64), make(8, 64), make(4))}
