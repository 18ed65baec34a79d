"""Keep each patch in the state that the user asked for, as modules come and options change."""

import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

from accel._registry._discovery import registry
from accel._registry._hooks import Patch
from accel._splicing._splice import Splice, listing_in
from accel._support._log import NothingToPatch, describe, raise_if_interruption, warn_once


@dataclass(frozen=True)
class Request:
    off: dict[str, str]
    strict: bool
    force_vllm: bool


@dataclass
class _Applied:
    """A patch's changes, which come and go together. It is listed before the first and until the last is undone."""

    splices: list[Splice] = field(default_factory=list)
    undo: Callable[[], None] | None = None
    """None while the patch is only partly in place."""


lock = threading.RLock()
_request: Request | None = None
_applied: dict[Patch, _Applied] = {}
_refused: dict[Patch, str] = {}
_watched: set[str] = set()  # modules that a hook is waiting for

if hasattr(os, "register_at_fork"):  # a child must not inherit a held lock, or half a patch
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def request(wanted: Request | None) -> bool:
    """Apply and undo patches to match, and say whether any changed. If this raises, none has."""
    global _request
    with lock:
        previous, before = _request, {patch: entry.undo for patch, entry in _applied.items()}
        try:
            _request = wanted
            _reconcile(strict=bool(wanted and wanted.strict))
        except BaseException:
            _request = previous
            _reconcile(strict=False)
            raise
        return {patch: entry.undo for patch, entry in _applied.items()} != before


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
        if patch in _applied:
            return "applied", ""
    return "pending", "its module is not imported yet" if is_installed(patch.module) else "its package is not installed"


def runs_of(patch: Patch) -> list[bool]:
    """For each of its guards, whether it has ever held."""
    entry = _applied.get(patch, _Applied())
    return [ran for each in entry.splices if (ran := each.has_run) is not None]


def is_installed(module: str) -> bool:
    """Goes by the top package, since looking deeper would import it."""
    package = module.partition(".")[0]
    return package in sys.modules or _is_on_path(package)


@functools.cache  # each of some 250 patches asks
def _is_on_path(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def applied() -> list[Patch]:
    with lock:
        return [patch for patch in _applied if not _displaced(patch)]


def is_requested() -> bool:
    return _request is not None


def forces_vllm() -> bool:
    return _request is not None and _request.force_vllm


def diffs() -> list[str]:
    with lock:
        return list(dict.fromkeys(splice.diff for patch in applied() for splice in _applied[patch].splices))


def _reconcile(strict: bool) -> None:
    _refused.clear()
    for patch in reversed(list(_applied)):
        if _unwanted(patch) or _displaced(patch):
            _withdraw(patch)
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
    if patch in _applied or _unwanted(patch):
        return
    entry = _applied[patch] = _Applied()
    try:
        with listing_in(entry.splices):
            entry.undo = patch.apply(module)
    except BaseException as error:
        _withdraw(patch)
        raise_if_interruption(error)
        if not isinstance(error, Exception):
            raise
        _refused[patch] = str(error) if isinstance(error, NothingToPatch) else describe(error)
        if isinstance(error, NothingToPatch):
            return
        message = f"patch {patch.name} cannot be applied to {patch.module}: {describe(error)}"
        if strict:
            raise RuntimeError(f"accel: {message}") from error
        warn_once(message)


def _withdraw(patch: Patch) -> None:
    """If this is interrupted, the next request takes it up again."""
    entry = _applied[patch]
    for splice in reversed(entry.splices):
        splice()
    try:
        if entry.undo:
            entry.undo()
    except Exception as error:
        raise_if_interruption(error)
        del _applied[patch]  # it would only fail again
        raise
    del _applied[patch]


def _unwanted(patch: Patch) -> str | None:
    return _request.off.get(patch.name) if _request else "patch_all() is not in effect"


def _displaced(patch: Patch) -> str | None:
    """Why a patch is not wholly in force. An undo can tell too, if it has a method of this name."""
    if (entry := _applied.get(patch)) is None:
        return None
    if entry.undo is None:
        return "it was interrupted"
    parts = [part for part in dict.fromkeys([*entry.splices, entry.undo]) if hasattr(part, "displaced")]
    return next(filter(None, (part.displaced() for part in parts)), None)
