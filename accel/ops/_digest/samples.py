"""Inputs of the digest, for checks, tests and benchmarks."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths
from accel.ops._digest.keys import expand
from accel.ops._digest.layout import BLOCK, PIECE, blocks_in


def _bytes(make: Make, rows: int, width: int) -> Tensor:
    return make(rows, width).view(torch.uint8)[:, :width].contiguous()


def _with_keys(x: Tensor) -> Args:
    return x, *(key.to(x.device) for key in expand(b"samples", blocks_in(x.shape[-1])))


def probe(make: Make, width: int) -> Args:
    """Rows of several blocks stand for all longer ones, so they get a second piece."""
    return _with_keys(_bytes(make, 3, width + PIECE * (width > BLOCK)))


def usual(make: Make) -> dict[str, Args]:
    return {
        "embeddings": _with_keys(_bytes(make, 7, 4096)),
        "a weight": _with_keys(_bytes(make, 1, 19 * BLOCK + 48)),
        "pixels with gaps": _with_keys(_bytes(make, 9, 772)[:, :768]),
        "odd rows": _with_keys(_bytes(make, 4, BLOCK + 3)),
    }


def bad(make: Make) -> dict[str, Args]:
    x, inner, outer = _with_keys(_bytes(make, 2, BLOCK + 1))
    return {
        "not bytes": (make(2, 64), inner, outer),
        "a short inner key": (x, inner[:, 1:], outer),
        "a short outer key": (x, inner, outer[1:]),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"{w.hidden}": lambda make, tokens: _with_keys(make(tokens, w.hidden).view(torch.uint8))}
