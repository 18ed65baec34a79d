"""Find the plugins, once, and load each backend's kernels at first need."""

import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pluggy

from accel._registry._hooks import Backend, Hooks, Patch
from accel._registry._kernel import Kernel, checked
from accel._registry._op import OPS
from accel._support._log import Unavailable, describe, warn_once
from accel._support._signals import raise_if_interruption

_OTHER_OPTIONS = ("only", "skip", "strict", "quiet", "report", "program", "help")  # of patch_all and accel run


@dataclass
class Registry:
    # Both in order of preference: third parties first.
    backends: list[Backend] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    broken_plugins: dict[str, str] = field(default_factory=dict)
    # By backend name, once loaded: its kernels by op, or why it has none.
    loaded: dict[str, dict[str, list[Kernel]] | str] = field(default_factory=dict)

    def load(self, backend: Backend) -> dict[str, list[Kernel]] | str:
        if backend.name not in self.loaded:
            self.loaded.setdefault(backend.name, _load(backend))
        return self.loaded[backend.name]

    def add_plugin(self, name: str, load: Callable[[], object]) -> None:
        """Take all that a plugin offers, or nothing."""
        try:
            # A manager of its own, so that one plugin's failure cannot cut short the others' hooks.
            manager = pluggy.PluginManager("accel")
            manager.add_hookspecs(Hooks)
            manager.register(load(), name)
            manager.check_pending()
            backends = _collect(manager.hook.accel_backends, Backend)
            patches = _collect(manager.hook.accel_patches, Patch)
            if not manager.hook.accel_backends.get_hookimpls() + manager.hook.accel_patches.get_hookimpls():
                raise Unavailable("it has no function marked with accel.hookimpl")
            names = [backend.name for backend in backends + self.backends]
            if taken := {name for name in names if names.count(name) > 1}:
                raise Unavailable(f"the backend name {min(taken)!r} is taken")
            _require_known({op for patch in patches for op in patch.ops})
            _require_free([patch.name for patch in patches if patch.opt_in])
        except Exception as error:
            raise_if_interruption(error)
            self.broken_plugins[name] = describe(error)
            warn_once(f"the plugin {name} is skipped: {describe(error)}")
        else:
            self.backends[:0] = backends
            self.patches[:0] = patches


# A list, because appending is atomic: threads that race to discover all end up with its first entry.
_discovered: list[Registry] = []


def registry() -> Registry:
    if not _discovered:
        found = Registry()
        for name, load in _plugins():
            found.add_plugin(name, load)
        _discovered.append(found)
    return _discovered[0]


def _plugins() -> Iterator[tuple[str, Callable[[], object]]]:
    folder = importlib.import_module("accel.backends").__path__
    for name in [*(f"accel.backends.{m.name}" for m in pkgutil.iter_modules(folder)), "accel.patches"]:
        yield name, functools.partial(importlib.import_module, name)
    for entry in sorted(importlib.metadata.entry_points(group="accel"), key=lambda e: e.name, reverse=True):
        yield entry.name, entry.load


def _collect(hook: pluggy.HookCaller, kind: type) -> list[Any]:
    items = [item for result in hook() for item in result]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{hook.name} gave {item!r}, which is not an accel.{kind.__name__}")
    return items


def _load(backend: Backend) -> dict[str, list[Kernel]] | str:
    try:
        kernels: dict[str, list[Kernel]] = {}
        for kernel in backend.load():
            _require_known({kernel.op})
            kernels.setdefault(kernel.op, []).append(checked(kernel, OPS[kernel.op]))
    except Exception as error:
        raise_if_interruption(error)
        return describe(error)
    return kernels


def _require_known(ops: set[str]) -> None:
    if unknown := ops - OPS.keys():
        raise Unavailable(f"it names an unknown op, {min(unknown)!r}; the ops are {', '.join(OPS)}")


def _require_free(options: list[str]) -> None:
    for name in options:
        if not (name.isidentifier() and name.islower()) or name in _OTHER_OPTIONS:
            raise Unavailable(
                f"the opt-in patch {name!r} needs another name, which must be a free keyword of patch_all"
            )
