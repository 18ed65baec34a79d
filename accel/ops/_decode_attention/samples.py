"""Inputs of decode attention, for checks, tests and benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths

_LARGEST_BLOCK = 512  # of keys. Ascend's operator has been reported to be right on the first block alone


def _inputs(
    make: Make,
    heads: int,
    kv_heads: int,
    head_dim: int,
    capacity: int,
    position: int | Sequence[int],
    starts: Sequence[int],
    tokens: int = 0,
) -> Args:
    """The hidden places hold numbers too, to show a kernel that reads them. With no `tokens`, q has no such axis."""
    rows = len(starts)
    q, k, v = (make(rows, *[tokens] * bool(tokens), count, head_dim) for count in (heads, kv_heads, kv_heads))
    caches = (make(rows, kv_heads, capacity, head_dim) for _ in range(2))
    places, first = torch.arange(capacity, device="cpu"), torch.tensor(starts, device="cpu")
    positions = torch.tensor(position, device="cpu").view(-1)
    mask = (places < first[:, None]) | (places >= positions[:, None] + max(tokens, 1))
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, *caches, *(t.to(q.device) for t in (mask, first, positions)), 0.8 * head_dim**-0.5


def _with_prefixes(make: Make, args: Args, sizes: Sequence[int], lengths: Sequence[int], longest: int) -> Args:
    """`sizes` and `lengths` are by group."""
    *own, scale = args
    _, kv_heads, _, head_dim = args[3].shape
    prefixes = (make(len(sizes), kv_heads, longest, head_dim) for _ in range(2))
    counts, ends = torch.tensor([0, *sizes], device="cpu"), torch.tensor(lengths, device="cpu")
    mask = torch.arange(longest, device="cpu") >= ends.repeat_interleave(counts[1:])[:, None]
    return *own, *prefixes, *(t.to(args[0].device) for t in (mask, ends, counts.cumsum(0))), max(sizes), scale


def _with_prefix_holes(args: Args, *holes: slice) -> Args:
    """One for each of the first rows."""
    for row, hole in enumerate(holes):
        args[10][row, hole] = True
    return args


def _with_holes(args: Args, holes: slice) -> Args:
    args[5][:, holes] = True
    return args


def traits(q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, *rest: Any) -> Args:
    """The last two are the form: whether each row has a position, and no axis of tokens, one token or several."""
    position, tokens = rest[3], 0 if q.dim() == 3 else 1 if q.shape[1] == 1 else 3
    return q.shape[-2] // k.shape[-2], key_cache.shape[2] > _LARGEST_BLOCK, len(position) > 1, tokens


def shared_traits(*args: Any) -> Args:
    group, long, *form = traits(*args)
    return group, long or args[8].shape[2] > _LARGEST_BLOCK, *form


def probe(make: Make, width: int, group: int, long: bool, by_row: bool = False, tokens: int = 0) -> Args:
    if long:
        args = _inputs(make, 2 * group, 2, width, 1344, [1200, 1023] if by_row else 1200, [0, 700], tokens)
        return _with_holes(args, slice(1100, 1110))
    args = _inputs(make, 2 * group, 2, width, 192, [150, 127, 3] if by_row else 150, [0, 70, 3], tokens)
    return _with_holes(args, slice(80, 90))


def shared_probe(make: Make, width: int, group: int, long: bool, by_row: bool, tokens: int) -> Args:
    capacity, last, longest = (576, 530, 640) if long else (96, 70, 128)
    args = _inputs(make, 2 * group, 2, width, capacity, [last, 0, 63, 9] if by_row else last, [0, 0, 5, 0], tokens)
    args = _with_prefixes(make, _with_holes(args, slice(20, 30)), [3, 0, 1], [longest - 20, 50, 70], longest)
    return _with_prefix_holes(args, slice(0, 40), slice(60, 70), slice(None))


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
        "a position for each row": _inputs(make, 8, 2, 128, 320, [300, 0, 319], [20, 0, 256]),
        "several tokens": _with_holes(_inputs(make, 8, 2, 128, 320, 254, [0, 254], 5), slice(256, 257)),
        "several tokens at each row's position": _inputs(make, 8, 2, 128, 128, [0, 125, 62], [0, 7, 0], 3),
        "an axis of one token": _inputs(make, 8, 2, 128, 64, 20, [0, 5], 1),
    }


def shared_usual(make: Make) -> dict[str, Args]:
    def grouped(sizes: list[int], lengths: list[int], position: int | list[int], tokens: int = 0) -> Args:
        own = _inputs(make, 4, 2, 128, 64, position, [0] * sum(sizes), tokens)
        return _with_prefixes(make, own, sizes, lengths, max(lengths) + 3)

    *loose, _, scale = grouped([1, 2], [30, 70], 9)
    return {
        "two groups": grouped([3, 2], [150, 70], 20),
        "a long prefix and the first token": grouped([2], [650], 0),
        "an empty group and an empty prefix": grouped([0, 2, 0, 1, 0], [9, 0, 40, 64, 5], 63),
        "rows that see parts of a prefix": _with_prefix_holes(grouped([3], [300], 9), slice(None), slice(0, 270)),
        "a large group": grouped([11], [50], 3),
        "a loose bound on the groups": (*loose, 64, scale),
        "several tokens at each row's position": grouped([2, 1], [90, 33], [0, 61, 30], 3),
    }


def bad(make: Make) -> dict[str, Args]:
    q, k, v, key_cache, value_cache, mask, *rest = _inputs(make, 4, 2, 64, 16, 9, [0, 2])
    return {
        "heads that do not group": (q[:, :3], k, v, key_cache, value_cache, mask, *rest),
        "a short mask": (q, k, v, key_cache, value_cache, mask[:, :10], *rest),
        "slices of the caches": (q, k, v, key_cache[:, :, :10], value_cache[:, :, :10], mask[:, :10], *rest),
        "three positions for two rows": (q, k, v, key_cache, value_cache, mask, rest[0], rest[1].repeat(3), rest[2]),
        "tokens in q alone": (q[:, None], k, v, key_cache, value_cache, mask, *rest),
        "more tokens than the caches hold": _inputs(make, 4, 2, 64, 16, 0, [0, 0], 17),
    }


def shared_bad(make: Make) -> dict[str, Args]:
    good = _with_prefixes(make, _inputs(make, 4, 2, 64, 16, 9, [0, 2, 0]), [2, 1], [5, 7], 8)
    *own, keys, values, mask, lengths, bounds, largest, scale = good
    return {
        "heads that do not group": (own[0][:, :3], *good[1:]),
        "prefixes with other heads": (*own, keys[:, :1], values[:, :1], mask, lengths, bounds, largest, scale),
        "a mask for each group": (*own, keys, values, mask[:2], lengths, bounds, largest, scale),
        "bounds without an end": (*own, keys, values, mask, lengths, bounds[:2], largest, scale),
        "groups too small for the rows": (*own, keys, values, mask, lengths, bounds, 1, scale),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def batch_of(rows: int) -> Callable[[Make, int], Args]:
        return lambda make, tokens: _inputs(make, w.heads, w.kv_heads, w.head, tokens, tokens - 1, [0] * rows)

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}, batch of {rows}": batch_of(rows) for rows in (1, 8)}


def shared_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def rollout(make: Make, tokens: int) -> Args:
        """The tokens are the prompt's, and each answer has 64 so far."""
        own = _inputs(make, w.heads, w.kv_heads, w.head, 64, 63, [0] * 16)
        return _with_prefixes(make, own, [8, 8], [tokens] * 2, tokens)

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}, 2 groups of 8": rollout}
