"""Inputs of a delta net's step, for checks, tests and benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._registry._op import Args, Make, Widths, at_least_float32

Last = Sequence[int] | int  # the slot of each row, or a number of rows that start from the first
_STEPS: dict[str, tuple[int, Last]] = {"batch of 1": (1, 1), "batch of 8": (1, 8), "8 drafted tokens": (8, [3])}
_KEY_HEADS, _HEADS, _HEAD_DIM, _WINDOW = 16, 32, 128, 4  # Qwen3.5-9B's


def _rows(last: Last) -> int:
    return last if isinstance(last, int) else len(last)


def _indices(last: Last, like: Tensor) -> Tensor | None:
    return None if isinstance(last, int) else torch.tensor(last, device="cpu").to(like.device)


def _conv(make: Make, channels: int, window: int, tokens: int, slots: int, last: Last) -> Args:
    x = make(_rows(last), tokens, channels)
    return x, make(channels, window), make(_rows(last), slots, channels, window), _indices(last, x)


def _channels_last(x: Tensor, weight: Tensor, states: Tensor, last: Tensor | None) -> Args:
    return x, weight, states.mT.contiguous().mT, last


def _rule(make: Make, heads: tuple[int, int], dims: tuple[int, int], tokens: int, slots: int, last: Last) -> Args:
    """`heads` and `dims` are those of the keys, then of the values. The memory is long, so that every slot tells."""
    rows, sizes = _rows(last), [(heads[0], dims[0])] * 2 + [(heads[1], dims[1])]
    packed = make(rows, tokens, sum(count * dim for count, dim in sizes)).split(
        [count * dim for count, dim in sizes], 2
    )
    q, k, v = (t.unflatten(2, size) for t, size in zip(packed, sizes, strict=True))
    gates = make(rows, tokens, heads[1]), make(rows, tokens, heads[1]), make(heads[1]) - 2, make(heads[1])
    states = make(rows, slots, heads[1], *dims).to(at_least_float32(q.dtype))
    return q, k, v, *gates, states, _indices(last, q)


def conv_traits(x: Tensor, weight: Tensor, states: Tensor, last: Tensor | None) -> Args:
    return weight.shape[1], x.shape[1] > 1, states.is_contiguous()


def rule_traits(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Args:
    return v.shape[2] // q.shape[2], v.shape[3], q.shape[1] > 1


def conv_probe(make: Make, width: int, window: int, several: bool, contiguous: bool) -> Args:
    args = _conv(make, width, window, 5 if several else 1, 6, [2, 5])
    return args if contiguous else _channels_last(*args)


def rule_probe(make: Make, width: int, group: int, value_dim: int, several: bool) -> Args:
    return _rule(make, (2, 2 * group), (width, value_dim), 3 if several else 1, 4, [1, 3])


def conv_usual(make: Make) -> dict[str, Args]:
    x, weight, *rest = _conv(make, 96, 4, 2, 2, [1, 0])
    return {
        "one token, in place": _conv(make, 256, 4, 1, 1, 2),
        "drafted tokens": _conv(make, 128, 4, 6, 8, [0, 7, 3]),
        "one token from a later slot": _conv(make, 100, 4, 1, 3, [2, 1]),
        "states with the channels last": _channels_last(*_conv(make, 72, 4, 2, 3, [2, 0])),
        "a window of three": _conv(make, 77, 3, 5, 5, [4]),
        "a weight in fp32": (x, weight.to(at_least_float32(weight.dtype)), *rest),
    }


def rule_usual(make: Make) -> dict[str, Args]:
    *inputs, states, last = _rule(make, (2, 2), (32, 32), 4, 4, [3, 1])
    q, k, v, a, b, *rest = _rule(make, (1, 4), (16, 16), 3, 3, 2)
    return {
        "one token, in place": _rule(make, (2, 4), (32, 32), 1, 1, 1),
        "drafted tokens": _rule(make, (1, 2), (128, 128), 3, 5, [4]),
        "one token from a later slot": _rule(make, (2, 2), (64, 32), 1, 3, [2, 1]),
        "odd sizes": _rule(make, (1, 3), (24, 70), 2, 2, [1]),
        "states in the dtype of the model": (*inputs, states.to(q.dtype), last),
        "gates far from zero": (q, k, v, a * 60, b * 60, *rest),
        "queries and keys of zeros": (q * 0, k * 0, v, a, b, *rest),
    }


def conv_bad(make: Make) -> dict[str, Args]:
    x, weight, states, last = _conv(make, 16, 4, 2, 3, [0, 2])
    return {
        "a weight for other channels": (x, weight[:8], states, last),
        "more tokens than slots": _conv(make, 16, 4, 3, 2, [0, 1]),
        "a slice of the slots": (x, weight, states[:, :2], last),
        "one slot for two rows": (x, weight, states, last[:1]),
    }


def rule_bad(make: Make) -> dict[str, Args]:
    q, k, v, a, *rest, states, last = _rule(make, (2, 4), (16, 8), 2, 3, [0, 2])
    return {
        "heads that do not group": _rule(make, (2, 3), (16, 8), 1, 1, 2),
        "a gate for each key head": (q, k, v, a[..., :2], *rest, states, last),
        "transposed states": (q, k, v, a, *rest, states.mT.contiguous(), last),
        "more tokens than slots": _rule(make, (2, 4), (16, 8), 3, 2, [0, 1]),
    }


def conv_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    channels = (2 * _KEY_HEADS + _HEADS) * _HEAD_DIM

    def step(tokens: int, last: Last) -> Callable[[Make, int], Args]:
        return lambda make, _: _conv(make, channels, _WINDOW, tokens, tokens, last)

    return {f"{channels} channels, {name}": step(*sizes) for name, sizes in _STEPS.items()}


def rule_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def step(tokens: int, last: Last) -> Callable[[Make, int], Args]:
        return lambda make, _: _rule(make, (_KEY_HEADS, _HEADS), (_HEAD_DIM, _HEAD_DIM), tokens, tokens, last)

    return {f"{_HEADS} heads of {_HEAD_DIM}, {name}": step(*sizes) for name, sizes in _STEPS.items()}
