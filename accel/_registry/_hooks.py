"""What a plugin offers through its hooks."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any

import pluggy
import torch

from accel._registry._kernel import Kernel

hookimpl = pluggy.HookimplMarker("accel")
"""The decorator that marks the functions `accel_backends` and `accel_patches` of a plugin."""
_hookspec = pluggy.HookspecMarker("accel")
Capture = Callable[[Callable[[], None], torch.device], Callable[[], None]]


@dataclass(frozen=True)
class Backend:
    """A set of kernels for one device type. A plugin returns its backends from `accel_backends`.

    Args:
        name: The name of the backend in `only`, `skip` and the status.
        device_type: The device type that the kernels run on, as in `tensor.device.type`.
        load: A function that returns the kernels, in order of preference. It runs when the backend is first needed, so
            slow imports belong in it. If it raises, the backend is unavailable and the status shows the error.
        note: A function that returns a remark for the status while the backend is available, or an empty string.
        graphs: A function `(run, device)` that records the kernel launches of `run` without executing them. It returns
            a function that replays them on the same memory. `generate` uses it to replay decoding steps. See
            `capture_stream`.
        tf32: A function that returns the settings that let PyTorch round fp32 inputs on this device type, each as
            `(owner, name)`. `accel check` and `accel demo` switch them off while they compare results.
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
    """A change that makes one Python module call accel's ops. A plugin returns its patches from `accel_patches`.

    Args:
        name: The name of the patch in `only`, `skip` and the status. Patches with the same name are switched on and off
            together, and share any `opt_in`, `label` and `advice`.
        module: The name of the module to change. The patch is applied once that module is imported.
        apply: A function that takes the module and changes it, or raises if it cannot. accel itself undoes the changes
            made with `splice`, `rewrite` and `reroute`. For any other change, return a function that undoes it.
        ops: The names of the ops that the patch calls. If all of them are skipped, the patch is skipped too.
        opt_in: Whether the patch stays off until it is asked for by name, with `patch_all(name=True)`, `accel run
            --name` or `ACCEL_OPTIONS`.
        required: Whether a failure to apply the patch raises even without `strict`. Set it if a run could hang without
            the patch.
        label: The words for the work of its ops in the "Fused" line of the status, such as "norms".
        advice: A function that takes a `Status` and returns a sentence on what to change, or an empty string.
        tested_with: The newest release that the patch is known to fit, such as `"trl==1.21.0"`. If the patch does not
            fit the installed release, the warning and the status name both releases.
        without: What the user loses if the patch does not fit. It completes the sentence "Without the patch, ...".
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
