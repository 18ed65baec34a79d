"""Inputs of attention, for checks, tests and benchmarks."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths

_SHORT = 128  # tokens; PyTorch has another kernel for longer sequences


def _projected(make: Make, batch: int, heads: int, kv_heads: int, tokens: int, width: int) -> Args:
    """q, k and v as a layer makes them: transposed views of [batch, tokens, heads, width]."""
    return tuple(make(batch, tokens, n, width).transpose(1, 2) for n in (heads, kv_heads, kv_heads))


def _cached(make: Make, batch: int, heads: int, kv_heads: int, tokens: int, width: int) -> Args:
    """One new query, and k and v as a cache holds them."""
    return make(batch, 1, heads, width).transpose(1, 2), *(make(batch, kv_heads, tokens, width) for _ in range(2))


def _left_padding(q: Tensor, k: Tensor) -> Tensor:
    """A causal mask that also hides the first i keys of row i, but from their own queries."""
    keys = torch.arange(k.shape[2], device="cpu")
    queries, padding = keys[-q.shape[2] :, None], torch.arange(len(q), device="cpu").view(-1, 1, 1, 1)
    return ((keys == queries) | ((keys < queries) & (keys >= padding))).to(q.device)


def _inputs(q: Tensor, k: Tensor, v: Tensor, *, masked: bool = False, causal: bool = False) -> Args:
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, _left_padding(q, k) if masked else None, 0.8 * q.shape[3] ** -0.5, causal


def probe(make: Make, width: int, grouped: bool, long: bool, cached: bool, masked: bool, causal: bool) -> Args:
    layout = _cached if cached else _projected
    return _inputs(*layout(make, 2, 4 if grouped else 2, 2, 24 + long * _SHORT, width), masked=masked, causal=causal)


def usual(make: Make) -> dict[str, Args]:
    q, k, v = _projected(make, 1, 4, 2, 150, 64)
    return {
        "causal text": _inputs(*_projected(make, 2, 4, 2, 19, 128), causal=True),
        "prefill into a cache": _inputs(q, k.contiguous(), v.contiguous(), causal=True),
        "an image, from a packed qkv": _inputs(*make(1, 24, 3, 2, 72).permute(2, 0, 3, 1, 4).unbind()),
        "padded text": _inputs(*_projected(make, 3, 4, 2, 19, 128), masked=True),
        "one token": _inputs(*_cached(make, 2, 8, 2, 30, 128)),
        "one token after padding": _inputs(*_cached(make, 3, 8, 2, 30, 128), masked=True),
    }


def bad(make: Make) -> dict[str, Args]:
    q, k, v, mask, scale, _ = _inputs(*_projected(make, 2, 4, 2, 6, 64), masked=True)
    return {
        "heads that do not group": (q[:, :3], k, v, None, scale, False),
        "a short mask": (q, k, v, mask[..., :5], scale, False),
        "causal with a mask": (q, k, v, mask, scale, True),
        "causal with more keys than queries": (q[:, :, :3], k, v, None, scale, True),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        return _inputs(*_projected(make, 1, w.heads, w.kv_heads, tokens, w.head), causal=True)

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}, causal": text}


def traits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Args:
    grouped, long, cached = q.shape[1] != k.shape[1], k.shape[2] > _SHORT, q.shape[2] != k.shape[2]
    return bool(grouped), bool(long), bool(cached), mask is not None, causal
