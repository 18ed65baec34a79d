"""What a plugin provides. docs/backends.md is the manual."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any

import pluggy
from torch import Tensor

hookimpl = pluggy.HookimplMarker("accel")
_hookspec = pluggy.HookspecMarker("accel")


@dataclass(frozen=True)
class Kernel:
    """One way to compute an op on one device type."""

    op: str
    forward: Callable[..., Any]
    """Takes the op's arguments and returns new tensors. Never writes to its arguments."""
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    """Without one, the kernel serves only calls that need no gradient, unless it is `composite`."""
    _: KW_ONLY
    refuses: Callable[..., str | None] | None = None
    """Takes the op's arguments and says why the kernel cannot serve them. Never reads their values."""
    composite: bool = False
    """`forward` is made of PyTorch operators, which autograd and the compiler can follow."""


@dataclass(frozen=True)
class Backend:
    """The kernels for one device type."""

    name: str
    device_type: str
    load: Callable[[], Iterable[Kernel]]
    """Runs at first need, so heavy imports belong in it. What it raises is shown by `status()`."""


@dataclass(frozen=True)
class Patch:
    """A change that makes one module call accel's ops. Patches of one name are switched together."""

    name: str
    module: str
    apply: Callable[[ModuleType], Callable[[], None]]
    """Changes the imported module and returns the undo, or raises and leaves it as it was."""
    _: KW_ONLY
    ops: tuple[str, ...] = ()
    """The ops it calls: skipping them all skips the patch."""


class Groundwork(Patch):
    """What other patches rest on, so that `only` and `skip` cannot name it."""


class Hooks:
    @_hookspec
    def accel_backends(self) -> Iterable[Backend]:
        """Return this plugin's backends."""
        raise NotImplementedError

    @_hookspec
    def accel_patches(self) -> Iterable[Patch]:
        """Return this plugin's patches."""
        raise NotImplementedError
