"""Rotary's tensors as [batch, tokens, heads, width], whatever the order of their axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from accel._dispatch._plan import Launch, Planned
from accel._registry._hooks import Kernel
from accel.ops._rows import allocator, has_dense_rows, output_strides


def padded(values: Sequence[int], fill: int) -> tuple[int, ...]:
    """A shape or strides extended to four dimensions, as broadcasting would."""
    return (fill,) * (4 - len(values)) + tuple(values)


def axes(q: Sequence[int], k: Sequence[int], table: Sequence[int]) -> tuple[int, int, int] | None:
    """Which of three leading axes to treat as batch, tokens and heads, given the shapes.

    The table is the same for all heads, and q and k differ only in their number.
    """
    q, k, table = padded(q, 1), padded(k, 1), padded(table, 1)
    fitting = [
        axis
        for axis in range(3)
        if table[axis] == 1 and all(q[other] == k[other] for other in range(3) if other != axis)
    ]
    if not fitting:
        return None
    # In every common layout the heads come after the batch.
    heads = ([axis for axis in fitting if q[axis] > 1] or fitting)[-1]
    batch, tokens = (axis for axis in range(3) if axis != heads)
    return batch, tokens, heads


def refuses_pair(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool = False) -> str | None:
    """Why these tensors have no [batch, tokens, heads, width] form."""
    if cos.shape != sin.shape or cos.dtype != sin.dtype:
        return "cos and sin differ in shape or dtype"
    if q.dtype != k.dtype or q.dim() != k.dim():
        return "q and k differ in dtype or rank"
    if q.dim() > 4:
        return "there are more than four dimensions"
    for x in (q, k):
        if cos.dim() > x.dim() or any(n != 1 and n != m for n, m in zip(cos.shape[::-1], x.shape[::-1], strict=False)):
            return "cos and sin are larger than what they rotate"
    if axes(q.shape, k.shape, cos.shape) is None:
        return "there is no axis of heads that share cos and sin"
    return None


def refuses(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    return refuses_pair(x, x, cos, sin)


@dataclass(frozen=True)
class Operand:
    heads: int
    strides: tuple[int, ...]
    new_output: Callable[[], Tensor]
    output_strides: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """Strides go along batch, tokens and heads, and are zero where a tensor is broadcast."""

    batches: int
    tokens: int
    half: int
    cos_strides: tuple[int, ...]
    sin_strides: tuple[int, ...]
    q: Operand
    k: Operand
    input: torch.dtype
    table: torch.dtype
    output: torch.dtype
    product: torch.dtype
    """What stock rounds `x * cos` to."""


def _geometry(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, upcast: bool) -> Geometry:
    """For tensors with dense rows that were not refused. An absent k has no heads."""
    order = axes(q.shape, (q if k is None else k).shape, cos.shape)
    assert order is not None
    output = q.dtype if upcast else torch.promote_types(q.dtype, cos.dtype)

    def strides(tensor: Tensor, steps: Sequence[int] = ()) -> tuple[int, ...]:
        shape, steps = padded(tensor.shape, 1), padded(steps or tensor.stride(), 0)
        return tuple(steps[axis] if shape[axis] > 1 else 0 for axis in order)

    def operand(x: Tensor) -> Operand:
        # Stock keeps the order too, which spares attention a transposing copy.
        new_output, steps = allocator(x, output, same_order=True), output_strides(x, same_order=True)
        return Operand(padded(x.shape, 1)[order[2]], strides(x), new_output, strides(x, steps))

    shape, first = padded(q.shape, 1), operand(q)
    return Geometry(
        batches=shape[order[0]],
        tokens=shape[order[1]],
        half=shape[3] // 2,
        cos_strides=strides(cos)[:2],
        sin_strides=strides(sin)[:2],
        q=first,
        k=replace(first, heads=0) if k is None else operand(k),
        input=q.dtype,
        table=cos.dtype,
        output=output,
        product=torch.float32 if upcast else output,
    )


def kernels(
    plan: Callable[[Geometry, bool], Launch], limits: Callable[..., str | None] = lambda *_: None
) -> list[Kernel]:
    """Both rotary ops from one kernel.

    `plan(geometry, backward)` returns a launch that takes a tuple: q, k, cos, sin and the outputs for q and k.
    `limits` takes the tensors to rotate, and says why the kernel cannot.
    """

    def one(backward: bool, x: Tensor, cos: Tensor, sin: Tensor, **_: object) -> Launch:
        geometry = _geometry(x, None, cos, sin, upcast=False)
        rotate, new_y = plan(geometry, backward), geometry.q.new_output

        def launch(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | tuple[Tensor]:
            y = new_y()
            rotate((x, x, cos, sin, y, y))
            return (y,) if backward else y

        return launch

    def pair(backward: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool, **_: object) -> Launch:
        geometry = _geometry(q, k, cos, sin, upcast)
        rotate, new_q, new_k = plan(geometry, backward), geometry.q.new_output, geometry.k.new_output

        def launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> tuple[Tensor, Tensor]:
            outputs = new_q(), new_k()
            rotate((q, k, cos, sin, *outputs))
            return outputs

        return launch

    def directions(planner: Callable[..., Launch]) -> list[Planned]:
        return [Planned(partial(planner, backward), has_dense_rows) for backward in (False, True)]

    return [
        Kernel("rotary_mul", *directions(one), refuses=lambda x, *tables: refuses(x, *tables) or limits(x)),
        Kernel("rotary_qk", *directions(pair), refuses=lambda q, k, *rest: refuses_pair(q, k, *rest) or limits(q, k)),
    ]
