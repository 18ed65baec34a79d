"""Keep each patch in the state that the user asked for, as modules come and options change."""

import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from accel._log import NothingToPatch, describe, warn_once
from accel._plugin import Patch
from accel._registry import registry
from accel._splicing._splice import Splice


@dataclass(frozen=True)
class Request:
    off: dict[str, str]
    strict: bool
    force_vllm: bool


lock = threading.RLock()
_request: Request | None = None
_undo: dict[Patch, Callable[[], None]] = {}
_refused: dict[Patch, str] = {}
_watched: set[str] = set()  # modules that a hook is waiting for

if hasattr(os, "register_at_fork"):  # a child must not inherit a held lock, or half a patch
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def request(wanted: Request | None) -> bool:
    """Apply and undo patches to match, and say whether any changed. If this raises, none has."""
    global _request
    with lock:
        previous, before, _request = _request, dict(_undo), wanted
        try:
            _reconcile(strict=bool(wanted and wanted.strict))
        except BaseException:
            _request = previous
            _reconcile(strict=False)
            raise
        return _undo != before


def watch_imports() -> None:
    """Not to be called under the lock: importing can wait for a thread that is waiting for the lock."""
    from wrapt import register_post_import_hook

    for module in {patch.module for patch in registry().patches} - _watched - sys.modules.keys():
        _watched.add(module)
        register_post_import_hook(_on_import, module)


def state(patch: Patch) -> tuple[str, str]:
    """Pending, applied or skipped, and why."""
    with lock:
        if reason := _unwanted(patch) or _refused.get(patch) or _displaced(patch):
            return "skipped", reason
        if patch in _undo:
            return "applied", ""
    return "pending", "its module is not imported yet" if is_installed(patch.module) else "its package is not installed"


def is_installed(module: str) -> bool:
    """Goes by the top package, since looking deeper would import it."""
    package = module.partition(".")[0]
    return package in sys.modules or _is_on_path(package)


@functools.cache  # each of some 250 patches asks
def _is_on_path(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def applied() -> list[Patch]:
    with lock:
        return [patch for patch in _undo if not _displaced(patch)]


def is_requested() -> bool:
    return _request is not None


def forces_vllm() -> bool:
    return _request is not None and _request.force_vllm


def diffs() -> list[str]:
    with lock:
        return list(dict.fromkeys(undo.diff for undo in map(_undo.get, applied()) if isinstance(undo, Splice)))


def _reconcile(strict: bool) -> None:
    _refused.clear()
    for patch in reversed(list(_undo)):
        if _unwanted(patch) or _displaced(patch):
            _undo.pop(patch)()
    for patch in registry().patches:
        module = sys.modules.get(patch.module)
        if module and patch.module not in _watched:
            _apply(patch, module, strict)


def _on_import(module: ModuleType) -> None:
    # wrapt's hooks cannot be withdrawn, so this one goes by the request of the moment.
    with lock:
        _watched.discard(module.__name__)  # a hook fires once
        for patch in registry().patches:
            if patch.module == module.__name__:
                _apply(patch, module, strict=bool(_request and _request.strict))


def _apply(patch: Patch, module: ModuleType, strict: bool) -> None:
    if patch in _undo or _unwanted(patch):
        return
    try:
        _undo[patch] = patch.apply(module)
    except NothingToPatch as error:
        _refused[patch] = str(error)
    except Exception as error:
        _refused[patch] = describe(error)
        message = f"patch {patch.name} cannot be applied to {patch.module}: {describe(error)}"
        if strict:
            raise RuntimeError(f"accel: {message}") from error
        warn_once(message)


def _unwanted(patch: Patch) -> str | None:
    return _request.off.get(patch.name) if _request else "patch_all() is not in effect"


def _displaced(patch: Patch) -> str | None:
    undo = _undo.get(patch)
    return undo.displaced() if isinstance(undo, Splice) else None
