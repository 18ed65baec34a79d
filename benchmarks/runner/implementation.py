"""The record of something that is measured: stock, accel with some options, or a peer."""

import contextlib
import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import accel
from accel._registry._op import OPS
from accel._support._log import Unavailable
from accel.benchmarks.runner.turn import Turn

Function = Callable[..., Any]


def op_from(name: str, **functions: Function) -> Function:
    """A peer's function for the op, or else its functions for the op's parts, in turn, as a model would call them."""
    if name in functions:
        return functions[name]
    if name == "norm_rotary_qk" and "rotary_qk" in functions:
        functions["rotary_qk"] = functools.partial(_with_heads_first, functions["rotary_qk"])
    op = OPS[name]
    if not (op.composition and functions.keys() >= set(op.built_from)):
        raise Unavailable("it has no such op")
    return functools.partial(op.composition, *(functions[part] for part in op.built_from))


def _with_heads_first(rotary_qk: Function, *args: Any) -> Any:
    return tuple(t.transpose(1, 2) for t in rotary_qk(*(t.transpose(1, 2) for t in args[:4]), args[4]))


@dataclass(frozen=True, eq=False)
class Implementation:
    name: str
    colour: str | None = None  # in charts
    order: int = 50  # among the rows of a case: after stock and before accel
    joins: Callable[[str, Any], bool] = lambda suite, case: False  # whether it runs in a case that does not list it
    why_absent: Callable[[str | None], str | None] = lambda device_type: None  # no device type when counting
    is_accel: bool = False
    is_reference: bool = False  # the others are checked against the first of these that runs, and timed against each
    is_yardstick: bool = False  # it measures the device, so it always runs, in stock's process, and competes with none
    is_traceable: bool = True  # by --profile, which steps a transformers model
    help: str = ""  # what it is, for the legend of a report

    # How it runs a transformers model.
    options: Mapping[str, Any] = field(default_factory=dict)  # of `patch_all`
    patch: Callable[[str], None] = lambda model_type: None  # a peer's, before the model is built
    prepare: Callable[[Any], None] = lambda model: None  # after that, unless it generates with options of its own
    dtype: torch.dtype | None = None  # in place of the run's
    config: Mapping[str, Any] = field(default_factory=dict)  # attributes to set on the model's config
    loss_options: Mapping[str, Any] = field(default_factory=dict)  # of a forward with labels
    generate_options: Callable[[], dict[str, Any]] = dict
    as_on_a_gpu: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext  # while it is counted

    # Its functions for the parts of a model.
    op: Callable[[str], Function] = op_from
    losses: Callable[[Function], list[Function]] = lambda stock: [stock]  # of which the fastest is taken
    logprobs: Callable[[Tensor, Tensor, bool], list[Tensor]] | None = None  # from logits, labels and `entropy`

    # An engine that runs no transformers model takes its turns itself. These get the case.
    warm_up: Callable[[Any], Turn] | None = None
    turn: Callable[[Any], Turn] | None = None

    def patch_process(self, model_type: str) -> None:
        if self.is_accel:
            accel.patch_all(**self.options)
        self.patch(model_type)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker looks it up by name, so its fields need not be picklable."""
        return implementation_named, (self.name,)


def all_implementations() -> dict[str, Implementation]:
    return records_in("accel.benchmarks.implementations", Implementation)


def implementation_named(name: str) -> Implementation:
    """A result file may have one that this version lacks."""
    return all_implementations().get(name) or Implementation(name, is_accel=name.startswith("accel"))


def needs(package: str) -> Callable[[str | None], str | None]:
    """For `why_absent`."""
    return lambda _: None if importlib.util.find_spec(package) else f"{package.replace('_', '-')} is not installed"


@functools.cache
def records_in(package: str, kind: type[Any]) -> dict[str, Any]:
    """By name, and sorted by `order`. Every command imports these modules, so they import no heavy library."""
    found: dict[str, Any] = {}
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for record in vars(importlib.import_module(module.name)).values():
            if isinstance(record, kind) and found.setdefault(record.name, record) is not record:
                raise ValueError(f"{module.name} has a second {kind.__name__} named {record.name!r}")
    return dict(sorted(found.items(), key=lambda item: (item[1].order, item[0])))
