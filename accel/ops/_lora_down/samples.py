"""Inputs of an adapter's first matmul, for checks, tests and benchmarks."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from accel._registry._op import Args, Make, Widths


def _inputs(make: Make, rows: int, width: int, rank: int) -> Args:
    return make(rows, width), make(rank, width) / math.sqrt(width), make(rows, width) > -1


def _grad_inputs(make: Make, rows: int, width: int, rank: int, accumulate: bool) -> Args:
    return *_inputs(make, rows, width, rank), make(rows, rank), make(rows, width), accumulate


def traits(x: Tensor, a: Tensor, *rest: object) -> Args:
    """The rank, and for the gradients whether they accumulate."""
    return len(a), *(arg for arg in rest if isinstance(arg, bool))


def probe(make: Make, width: int, rank: int) -> Args:
    return _inputs(make, 150, width, rank)


def grad_probe(make: Make, width: int, rank: int, accumulate: bool) -> Args:
    return _grad_inputs(make, 150, width, rank, accumulate)


def usual(make: Make) -> dict[str, Args]:
    return {"text": _inputs(make, 100, 256, 16), "odd sizes": _inputs(make, 99, 430, 12)}


def grad_usual(make: Make) -> dict[str, Args]:
    return {
        "text": _grad_inputs(make, 100, 256, 16, False),
        "odd sizes, added": _grad_inputs(make, 99, 430, 12, True),
        "a frozen input": (*_inputs(make, 300, 64, 8), make(300, 8), None, False),
    }


def bad(make: Make) -> dict[str, Args]:
    x, a, mask = _inputs(make, 4, 64, 8)
    return {"a short mask": (x, a, mask[:2])}


def grad_bad(make: Make) -> dict[str, Args]:
    x, a, mask, grad_low, *rest = _grad_inputs(make, 4, 64, 8, False)
    return {"another rank": (x, a, mask, grad_low[:, :4], *rest)}


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"{width}, rank 16": partial(_inputs, width=width, rank=16) for width in (w.hidden, w.mlp)}


def grad_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    inputs = partial(_grad_inputs, rank=16, accumulate=False)
    return {f"{width}, rank 16": partial(inputs, width=width) for width in (w.hidden, w.mlp)}
