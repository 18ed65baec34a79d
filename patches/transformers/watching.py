"""Tells `status()` which models run. That changes no result, so it is no fault if a function cannot be watched."""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._internal import (
    FAMILIES,
    Groundwork,
    Model,
    is_on,
    note_hidden_methods,
    raise_if_interruption,
    rank,
    record,
    refusal_in,
    requested,
)
from accel.patches.transformers import mixed_batches
from accel.patches.transformers.calls import GENERATION, enter_generate
from accel.patches.transformers.compact import advice
from accel.patches.transformers.modeling import Modeling, for_family
from accel.plugin import Refusal, Unavailable, note_refusal, rewrite

# These patches are in the classes around the text model, so a model that brings its own gets none of them.
_AROUND_THE_TEXT_MODEL = ("generate", "loss", "fused_loss", "compact")
_MODULES = {family.module for family in FAMILIES}
_HEADS = {(family.module, family.head) for family in FAMILIES}
_UNKNOWN = "is not among the models that accel covers"


def _note_model(module: str, model: nn.Module) -> None:
    """At the start of a forward of `model`, whose code is in `module`."""
    if is_dynamo_compiling():
        _note_compiled(module)
        return
    seen = record.watched.get(model)
    if seen is None or seen.circumstances != _circumstances() or seen.has_moved():
        _note_first_call(module, model)


def _circumstances() -> object:
    """When these change, a model is looked at again."""
    return requested(), torch.is_grad_enabled() if mixed_batches.has_ranks_to_keep() else None


class _Seen:
    def __init__(self, weight: Tensor) -> None:
        self.circumstances, self.weight = _circumstances(), weakref.ref(weight)
        self.place = weight.device, weight.dtype

    def has_moved(self) -> bool:
        weight = self.weight()
        return weight is not None and (weight.device, weight.dtype) != self.place


def _note_compiled(module: str) -> None:
    mixed_batches.require_in_force(module, None)
    if not any(model.module == module for model in record.models):
        record.models[Model(module, "", "compiled")] = rank()


_note_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _note_first_call(module: str, model: nn.Module) -> None:
    running = _running_models()
    mixed_batches.require_in_force(module, model, filterfalse(_is_known, running))
    weight = next(model.parameters(), None)
    if weight is None:  # as in DataParallel's replicas, which are new in each step
        return
    record.watched[model] = _Seen(weight)
    within = _unknown_head(running)
    record.models[Model(module, str(weight.device), str(weight.dtype).removeprefix("torch."), within)] = rank()
    for name in filter(is_on, _AROUND_THE_TEXT_MODEL if within else ()):
        note_refusal(name, Refusal("unsupported", within, _UNKNOWN))
    note_hidden_methods(model)


def _running_models() -> list[Any]:
    """Those of transformers whose forward is in progress, from the outside in."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    selves = [frame.f_locals.get("self") for frame in reversed(frames) if frame.f_code.co_name == "forward"]
    return [each for each in selves if isinstance(each, sys.modules["transformers.modeling_utils"].PreTrainedModel)]


def _is_known(model: Any) -> bool:
    return any(kind.__module__ in _MODULES for kind in type(model).__mro__)


def _unknown_head(running: list[Any]) -> str:
    """The class that makes logits of the text model's output, unless it is in the table of families."""
    head = next((type(model) for model in reversed(running) if hasattr(model, "generate")), None)
    if head is None or any((kind.__module__, kind.__name__) in _HEADS for kind in head.__mro__):
        return ""
    return head.__name__


def _note_any_model(config: Any) -> None:
    """Nearly every model in transformers builds a mask, so that is where those of no family show."""
    if is_dynamo_compiling() or record.kept.get(type(config)) == _circumstances():
        return
    models = _running_models()
    if models and not _is_known(models[-1]):
        mixed_batches.require_in_force("", None, filterfalse(_is_known, models))
        name = type(models[0]).__name__
        note_refusal(f"{name}.forward", Refusal("unsupported", name, _UNKNOWN))
    record.kept[type(config)] = _circumstances()


def _watch_any_model(module: ModuleType) -> None:
    template = "note_any_model(config)\n..."
    rewrite(module, "_preprocess_mask_arguments", template=template, helpers={"note_any_model": _note_any_model})


def _watch(model: Modeling, part: str) -> None:
    template = f"note_model({model.family.module!r}, self)\n..."
    rewrite(model.module, model.forward(part), template=template, helpers={"note_model": _note_model})


def if_possible(watch: Callable[[ModuleType], object], module: ModuleType) -> None:
    try:
        watch(module)
    except Exception as error:
        raise_if_interruption(error)
        raise Unavailable(refusal_in(error, "the patch")._replace(cause="absent")) from error


_WATCHERS = [
    ("transformers.masking_utils", _watch_any_model),
    (GENERATION, enter_generate),
    # Trainers often replace the body's forward.
    *[(family.module, for_family(family, _watch, part)) for family in FAMILIES for part in ("body", "text_model")],
    *[(family.module, for_family(family, advice.watch_batches)) for family in FAMILIES if "compact" in family.patches],
]
PATCHES = [Groundwork("status", module, partial(if_possible, watch)) for module, watch in _WATCHERS]
