"""Work out a launch once for each layout of its arguments, so that a call has only pointers to fill in."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import Tensor

from accel._dispatch._conditions import Key, layout_key, remember
from accel._registry._op import Args

Fits = Callable[[Tensor], bool]


class Planned:
    """A kernel's forward or backward, whose first parameter is its plan. It is called without that."""

    def __init__(self, function: Callable[..., Any], plan: Callable[..., object], strided: Mapping[str, Fits]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._plan, self._strided = function, plan, strided
        self._parameters = list(inspect.signature(function).parameters)[1:]
        self._planned_from = inspect.signature(plan).parameters
        self._plans_from_all = any(each.kind is each.VAR_KEYWORD for each in self._planned_from.values())
        self._bound: dict[Key, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        """For callers other than the dispatcher, which keeps what `bind` gives it."""
        key = layout_key(tuple(options.values()), args)
        if (run := self._bound.get(key)) is None:
            run = remember(self._bound, key, self.bind(args, **options))
        return run(*args)

    def bind(self, args: Args, **options: Any) -> Callable[..., Any]:
        named = dict(zip(self._parameters, args, strict=False))
        to_copy = [not self._takes(name, arg) for name, arg in named.items()]
        if any(to_copy):
            return functools.partial(self._on_copies, to_copy, **options)
        given = named | options
        plan = self._plan(**{name: given[name] for name in given if self._plans_from_all or name in self._planned_from})
        if plan is not None and not options:
            return MethodType(self._function, plan)  # which Python calls faster than a partial
        return functools.partial(self._function, plan, **options)

    def _takes(self, name: str, arg: object) -> bool:
        if not isinstance(arg, Tensor) or arg.is_contiguous():
            return True
        return name in self._strided and self._strided[name](arg)

    def _on_copies(self, to_copy: list[bool], *args: Any, **options: Any) -> Any:
        return self(*(arg.contiguous() if copy else arg for arg, copy in zip(args, to_copy, strict=True)), **options)


def planned(plan: Callable[..., object], **strided: Fits) -> Callable[[Callable[..., Any]], Planned]:
    """Lets a kernel's forward or backward prepare its launch once for each layout of the arguments.

    A layout is a combination of dtypes, shapes, strides, device and non-tensor arguments. The decorated function
    receives the cached plan as an extra first argument.

    Args:
        plan: The function that makes the plan. It receives, by name, those arguments of the decorated function that it
            has parameters for. Its result must not hold on to the tensors.
        **strided: For each tensor parameter, a function that says whether the kernel supports the strides of a tensor.
            A tensor that fails this test, or has none, is made contiguous first.

    Returns:
        A decorator for the forward or backward.
    """
    return functools.partial(Planned, plan=plan, strided=strided)


def bound(function: Callable[..., Any], args: Args, **options: Any) -> Callable[..., Any]:
    """What to call with any arguments of this layout."""
    if isinstance(function, Planned):
        return function.bind(args, **options)
    return functools.partial(function, **options)
