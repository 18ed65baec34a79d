"""Inputs of the projections, for checks, tests and benchmarks."""

import math
from collections.abc import Callable

from torch import Tensor

from accel._registry._op import Args, Make, Widths
from accel.ops._linear.layout import row_bucket

_MANY_ROWS = 40
_STREAMED_ROWS = 64  # up to here, the CPU's `linear` reads the weight as it lies
# A few large products carry most of the error. Among 512, a right kernel's exceeds the bound for one input in 50.
_ENOUGH_RESULTS = 2048


def _weight(make: Make, outputs: int, width: int) -> Tensor:
    return make(outputs, width) / math.sqrt(width)


def traits(x: Tensor, *_: object) -> Args:
    return (bool(x.numel() <= _STREAMED_ROWS * x.shape[-1]),)


def probe(make: Make, width: int, few_rows: bool) -> Args:
    return make(13 if few_rows else _STREAMED_ROWS + 5, width), _weight(make, 70, width), make(70)


def usual(make: Make) -> dict[str, Args]:
    return {
        "odd sizes": (make(2, 35, 300), _weight(make, 75, 300), make(75)),
        "one token": (make(1, 1, 2048), _weight(make, 130, 2048), None),
        "a few tokens": (make(7, 77), _weight(make, 203, 77), make(203)),
        "vector": (make(64), _weight(make, 256, 64), make(256)),
        "many rows": (make(1100, 24), _weight(make, 40, 24), None),
        "many columns": (make(66, 24), _weight(make, 1100, 24), make(1100)),
        "transposed": (make(96, 20).T, _weight(make, 96, 50).T, make(100)[::2]),
        "slices": (make(20, 3, 64)[:, 1], _weight(make, 48, 128)[:, ::2], None),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    outputs = w.kv_heads * w.head  # the smallest projection, since stock can take minutes over the others
    return {
        f"{w.hidden} to {outputs}": lambda make, tokens: (
            make(tokens, w.hidden),
            _weight(make, outputs, w.hidden),
            None,
        )
    }


def bad(make: Make) -> dict[str, Args]:
    return {"other width": (make(4, 64), make(8, 32), None), "short bias": (make(4, 64), make(8, 64), make(4))}


def joint_traits(x: Tensor, *_: object) -> Args:
    return (row_bucket(x) or _MANY_ROWS,)


def _pair_inputs(make: Make, outputs: int, *shape: int) -> Args:
    return make(*shape), _weight(make, outputs, shape[-1]), _weight(make, outputs, shape[-1])


def swiglu_probe(make: Make, width: int, rows: int) -> Args:
    return _pair_inputs(make, max(128, _ENOUGH_RESULTS // rows), rows, width)


def swiglu_usual(make: Make) -> dict[str, Args]:
    return {
        "text": _pair_inputs(make, 96, 2, 9, 128),
        "one token": _pair_inputs(make, _ENOUGH_RESULTS, 1, 1, 256),
        "odd sizes": _pair_inputs(make, 203, 7, 300),
        "transposed": (make(64, 20).T, _weight(make, 64, 50).T, _weight(make, 50, 64)),
    }


def swiglu_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"{w.hidden} to {w.mlp}": lambda make, tokens: _pair_inputs(make, w.mlp, 1, tokens, w.hidden)}


def swiglu_bad(make: Make) -> dict[str, Args]:
    return {"unequal weights": (make(4, 64), make(8, 64), make(4, 64))}


def _qkv_inputs(make: Make, q_size: int, kv_size: int, *shape: int) -> Args:
    return make(*shape), *(_weight(make, outputs, shape[-1]) for outputs in (q_size, kv_size, kv_size))


def qkv_probe(make: Make, width: int, rows: int) -> Args:
    return _qkv_inputs(make, 256, 128, rows, width)


def qkv_usual(make: Make) -> dict[str, Args]:
    return {
        "a few tokens": _qkv_inputs(make, 256, 128, 5, 1, 256),
        "one token": _qkv_inputs(make, 512, 256, 1, 1, 128),
        "odd sizes": _qkv_inputs(make, 75, 37, 7, 300),
        "a batch": _qkv_inputs(make, 256, 64, 27, 1, 512),
    }


def qkv_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    sizes = w.heads * w.head, w.kv_heads * w.head
    return {f"{w.hidden} to q, k and v": lambda make, tokens: _qkv_inputs(make, *sizes, tokens, 1, w.hidden)}


def qkv_bad(make: Make) -> dict[str, Args]:
    return {"other width": (make(4, 64), make(8, 64), make(4, 64), make(4, 32))}
