"""Inputs of variable-length attention, for checks, tests and benchmarks."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths

_SHORT = 128  # tokens; PyTorch has another kernel for longer sequences


def _inputs(make: Make, lengths: list[int], heads: int, kv_heads: int, width: int, *, causal: bool = False) -> Args:
    q, (k, v) = make(sum(lengths), heads, width), make(sum(lengths), 2, kv_heads, width).unbind(1)
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=q.device)
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, cu_seqlens, lengths, 0.8 * width**-0.5, causal


def probe(make: Make, width: int, grouped: bool, long: bool, causal: bool) -> Args:
    return _inputs(make, [7, 24 + long * _SHORT, 40], 2 + 2 * grouped, 2, width, causal=causal)


def usual(make: Make) -> dict[str, Args]:
    return {
        "vision heads of 72": _inputs(make, [24, 8, 16], 2, 2, 72),
        "vision heads of 64": _inputs(make, [4, 200], 2, 2, 64),
        "packed text": _inputs(make, [1, 30, 9], 4, 2, 128, causal=True),
    }


def bad(make: Make) -> dict[str, Args]:
    q, k, v, cu_seqlens, lengths, *rest = _inputs(make, [4, 4], 3, 1, 64)
    return {
        "lengths that fall short": (q, k, v, cu_seqlens, [4, 3], *rest),
        "heads that do not group": (q, make(8, 2, 64), make(8, 2, 64), cu_seqlens, lengths, *rest),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def of(parts: Sequence[int], *heads: int, causal: bool = False) -> Callable[[Make, int], Args]:
        def inputs(make: Make, tokens: int) -> Args:
            return _inputs(make, [max(4, tokens * part // sum(parts)) for part in parts], *heads, causal=causal)

        return inputs

    vision = w.vision_heads, w.vision_heads, w.vision_head
    return {
        f"vision heads of {w.vision_head}": of([1] * 4, *vision),
        f"vision heads of {w.vision_head}, 12 unequal images": of([2, 5, 3, 6] * 3, *vision),
        f"{w.heads}+{w.kv_heads} heads of {w.head}, 4 packed samples": of(
            [7, 3, 5, 1], w.heads, w.kv_heads, w.head, causal=True
        ),
    }


def traits(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: list[int], scale: float, causal: bool) -> Args:
    return bool(q.shape[1] != k.shape[1]), max(lengths) > _SHORT, causal
