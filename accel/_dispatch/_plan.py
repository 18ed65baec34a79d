"""Work out a launch once for each layout of its arguments, so that a call has only pointers to fill in."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from accel._dispatch._context import PLAIN_TYPES
from accel._registry._op import Args

Launch = Callable[..., Any]
Fits = Callable[[Tensor], bool]
Key = tuple[Any, ...]
_NUMBERS = (float, int, bool)  # far quicker to tell than `Real`
_MOST_REMEMBERED = 4096  # each new sequence length adds a few


def layout_key(key: Key, args: Args) -> Key:
    """`key`, extended by all that a choice of kernel or a plan may depend on."""
    for a in args:
        if type(a) in PLAIN_TYPES:
            # Views with a pending negation (`z.conj().imag`) are strided, or of one element.
            key += (
                a.dtype,
                a.device,
                a.shape,
                a.requires_grad,
                a.is_contiguous() or (a.stride(), a.is_neg()),
            )
        elif type(a) in (list, tuple):
            key += (type(a), tuple(a))
        else:
            key += (type(a), a if type(a) in _NUMBERS or isinstance(a, Real) else None)
    return key


def remember(table: dict[Key, Any], key: Key, value: object) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


class Planned:
    """A function made from `plan`, which takes its arguments and returns the launch for their layout.

    A launch must not hold on to the tensors that it was planned for. A tensor that does not pass `fits`, or the
    test that `exceptions` has for its place, is made contiguous first.
    """

    def __init__(self, plan: Callable[..., Launch], fits: Fits, exceptions: dict[int, Fits] | None = None) -> None:
        self._plan, self._fits, self._exceptions = plan, fits, exceptions or {}
        self._launches: dict[Key, Launch] = {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        key = layout_key(tuple(options.values()), args)
        if (launch := self._launches.get(key)) is None:
            launch = self.launch_for(*args, **options)
            remember(self._launches, key, launch)
        return launch(*args)

    def launch_for(self, *args: Any, **options: Any) -> Launch:
        unfit = [isinstance(a, Tensor) and not self._exceptions.get(i, self._fits)(a) for i, a in enumerate(args)]
        if not any(unfit):
            return self._plan(*args, **options)

        def copy_first(*args: Any) -> Any:
            return self(*(a.contiguous() if copy else a for a, copy in zip(args, unfit, strict=True)), **options)

        return copy_first


def planned(fits: Fits) -> Callable[[Callable[..., Launch]], Planned]:
    return lambda plan: Planned(plan, fits)
