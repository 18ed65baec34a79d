"""Inputs of decode attention, for checks, tests and benchmarks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths

_LARGEST_BLOCK = 512  # of keys. Ascend's operator has been reported to be right on the first block alone


def _inputs(
    make: Make, heads: int, kv_heads: int, head_dim: int, capacity: int, position: int, starts: Sequence[int]
) -> Args:
    """The hidden places hold numbers too, to show a kernel that reads them."""
    rows = len(starts)
    q, k, v = (make(rows, count, head_dim) for count in (heads, kv_heads, kv_heads))
    caches = (make(rows, kv_heads, capacity, head_dim) for _ in range(2))
    places, first = torch.arange(capacity, device="cpu"), torch.tensor(starts, device="cpu")
    lengths = (places < first[:, None]) | (places > position), first, torch.tensor([position], device="cpu")
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, *caches, *(t.to(q.device) for t in lengths), 0.8 * head_dim**-0.5


def _with_holes(args: Args, holes: slice) -> Args:
    args[5][:, holes] = True
    return args


def traits(q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, *_: object) -> Args:
    return q.shape[1] // k.shape[1], key_cache.shape[2] > _LARGEST_BLOCK


def probe(make: Make, width: int, group: int, long: bool) -> Args:
    if long:
        return _with_holes(_inputs(make, 2 * group, 2, width, 1344, 1200, [0, 700]), slice(1100, 1110))
    return _with_holes(_inputs(make, 2 * group, 2, width, 192, 150, [0, 70, 3]), slice(80, 90))


def usual(make: Make) -> dict[str, Args]:
    q, k, v, *rest = _inputs(make, 8, 2, 128, 64, 20, [0, 5])
    packed = torch.cat([q, k, v], 1).split([8, 2, 2], 1)
    return {
        "left-padded rows": _inputs(make, 8, 2, 128, 192, 150, [0, 70, 149]),
        "one long row": _inputs(make, 8, 4, 128, 704, 650, [0]),
        "right padding, then new tokens": _with_holes(_inputs(make, 8, 2, 128, 256, 210, [0, 0]), slice(30, 200)),
        "the last place": _inputs(make, 16, 2, 128, 64, 63, [0, 63]),
        "a hidden new token": _with_holes(_inputs(make, 8, 2, 128, 64, 40, [0, 7]), slice(40, 41)),
        "groups of seven": _inputs(make, 14, 2, 64, 128, 64, [0, 9]),
        "no groups": _inputs(make, 3, 3, 80, 70, 33, [2, 0, 0, 1]),
        "from a packed qkv": (*packed, *rest),
    }


def bad(make: Make) -> dict[str, Args]:
    q, k, v, key_cache, value_cache, mask, *rest = _inputs(make, 4, 2, 64, 16, 9, [0, 2])
    return {
        "heads that do not group": (q[:, :3], k, v, key_cache, value_cache, mask, *rest),
        "a short mask": (q, k, v, key_cache, value_cache, mask[:, :10], *rest),
        "slices of the caches": (q, k, v, key_cache[:, :, :10], value_cache[:, :, :10], mask[:, :10], *rest),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def batch_of(rows: int) -> Callable[[Make, int], Args]:
        return lambda make, tokens: _inputs(make, w.heads, w.kv_heads, w.head, tokens, tokens - 1, [0] * rows)

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}, batch of {rows}": batch_of(rows) for rows in (1, 8)}
