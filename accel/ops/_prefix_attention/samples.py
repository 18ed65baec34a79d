"""Inputs of attention after a prefix, for checks, tests and benchmarks."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths


def _inputs(make: Make, q_lengths: list[int], k_lengths: list[int], heads: int, kv_heads: int, width: int) -> Args:
    q, k, v = make(sum(q_lengths), heads, width), *(make(sum(k_lengths), kv_heads, width) for _ in range(2))
    totals = (torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=q.device) for n in (q_lengths, k_lengths))
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, *totals, q_lengths, k_lengths, 0.8 * width**-0.5


def traits(q: Tensor, k: Tensor, *_: object) -> Args:
    return (bool(q.shape[1] != k.shape[1]),)


def probe(make: Make, width: int, grouped: bool) -> Args:
    return _inputs(make, [152, 7, 40], [152, 140, 60], 2 + 2 * grouped, 2, width)


def usual(make: Make) -> dict[str, Args]:
    return {
        "answers to one prompt": _inputs(make, [30, 9, 1], [30, 29, 21], 4, 2, 128),
        "a long prompt": _inputs(make, [200, 20], [200, 190], 2, 2, 64),
        # With fewer, the error of a right kernel's gradients is a matter of luck.
        "single queries": _inputs(make, [1] * 8, [1, 9, 30, 17, 64, 40, 23, 130], 4, 2, 64),
    }


def bad(make: Make) -> dict[str, Args]:
    return {"more queries than keys": _inputs(make, [4, 5], [6, 3], 2, 1, 64)}


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def group(make: Make, tokens: int) -> Args:
        answer = max(1, tokens // 12)
        return _inputs(make, [5 * answer] + [answer] * 7, [5 * answer] * 8, w.heads, w.kv_heads, w.head)

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}, 8 answers to a prompt": group}
