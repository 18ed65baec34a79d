"""Inputs of the adapters' sums, for checks, tests and benchmarks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from accel._registry._op import Args, Make, Widths
from accel.ops._lora_add.layout import projections

_SCALES = (2.0, 0.7, 1.3)


def traits(x: Tensor, *rest: object) -> Args:
    """`autocast`, and then each rank."""
    return rest[-1], *(each.rank for each in projections(rest))


def inputs(
    make: Make, shape: Sequence[int], sizes: Sequence[int], ranks: Sequence[int], autocast: bool, wide: bool = False
) -> Args:
    """A rank of zero stands for no adapter. With `wide` they are in fp32, as PEFT makes them."""

    def weight(outputs: int, width: int) -> Tensor:
        values = make(outputs, width)
        return (values.float() if wide else values) / math.sqrt(width)

    pairs = list(zip(sizes, ranks, strict=False))
    x, bases = make(*shape), [make(*shape[:-1], size) for size in sizes]
    a = [weight(rank, shape[-1]) if rank else None for _, rank in pairs]
    b = [weight(size, rank) if rank else None for size, rank in pairs]
    return x, *bases, *a, *b, *_SCALES[: len(sizes)], autocast


@dataclass(frozen=True)
class Inputs:
    """Those of one of the ops."""

    sizes: tuple[int, ...]
    in_a_model: Callable[[Widths], tuple[int, ...]]

    def probe(self, make: Make, width: int, autocast: bool, *ranks: int) -> Args:
        return inputs(make, (19, width), self.sizes, ranks, autocast)

    def usual(self, make: Make) -> dict[str, Args]:
        odd = [size - 37 for size in self.sizes]
        return {
            "a few tokens": inputs(make, (7, 1, 256), self.sizes, (16, 16, 16), False),
            "fp32 adapters": inputs(make, (9, 1, 600), self.sizes, (8, 16, 8), False, wide=True),
            "fp32 adapters under autocast": inputs(make, (9, 1, 600), self.sizes, (8, 16, 8), True, wide=True),
            "odd sizes, and not all adapted": inputs(make, (21, 75), odd, (41, 0, 3), False),
        }

    def bad(self, make: Make) -> dict[str, Args]:
        x, *rest = inputs(make, (4, 64), self.sizes, (8, 8, 8), False)
        return {"other width": (x[:, :32], *rest), "fewer rows": (x[:2], *rest)}

    def workloads(self, w: Widths) -> dict[str, Callable[[Make, int], Args]]:
        sizes = self.in_a_model(w)
        label = f"{w.hidden} to {', '.join(map(str, sizes))}, rank 16"
        return {label: lambda make, tokens: inputs(make, (tokens, 1, w.hidden), sizes, (16, 16, 16), False, wide=True)}


ONE = Inputs((192,), lambda w: (w.hidden,))
GATE_AND_UP = Inputs((256, 256), lambda w: (w.mlp, w.mlp))
QKV = Inputs((192, 128, 128), lambda w: (w.heads * w.head, w.kv_heads * w.head, w.kv_heads * w.head))
