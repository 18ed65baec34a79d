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
"""The return type of a kernel's backward, with a gradient or None for each argument of the op."""


class Needs(Protocol):
    """The type of the keyword argument `needs`, which tells a kernel's backward which gradients to compute.

    It has a boolean attribute for each parameter of the op, such as `needs.weight`.
    """

    def __getattr__(self, parameter: str) -> bool: ...


class NoGain(str):
    """A reason that `Kernel.refuses` returns when stock is just as fast. The status does not list it as a fallback."""


class ForNow(str):
    """A reason that `Kernel.refuses` returns when it depends on a setting that can change. It is not cached."""


@dataclass(frozen=True)
class Kernel:
    """An implementation of one op for one device type.

    At its first use, accel compares the kernel with the op's reference on a small input. A kernel that fails this check
    is switched off.

    Args:
        op: The name of the op.
        forward: A function that takes the op's arguments and returns new tensors. It may change only the arguments that
            the op lists in `writes`. Its name identifies the kernel in the status and in profiles.
        backward: A function that takes a gradient for each output, then the saved values, and the keyword `needs`. It
            returns a gradient for each argument of the op, or None where none is needed. The forward must declare the
            saved values with `saves`. A kernel without a backward runs only for calls that need no gradient, unless it
            is `composite`.
        refuses: A function that takes the op's arguments, and returns the reason why the kernel does not support them,
            or None. The answer is cached by dtype, shape and strides, so it must not depend on the values in a tensor.
        composite: Whether autograd and the compiler can follow `forward` by themselves, because it consists of PyTorch
            operators or has its own `autograd.Function`.
    """

    op: str
    forward: Callable[..., Any]
    backward: Callable[..., Gradients] | None = None
    _: KW_ONLY
    refuses: Callable[..., str | None] | None = None
    composite: bool = False

    @property
    def name(self) -> str:
        """The name of the forward function."""
        return name_of(self.forward)


def saves(*names: str) -> Callable[[Function], Function]:
    """Declares which values a kernel's forward saves for its backward.

    Args:
        *names: Names of the op's parameters and outputs, in the order in which the backward receives them. They must
            include every tensor argument, except those that the op's `linear` or `sum_of` makes unnecessary. accel
            needs them to compute the gradients with the reference when the kernel cannot.

    Returns:
        A decorator for the forward.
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
