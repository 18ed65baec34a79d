"""Inputs of an adapter's first matmul, for checks and tests."""

import math

from accel._registry._op import Args, Make


def _inputs(make: Make, rows: int, width: int, rank: int) -> Args:
    return make(rows, width), make(rank, width) / math.sqrt(width), make(rows, width) > -1


def _grad_inputs(make: Make, rows: int, width: int, rank: int, accumulate: bool) -> Args:
    return *_inputs(make, rows, width, rank), make(rows, rank), make(rows, width), accumulate


def probe(make: Make, width: int) -> Args:
    return _inputs(make, 150, width, 16)


def grad_probe(make: Make, width: int, accumulate: bool) -> Args:
    return _grad_inputs(make, 150, width, 16, accumulate)


def usual(make: Make) -> dict[str, Args]:
    return {"text": _inputs(make, 100, 256, 16), "odd sizes": _inputs(make, 99, 430, 12)}


def grad_usual(make: Make) -> dict[str, Args]:
    return {"text": _grad_inputs(make, 100, 256, 16, False), "odd sizes, added": _grad_inputs(make, 99, 430, 12, True)}


def bad(make: Make) -> dict[str, Args]:
    x, a, mask = _inputs(make, 4, 64, 8)
    return {"a short mask": (x, a, mask[:2])}


def grad_bad(make: Make) -> dict[str, Args]:
    x, a, mask, grad_low, *rest = _grad_inputs(make, 4, 64, 8, False)
    return {"another rank": (x, a, mask, grad_low[:, :4], *rest)}
