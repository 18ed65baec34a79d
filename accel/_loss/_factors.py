"""Logits that are not built yet, and the heads that allow for that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._adapters import Layer, can_draw_masks, has_a_base, read, readers
from accel._dispatch._context import PLAIN_TYPES
from accel._registry._op import FLOATS, autocast, is_autocasting, matmul_dtype
from accel._splicing._bare import head_weight
from accel.ops._linear.matmul import add_projection, project


class Factors(NamedTuple):
    """The logits are `hidden @ weight.T`, plus `low @ b.T` if the head has adapters. That pair may be the wider."""

    hidden: Tensor
    weight: Tensor
    low: Tensor | None = None
    b: Tensor | None = None

    def logits(self) -> Tensor:
        logits = project(self.hidden, self.weight)
        if self.low is None or self.b is None:
            return logits
        if self.low.dim() == 2 and self.low.dtype == logits.dtype:
            return add_projection(logits, self.low, self.b)
        return logits.add_(project(self.low, self.b))

    def at(self, rows: slice) -> "Factors":
        return self._replace(hidden=self.hidden[rows], low=None if self.low is None else self.low[rows])

    def gathered(self, rows: Tensor) -> "Factors":
        """Those of some rows of the batch, as autocast would hand them to a matmul."""
        hidden, low = (t if t is None else t.flatten(0, -2).index_select(0, rows) for t in (self.hidden, self.low))
        return Factors(*autocast(hidden, self.weight, low, self.b))


def factors_of(head: Any, hidden: Tensor) -> Factors | None:
    """None if the head has to be called. Otherwise this stands for the call, and draws its dropout."""
    if (weight := head_weight(head, hidden)) is not None:
        return Factors(hidden, weight)
    if not (readers and has_a_base(head) and type(hidden) in PLAIN_TYPES):
        return None
    # The compiler's graph ends at the loss in any case.
    return (torch.compiler.disable(_of_adapted) if is_dynamo_compiling() else _of_adapted)(head, hidden)


def _of_adapted(head: Any, hidden: Tensor) -> Factors | None:
    layer = read(head, hidden)
    if layer is None or layer.weight is None or layer.bias is not None:
        return None
    return _with_adapters(layer, hidden, layer.weight) if layer.adapters else Factors(hidden, layer.weight)


def _with_adapters(layer: Layer, hidden: Tensor, weight: Tensor) -> Factors | None:
    dtypes = {t.dtype for adapter in layer.adapters for t in (adapter.a, adapter.b)}
    dtype = matmul_dtype(hidden) if is_autocasting(hidden) else layer.adapters[0].a.dtype
    if not (dtypes <= set(FLOATS) if is_autocasting(hidden) else dtypes == {dtype}):
        return None
    if any(adapter.bias is not None for adapter in layer.adapters) or not can_draw_masks(layer, hidden, dtype):
        return None
    x = hidden.to(dtype)
    adapters = [adapter.drawn_for(x, dtype) for adapter in layer.adapters]
    lows = [project(x if mask is None else x * mask, a) * scale for a, _, mask, scale in adapters]
    return Factors(hidden, weight, torch.cat(lows, -1), torch.cat([adapter.b for adapter in adapters], 1))


def why_logits_are_built(head: object) -> str:
    return (
        f"the head ({type(head).__name__}) is hooked, sharded on its own, quantised or offloaded, or has a bias or an "
        "adapter that is not fused, so it is called and builds the logits"
    )
