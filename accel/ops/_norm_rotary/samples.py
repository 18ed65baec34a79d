"""Inputs of the q and k norms with rotary, for checks, tests and benchmarks."""

from collections.abc import Callable

from torch import Tensor

from accel._registry._op import Args, Make, Widths
from accel.ops._rotary.samples import model_tables, tables


def _inputs(make: Make, batch: int, tokens: int, heads: int, kv_heads: int, width: int = 128) -> Args:
    return make(batch, tokens, heads, width), make(batch, tokens, kv_heads, width), make(width), make(width)


def probe(make: Make, width: int, several_rows: bool, own_positions: bool) -> Args:
    batch, tokens = (2, 5) if several_rows else (1, 10)
    return *_inputs(make, batch, tokens, 4, 2, width), *tables(make, batch if own_positions else 1, tokens, width), 0.1


def usual(make: Make) -> dict[str, Args]:
    q, k, *weights = _inputs(make, 2, 5, 4, 2)
    cos, sin = tables(make, 2, 5, 128)
    packed = [t.unflatten(-1, (-1, 128)) for t in make(9, 1024).split([512, 256, 256], -1)]
    return {
        "text": (q, k, *weights, cos, sin, 1e-6),
        "positions shared by the batch": (q, k, *weights, cos[:1], sin[:1], 1e-6),
        "one token": (*_inputs(make, 1, 1, 32, 8), *tables(make, 1, 1, 128), 1e-6),
        "one key head of 72": (*_inputs(make, 1, 21, 3, 1, 72), *tables(make, 1, 21, 72), 1e-6),
        "slices of a packed qkv": (*packed[:2], *weights, *tables(make, 9, 128), 1e-6),
        "heads first": (make(2, 4, 5, 128).transpose(1, 2), k, *weights, cos, sin, 1e-6),
        "as under autocast": (q, k, *(t.float() for t in (*weights, cos, sin)), 1e-6),
        "fp32 tables": (q, k, *weights, cos.float(), sin.float(), 1e-6),
    }


def bad(make: Make) -> dict[str, Args]:
    return {
        "short weight": (make(5, 2, 64), make(5, 2, 64), make(64), make(32), make(5, 64), make(5, 64), 1e-6),
        "too few positions": (*_inputs(make, 1, 5, 2, 2), make(1, 4, 128), make(1, 4, 128), 1e-6),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        return *_inputs(make, 1, tokens, w.heads, w.kv_heads, w.head), *model_tables(make, 1, tokens, w.head), 1e-6

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}": text}


def traits(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, *_: object) -> Args:
    """Whether there are several rows, and positions for each. The NPU picks its operator by that."""
    return q.dim() == 4 and bool(q.shape[0] > 1), cos.dim() == 3 and bool(cos.shape[0] > 1)
