"""The patched models that have run, and their latest batches, for `status()`. Noting them launches nothing."""

import collections
import inspect
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._compact._prefixes import Tokens, find_prefixes
from accel._dispatch._context import can_read
from accel._splicing._source import SPLICED, home
from accel._splicing._wrappers import is_vouched_for
from accel._support._log import note_fallback, rank


@dataclass(frozen=True)
class Model:
    module: str  # of its class
    device: str
    dtype: str


models: dict[Model, int] = {}  # each with this process's rank at the time
_alive: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_batches: collections.deque[tuple[Tensor, Tensor | None]] = collections.deque(maxlen=8)


def note_call(module: str, model: nn.Module, input_ids: Any, attention_mask: Any) -> None:
    """At the start of a forward of `model`, whose code is in `module`."""
    if is_dynamo_compiling():
        _note_compiled(module)
        return
    if model not in _alive:
        _alive.add(model)
        weight = next(model.parameters(), None)  # DataParallel's replicas have none
        if weight is not None:
            models[Model(module, str(weight.device), str(weight.dtype).removeprefix("torch."))] = rank()
        _note_replaced_methods(model)
    ids, mask = (t if can_read(t) and t.dim() == 2 else None for t in (input_ids, attention_mask))
    if ids is not None and len(ids) and ids.shape[1] > 1 and (mask is None or mask.shape == ids.shape):
        _batches.append((ids, mask))


def _note_compiled(module: str) -> None:
    if not any(model.module == module for model in models):
        models[Model(module, "", "compiled")] = rank()


_note_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def look_again() -> None:
    for model in list(_alive):
        _note_replaced_methods(model)


def _note_replaced_methods(model: nn.Module) -> None:
    """A method that is set on an instance hides its class's, and no guard there gets to say so."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if callable(value) and _is_spliced(ours := getattr(type(module), name, None)):
                theirs = getattr(value, "__func__", value)
                if _innermost(theirs) is not _innermost(ours) and not is_vouched_for(module, name):
                    reason = f"an instance has its own, from {home(theirs)}, which is not fused unless it calls this"
                    note_fallback(f"{type(module).__name__}.{name}", "", reason)


def _innermost(function: Any) -> Any:
    function = inspect.unwrap(function)
    return getattr(function, "__func__", function)


def _is_spliced(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return code is not None and code.co_filename.startswith(SPLICED)


def waste() -> tuple[float, float]:
    """In the latest batches: the share of padding, and of tokens that repeat the beginning of an earlier row."""
    tokens = padding = repeated = 0
    for ids, mask in list(_batches):
        real = torch.ones(ids.shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
        tokens, padding = tokens + real.numel(), padding + int((~real).sum())
        repeated += int(find_prefixes(Tokens(real, [ids.cpu()[..., None]], torch.zeros_like(real), []))[1].sum())
    return padding / max(1, tokens), repeated / max(1, tokens)


def forget() -> None:
    for record in (models, _alive, _batches):
        record.clear()
