"""What a plugin offers through its hooks."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any

import pluggy
import torch

from accel._registry._kernel import Kernel

hookimpl = pluggy.HookimplMarker("accel")
_hookspec = pluggy.HookspecMarker("accel")
Capture = Callable[[Callable[[], None], torch.device], Callable[[], None]]


@dataclass(frozen=True)
class Backend:
    """The kernels for one device type.

    Args:
        name: What `only=`, `skip=` and `status()` call it.
        device_type: As in `tensor.device.type`.
        load: Returns the kernels, in order of preference. It runs at first need, so heavy imports belong in it.
            What it raises is shown by `status()`.
        note: Returns what `status()` should say of the backend although it is available, or an empty string.
        graphs: Takes a function and a device, records the function's launches there without running them, and returns
            what replays them on the same memory. With it, `generate` replays its steps. See `capture_stream`.
        tf32: Returns the settings, each as `(owner, name)`, that let PyTorch round fp32 inputs on this device type.
            `accel check` and `accel demo` turn them off while they compare.
    """

    name: str
    device_type: str
    load: Callable[[], Iterable[Kernel]]
    _: KW_ONLY
    note: Callable[[], str] | None = None
    graphs: Capture | None = None
    tf32: Callable[[], Iterable[tuple[object, str]]] | None = None


@dataclass(frozen=True)
class Patch:
    """A change that makes one module call accel's ops.

    Args:
        name: What `only=`, `skip=` and `status()` call it. Patches of one name are switched together, and share the
            `opt_in`, `label` and `advice` that any of them has.
        module: The name of the module to change. The patch waits until that is imported.
        apply: Takes the module and changes it, or raises. The splices that it makes are one group, which accel undoes
            as a whole. For any other change, it returns the undo.
        ops: The ops that it calls. Skipping them all skips the patch.
        opt_in: It is off unless asked for by its name: `patch_all(name=True)`, `accel run --name` or `ACCEL_OPTIONS`.
        required: While it is on, a failure to apply it raises, as under `strict`. For what prevents a hang.
        label: What `status()` calls the work of its ops, such as "norms".
        advice: Takes a `Status`, and returns a sentence on what to change, or an empty string.
        tested_with: The newest release that it is known to fit, such as `"trl==1.21.0"`. If it does not fit the
            installed one, the warning and `status()` name both.
        without: What the user then loses. It ends the sentence "Without the patch, ...".
    """

    name: str
    module: str
    apply: Callable[[ModuleType], object]
    _: KW_ONLY
    ops: tuple[str, ...] = ()
    opt_in: bool = False
    required: bool = False
    label: str = ""
    advice: Callable[[Any], str] | None = None
    tested_with: str = ""
    without: str = ""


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
