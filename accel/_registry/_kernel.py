"""A kernel: a forward that says what it saves, and a backward that returns a gradient for each input."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from accel._registry._op import Op
from accel._support._log import Unavailable

Function = TypeVar("Function", bound=Callable[..., Any])
Gradients = Sequence[Tensor | None]


class Needs(Protocol):
    """A backward's keyword `needs`. It has a boolean for each of the op's parameters, as in `needs.weight`."""

    def __getattr__(self, parameter: str) -> bool: ...


class NoGain(str):
    """A reason for refusing a call that stock serves as well. Nothing is lost, so `status()` lists no fallback."""


class ForNow(str):
    """A reason for refusing a call that rests on a setting of the moment. The next call asks again."""


@dataclass(frozen=True)
class Kernel:
    """One way to compute an op on one device type.

    Args:
        op: The op's name.
        forward: Takes the op's arguments and returns new tensors. It changes only those that the op `writes`. Its name
            is the kernel's in `status()` and in profiles.
        backward: Takes a gradient for each output, then what the forward `saves`, and the keyword `needs`. It returns
            one gradient for each of the op's arguments, or None where none is needed. Without a backward, the kernel
            serves only calls that need no gradient, unless it is `composite`. With a backward, the forward must be
            marked with `saves`.
        refuses: Takes the op's arguments, and returns why the kernel cannot serve them, or None. The answer is
            remembered for their layout, so it must not depend on the values in a tensor.
        composite: `forward` is made of PyTorch operators or has an `autograd.Function` of its own, so autograd and
            the compiler follow it by themselves.
    """

    op: str
    forward: Callable[..., Any]
    backward: Callable[..., Gradients] | None = None
    _: KW_ONLY
    refuses: Callable[..., str | None] | None = None
    composite: bool = False

    @property
    def name(self) -> str:
        return name_of(self.forward)


def saves(*names: str) -> Callable[[Function], Function]:
    """Says what a forward saves for its backward, which gets them in this order.

    Args:
        names: Of the op's parameters and outputs. They must include every tensor argument, but for those that the
            op's `linear` or `sum_of` spares: if the kernel cannot take a gradient, the reference takes it from them.
    """

    def mark(forward: Function) -> Function:
        forward.saves = names  # type: ignore[attr-defined]
        return forward

    return mark


def saved_by(kernel: Kernel) -> tuple[str, ...]:
    return kernel.forward.saves  # type: ignore[attr-defined,no-any-return]


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)


def checked(kernel: Kernel, op: Op) -> Kernel:
    """Returns the kernel, or raises if what it saves does not fit the op."""
    if kernel.backward is None or kernel.composite:
        return kernel
    if not hasattr(kernel.forward, "saves"):
        names = ", ".join(map(repr, op.least_saved))
        raise Unavailable(
            f"{kernel.name} does not say what it saves. Decorate it with @plugin.saves({names}), "
            f"and have its backward return one gradient for each of {', '.join(op.parameters)}"
        )
    saved = set(saved_by(kernel))
    if unknown := saved - {*op.parameters, *op.outputs}:
        choices = ", ".join([*op.parameters, *op.outputs])
        raise Unavailable(f"{kernel.name} saves {min(unknown)!r}, which {op.name} does not have. Choose from {choices}")
    least = {name for name in op.least_saved if name in (*op.tensors, *op.outputs)}
    if not (saved >= least or saved >= set(op.tensors)):
        raise Unavailable(f"{kernel.name} must save {min(least - saved)!r}, or else be composite")
    return kernel
