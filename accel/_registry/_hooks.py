"""What a plugin offers through its hooks."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType

import pluggy

from accel._registry._kernel import Kernel

hookimpl = pluggy.HookimplMarker("accel")
_hookspec = pluggy.HookspecMarker("accel")


@dataclass(frozen=True)
class Backend:
    """The kernels for one device type.

    Args:
        name: What `only=`, `skip=` and `status()` call it.
        device_type: As in `tensor.device.type`.
        load: Returns the kernels, in order of preference. It runs at first need, so heavy imports belong in it.
            What it raises is shown by `status()`.
        note: Returns what `status()` should say of the backend although it is available, or an empty string.
    """

    name: str
    device_type: str
    load: Callable[[], Iterable[Kernel]]
    _: KW_ONLY
    note: Callable[[], str] | None = None


@dataclass(frozen=True)
class Patch:
    """A change that makes one module call accel's ops.

    Args:
        name: What `only=`, `skip=` and `status()` call it. Patches of one name are switched together.
        module: The name of the module to change. The patch waits until that is imported.
        apply: Takes the module, changes it and returns the undo, or raises and leaves it as it was. The splices that
            it makes are one group: if it raises they are all undone, and so they are along with the undo.
        ops: The ops that it calls. Skipping them all skips the patch.
    """

    name: str
    module: str
    apply: Callable[[ModuleType], Callable[[], None]]
    _: KW_ONLY
    ops: tuple[str, ...] = ()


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
