"""Logits that are not built yet, and the heads that allow for that."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import _VF, Tensor
from torch.compiler import is_dynamo_compiling

from accel._adapters import Layer, as_saved_by, has_a_base, read, readers, why_no_masks
from accel._guards._bare import LINEAR, why_not_bare, why_not_plain, why_not_readable
from accel._guards._gathering import shallow_copy
from accel._guards._modules import is_container, why_not_tolerated
from accel._guards._trust import is_trusted
from accel._registry._op import FLOATS, autocast, is_autocasting, matmul_dtype
from accel._report._refusal import Refusal
from accel.ops._linear.matmul import add_projection, project

_HAS_A_BIAS = Refusal("unsupported", "the LM head", "has a bias")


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


def factors_of(head: Any, hidden: Tensor) -> Factors | Refusal:
    """The factors stand for a call of the head, and its dropout is drawn. After a refusal, it has to be called."""
    if refusal := why_not_plain("the LM head's input", hidden):
        return refusal
    if head._modules:
        # The compiler's graph ends at the loss in any case.
        return (torch.compiler.disable(_of_wrapper) if is_dynamo_compiling() else _of_wrapper)(head, hidden)
    if refusal := why_not_readable(head):
        return refusal
    if head.weight.device != hidden.device:  # a trusted wrapper may have been about to move the input
        return Refusal("sharded", "the LM head", "is not on the same device as its input")
    return Factors(hidden, head.weight) if head.bias is None else _HAS_A_BIAS


def _of_wrapper(head: Any, hidden: Tensor) -> Factors | Refusal:
    if is_trusted(type(head), "bypass"):
        return _of_chosen_copy(head, hidden)
    layer = read(head, hidden) if readers and has_a_base(head) else None
    if not isinstance(layer, Layer):
        kind = f"{type(head).__module__}.{type(head).__name__}"  # PEFT's is called Linear too
        return layer or Refusal("unsupported", "the LM head", f"is a {kind}, not a plain linear layer")
    if layer.weight is None:
        return Refusal("quantised", "the LM head", "is quantised")
    if layer.bias is not None or any(adapter.bias is not None for adapter in layer.adapters):
        return _HAS_A_BIAS
    return _with_adapters(layer, hidden, layer.weight) if layer.adapters else Factors(hidden, layer.weight)


def _of_chosen_copy(wrapper: Any, hidden: Tensor) -> Factors | Refusal:
    """For a wrapper that holds copies of the head, and calls one. A stand-in for its input finds out which."""
    for part in wrapper.modules():
        is_a_copy = part is not wrapper and not is_container(part)
        if refusal := why_not_bare(part, LINEAR) if is_a_copy else why_not_tolerated(part, "bypass"):
            return refusal
    given = object()
    with contextlib.suppress(AttributeError, TypeError):  # it does more with its input, or with the result
        answer = shallow_copy(wrapper, partial(_telling, given))(given)
        if isinstance(answer, _Chosen) and answer.copy.bias is None:
            return why_not_plain("the LM head's weight", answer.copy.weight) or Factors(hidden, answer.copy.weight)
    return Refusal("unsupported", "the LM head", "does more than multiply by its weight")


@dataclass
class _Chosen:
    copy: Any


def _telling(given: object, part: Any) -> Any:
    """A likeness of the part, in which a copy of the head computes nothing, and says that it was called on `given`."""
    likeness = shallow_copy(part, partial(_telling, given))
    if not is_container(part):
        vars(likeness)["forward"] = lambda x: _Chosen(part) if x is given else None
    return likeness


def _with_adapters(layer: Layer, hidden: Tensor, weight: Tensor) -> Factors | Refusal:
    dtypes = {t.dtype for adapter in layer.adapters for t in (adapter.a, adapter.b)}
    dtype = matmul_dtype(hidden) if is_autocasting(hidden) else layer.adapters[0].a.dtype
    if not (dtypes <= set(FLOATS) if is_autocasting(hidden) else dtypes == {dtype}):
        return Refusal("dtype", "the LM head's adapters", "would not all be computed in the same dtype")
    if refusal := why_no_masks(layer, hidden, dtype):
        return refusal
    x = as_saved_by(hidden, dtype, [layer])
    adapters = [adapter.drawn_for(x, dtype) for adapter in layer.adapters]
    lows = [project(x if mask is None else x * mask, a) * scale for a, _, mask, scale in adapters]
    return Factors(hidden, weight, _VF.cat(lows, -1), _VF.cat([adapter.b for adapter in adapters], 1))
