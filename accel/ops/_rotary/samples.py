"""Inputs of rotary, for checks, tests and benchmarks."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths


def tables(make: Make, *shape: int) -> tuple[Tensor, Tensor]:
    # The two halves differ, unlike a model's, to show a kernel that reads only one.
    angles = make(*shape) * 3
    return angles.cos(), angles.sin()


def model_tables(make: Make, *shape: int) -> tuple[Tensor, ...]:
    """With equal halves, which some baselines assume."""
    return tuple(torch.cat([half, half], -1) for half in tables(make, *shape[:-1], shape[-1] // 2))


def _text(make: Make, batch: int, heads: int, tokens: int, width: int = 128) -> Tensor:
    """Heads as attention holds them: a transposed view."""
    return make(batch, tokens, heads, width).transpose(1, 2)


def probe(make: Make, width: int) -> Args:
    return _text(make, 2, 4, 3, width), *tables(make, 1, 1, 3, width)


def usual(make: Make) -> dict[str, Args]:
    return {
        "text": (_text(make, 2, 4, 5), *tables(make, 2, 1, 5, 128)),
        "positions shared by the batch": (_text(make, 2, 4, 5), *tables(make, 1, 1, 5, 128)),
        "one token": (_text(make, 1, 32, 1), *tables(make, 1, 1, 1, 128)),
        "one position for all": (_text(make, 2, 4, 5), *tables(make, 128)),
        "heads first": (make(2, 4, 5, 128), *tables(make, 5, 128)),
        "tokens first": (make(2, 5, 4, 128), *tables(make, 2, 5, 1, 128)),
        "vision heads of 72": (make(7, 3, 4, 72)[:, 0], *tables(make, 7, 1, 72)),
        "matrix": (make(9, 250), *tables(make, 9, 250)),
        "strided rows": (make(9, 4, 128)[..., ::2], *(t[..., ::2] for t in tables(make, 9, 1, 128))),
        "expanded": (make(1, 1, 64).expand(9, 4, 64), *tables(make, 9, 1, 64)),
        "fp32 tables": (_text(make, 2, 4, 5), *(t.float() for t in tables(make, 2, 1, 5, 128))),
        "fp32 input": (_text(make, 2, 4, 5).float(), *tables(make, 2, 1, 5, 128)),
    }


def bad(make: Make) -> dict[str, Args]:
    return {
        "odd width": (make(4, 63), make(4, 63), make(4, 63)),
        "half-width tables": (make(4, 64), make(4, 32), make(4, 32)),
        "too few positions": (make(2, 8, 64), make(4, 64), make(4, 64)),
        "short sin": (make(2, 8, 64), make(8, 64), make(4, 64)),
        "scalars": (make(), make(), make()),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        return _text(make, 1, w.heads, tokens, w.head), *model_tables(make, 1, 1, tokens, w.head)

    return {f"{w.heads} heads of {w.head}": text}


def qk_probe(make: Make, width: int, upcast: bool) -> Args:
    if upcast:  # as the vision tower has them
        return make(6, 4, width), make(6, 4, width), *tables(make, 6, 1, width), upcast
    q, cos, sin = probe(make, width)
    return q, _text(make, 2, 2, 3, width), cos, sin, upcast


def qk_usual(make: Make) -> dict[str, Args]:
    def vision(width: int, table_dtype: torch.dtype | None = None) -> Args:
        q, k, _ = make(7, 3, 4, width).unbind(1)
        return q, k, *(t.to(table_dtype or t.dtype) for t in tables(make, 7, 1, width)), True

    return {
        "text": (_text(make, 2, 4, 5), _text(make, 2, 2, 5), *tables(make, 2, 1, 5, 128), False),
        "one token": (_text(make, 1, 64, 1), _text(make, 1, 8, 1), *tables(make, 1, 1, 1, 128), False),
        "one key head": (_text(make, 2, 3, 5), make(2, 1, 5, 128), *tables(make, 1, 1, 5, 128), False),
        "vision heads of 64": vision(64, torch.float32),
        "vision heads of 72": vision(72, torch.float32),
        "vision with rounded tables": vision(72),
    }


def qk_bad(make: Make) -> dict[str, Args]:
    return {
        "narrow k": (make(4, 64), make(4, 32), make(4, 64), make(4, 64), False),
        "long k": (make(4, 64), make(8, 64), make(4, 64), make(4, 64), False),
    }


def qk_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        q, k = (_text(make, 1, heads, tokens, w.head) for heads in (w.heads, w.kv_heads))
        return q, k, *model_tables(make, 1, 1, tokens, w.head), False

    def vision(make: Make, tokens: int) -> Args:
        q, k, _ = make(tokens, 3, w.vision_heads, w.vision_head).unbind(1)
        return q, k, *(t.float() for t in model_tables(make, tokens, 1, w.vision_head)), True

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}": text, f"vision heads of {w.vision_head}": vision}
