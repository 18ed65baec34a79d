"""Inputs of the dropout mask, for checks, tests and benchmarks."""

import math
from collections.abc import Callable

from torch import Tensor

from accel._registry._op import Args, Make, Widths

# Elements. An H100's threads draw about 2^20 in each round of PyTorch's loop.
_SMALLEST_PROBE, _LARGEST_PROBE = 1 << 12, 1 << 22


def traits(x: Tensor, p: float, in_float32: bool) -> Args:
    """On a GPU the size decides which thread draws an element, so the probe is about as large as the call."""
    size = 1 << (x.numel() - 1).bit_length()
    return in_float32, min(max(size, _SMALLEST_PROBE), _LARGEST_PROBE)


def probe(make: Make, width: int, in_float32: bool, size: int) -> Args:
    rows = 8 * math.ceil(size / (8 * width))  # whole vectors, at any width
    return make(width).expand(rows, width), 0.3, in_float32


def usual(make: Make) -> dict[str, Args]:
    return {
        "for an fp32 adapter": (make(2, 19, 256), 0.05, True),
        "in its own dtype": (make(7, 64), 0.5, False),
        "an odd count": (make(7, 33), 0.1, True),
        "several rounds of a GPU's threads": (make(4096).expand(600, 4096), 0.05, True),
    }


def bad(make: Make) -> dict[str, Args]:
    return {"all is dropped": (make(4, 64), 1.0, True)}


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"{w.hidden}, for an fp32 adapter": lambda make, tokens: (make(tokens, w.hidden), 0.05, True)}
