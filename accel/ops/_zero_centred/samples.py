"""Inputs of the zero-centred norms, for checks, tests and benchmarks."""

from collections.abc import Callable

from torch import Tensor

from accel._registry._op import Args, Make, Widths
from accel.ops._rotary.samples import model_tables, tables


def norm_usual(make: Make) -> dict[str, Args]:
    return {
        "hidden 2048": (make(2, 5, 2048), make(2048), 1e-6),
        "weights that 1 + weight would round away": (make(9, 256), make(256) / 300, 1e-6),
        "odd width": (make(37, 75), make(75), 1e-6),
        "slice of wider rows": (make(9, 3, 128)[:, 1], make(128), 1e-6),
        "fp32 weight": (make(9, 256), make(256).float(), 1e-6),
    }


def norm_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"hidden {w.hidden}": lambda make, tokens: (make(1, tokens, w.hidden), make(w.hidden), 1e-6)}


def add_norm_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def hidden(make: Make, tokens: int) -> Args:
        return make(1, tokens, w.hidden), make(1, tokens, w.hidden), make(w.hidden), 1e-6

    return {f"hidden {w.hidden}": hidden}


def _heads(make: Make, batch: int, tokens: int, heads: int, kv_heads: int, width: int = 256) -> Args:
    """As in the model, a gate follows each head of q."""
    q = make(batch, tokens, heads, 2 * width)[..., :width]
    return q, make(batch, tokens, kv_heads, width), make(width), make(width)


def rotary_traits(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, *_: object) -> Args:
    return (int(cos.shape[-1]),)


def rotary_probe(make: Make, width: int, turning: int) -> Args:
    return *_heads(make, 2, 3, 4, 2, width), *tables(make, 2, 3, turning), 0.1


def rotary_usual(make: Make) -> dict[str, Args]:
    q, k, *weights = _heads(make, 2, 5, 4, 2)
    cos, sin = tables(make, 2, 5, 64)
    return {
        "text": (q, k, *weights, cos, sin, 1e-6),
        "positions shared by the batch": (q, k, *weights, cos[:1], sin[:1], 1e-6),
        "one token": (*_heads(make, 1, 1, 16, 4), *tables(make, 1, 1, 64), 1e-6),
        "one head of 72, of which 20 turn": (*_heads(make, 1, 21, 1, 1, 72), *tables(make, 1, 21, 20), 1e-6),
        "whole heads turn": (*_heads(make, 1, 5, 2, 1, 64), *tables(make, 1, 5, 64), 1e-6),
        "heads first": (make(2, 4, 5, 256).transpose(1, 2), k, *weights, cos, sin, 1e-6),
        "as under autocast": (q, k, *(t.float() for t in (*weights, cos, sin)), 1e-6),
    }


def rotary_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    """Qwen3.5 has half as many heads, of twice the width, and a quarter of each turns."""
    heads, kv_heads, width = max(1, w.heads // 2), max(1, w.kv_heads // 2), 2 * w.head

    def text(make: Make, tokens: int) -> Args:
        return *_heads(make, 1, tokens, heads, kv_heads, width), *model_tables(make, 1, tokens, width // 4), 1e-6

    return {f"{heads}+{kv_heads} heads of {width}": text}


def rotary_bad(make: Make) -> dict[str, Args]:
    return {
        "tables wider than a head": (*_heads(make, 1, 5, 2, 2, 32), make(1, 5, 64), make(1, 5, 64), 1e-6),
        "too few positions": (*_heads(make, 1, 5, 2, 2), make(1, 4, 64), make(1, 4, 64), 1e-6),
        "unequal heads": (make(5, 2, 64), make(5, 2, 32), make(64), make(32), make(5, 16), make(5, 16), 1e-6),
    }
