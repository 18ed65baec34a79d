"""Inputs of an adapted linear layer, for checks, tests and benchmarks."""

import math
from collections.abc import Callable

from accel._registry._op import Args, Make, Widths


def _inputs(make: Make, shape: tuple[int, ...], outputs: int, rank: int, *, bias: bool, dropout: bool) -> Args:
    width = shape[-1]
    weight, a = (make(rows, width) / math.sqrt(width) for rows in (outputs, rank))
    mask = make(*shape) > -1 if dropout else None
    return make(*shape), weight, make(outputs) if bias else None, a, make(outputs, rank) / (2 * rank), mask, 1.7


def probe(make: Make, width: int) -> Args:
    return _inputs(make, (256, width), 160, 16, bias=True, dropout=True)


def usual(make: Make) -> dict[str, Args]:
    x, *rest = _inputs(make, (128, 80), 144, 16, bias=False, dropout=False)
    return {
        "text": _inputs(make, (2, 50, 256), 192, 16, bias=False, dropout=False),
        "with dropout": _inputs(make, (2, 50, 256), 192, 16, bias=False, dropout=True),
        "a tower's, of odd sizes": _inputs(make, (99, 144), 430, 12, bias=True, dropout=True),
        "transposed": (x.T.contiguous().T, *rest),
    }


def bad(make: Make) -> dict[str, Args]:
    x, weight, bias, a, b, mask, scale = _inputs(make, (4, 64), 32, 8, bias=True, dropout=True)
    return {
        "unequal ranks": (x, weight, bias, a[:4], b, mask, scale),
        "a short mask": (x, weight, bias, a, b, mask[:2], scale),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    outputs = w.kv_heads * w.head  # the smallest projection, since stock can take minutes over the others

    def layer(dropout: bool) -> Callable[[Make, int], Args]:
        return lambda make, tokens: _inputs(make, (tokens, w.hidden), outputs, 16, bias=False, dropout=dropout)

    return {f"{w.hidden} to {outputs}, rank 16{', dropout' * dropout}": layer(dropout) for dropout in (False, True)}
