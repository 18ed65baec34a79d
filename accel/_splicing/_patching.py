"""Keep each patch in the state that the user asked for, as modules come and options change."""

import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType

from accel._context import entered
from accel._registry._changes import Journal
from accel._registry._discovery import registry
from accel._registry._hooks import Patch
from accel._report._refusal import Refusal, refusal_in
from accel._splicing._releases import explained, is_missing
from accel._splicing._splice import Splice
from accel._support._log import Unavailable, warn_once
from accel._support._signals import raise_if_interruption


@dataclass(frozen=True)
class Request:
    off: Mapping[str, Refusal]
    strict: bool
    variables: Mapping[str, str]
    """accel's variables in the environment, as they were when the request was made."""


@dataclass(eq=False)
class _Applied:
    """It is listed before the patch's first change, and until the last is undone."""

    journal: Journal
    is_whole: bool = False
    undo: object = None
    """What `apply` returned."""


lock = threading.RLock()
_request: Request | None = None
_applied: dict[Patch, _Applied] = {}
_refused: dict[Patch, Refusal] = {}
_watched: set[str] = set()  # modules that a hook is waiting for

if hasattr(os, "register_at_fork"):  # a child must not inherit a held lock, or half a patch
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def request(wanted: Request | None) -> bool:
    """Apply and undo patches to match, and say whether any changed. If this raises, none has."""
    global _request
    with lock:
        previous, before = _request, dict(_applied)
        try:
            _request = wanted
            _reconcile(may_raise=True)
        except BaseException:
            _request = previous
            _reconcile(may_raise=False)
            raise
        return before != _applied


def watch_imports() -> None:
    """Not to be called under the lock: importing can wait for a thread that is waiting for the lock."""
    from wrapt import register_post_import_hook

    modules = {patch.module for patch in registry().patches}
    modules |= {patch.module.partition(".")[0] for patch in registry().patches if patch.tested_with}
    for module in modules - _watched - sys.modules.keys():
        _watched.add(module)
        register_post_import_hook(_on_import, module)


def why_skipped(patch: Patch) -> Refusal | None:
    """None if it is in force, or is waiting for its module."""
    with lock:
        return _unwanted(patch) or _refused.get(patch) or _displaced(patch)


def is_applied(patch: Patch) -> bool:
    return patch in _applied


def has_guards(patch: Patch) -> bool:
    """Whether the record can tell if its fused code has run."""
    return any(splice.is_guarded for splice in _splices_of(patch))


def _splices_of(patch: Patch) -> list[Splice]:
    entry = _applied.get(patch)
    return [change for change in entry.journal.changes if isinstance(change, Splice)] if entry else []


def is_installed(module: str) -> bool:
    """Goes by the top package, since looking deeper would import it."""
    package = module.partition(".")[0]
    return package in sys.modules or _is_on_path(package)


@functools.cache  # each of hundreds of patches asks
def _is_on_path(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def applied() -> list[Patch]:
    with lock:
        return [patch for patch in _applied if not _displaced(patch)]


def requested() -> Request | None:
    return _request


def is_on(name: str) -> bool:
    """Whether the patches of this name are wanted. It takes no lock, so a forward may ask."""
    wanted = _request
    return wanted is not None and name not in wanted.off


def variable(name: str) -> str:
    """As it was at the latest `patch_all()`, in lower case."""
    wanted = _request
    return "" if wanted is None else wanted.variables.get(name, "")


def diffs() -> list[str]:
    with lock:
        return list(dict.fromkeys(splice.diff for patch in applied() for splice in _splices_of(patch)))


def _reconcile(may_raise: bool) -> None:
    _refused.clear()
    for patch in reversed(list(_applied)):
        if _unwanted(patch) or _displaced(patch):
            _withdraw(patch)
    for patch in registry().patches:
        module = sys.modules.get(patch.module)
        if module and patch.module not in _watched:
            _apply(patch, module, may_raise)
        else:
            _refuse_if_missing(patch, may_raise)


def _on_import(module: ModuleType) -> None:
    # wrapt's hooks cannot be withdrawn, so this one goes by the request of the moment.
    with lock:
        _watched.discard(module.__name__)  # a hook fires once
        for patch in registry().patches:
            if patch.module == module.__name__:
                _apply(patch, module, may_raise=True)
            elif patch.module.partition(".")[0] == module.__name__:
                _refuse_if_missing(patch, may_raise=True)


def _apply(patch: Patch, module: ModuleType, may_raise: bool) -> None:
    if patch in _applied or _unwanted(patch):
        return
    entry = _applied[patch] = _Applied(Journal(patch.name, patch.module, declared=patch))
    try:
        with entered(entry.journal):
            entry.undo = patch.apply(module)
        entry.is_whole = True
    except BaseException as error:
        _withdraw(patch)
        raise_if_interruption(error)
        if not isinstance(error, Exception):
            raise
        _refuse(patch, error, may_raise)


def _refuse_if_missing(patch: Patch, may_raise: bool) -> None:
    if not _unwanted(patch) and is_missing(patch):
        _refuse(patch, Unavailable(Refusal("absent", patch.module, "is missing from this release")), may_raise)


def _refuse(patch: Patch, error: Exception, may_raise: bool) -> None:
    refusal = _refused[patch] = explained(patch, refusal_in(error, "the patch"))
    if refusal.cause == "absent":  # the installed code lacks what the patch is for
        return
    message = f"the patch {patch.name} cannot be applied to {patch.module}: {refusal}"
    if may_raise and _request and (_request.strict or patch.required):
        raise RuntimeError(f"accel: {message}") from error
    warn_once(message)


def _withdraw(patch: Patch) -> None:
    """If this is interrupted, the next request takes it up again."""
    entry = _applied[patch]
    for change in reversed(entry.journal.changes):
        change()
    try:
        if callable(entry.undo):
            entry.undo()
    except Exception as error:
        raise_if_interruption(error)
        del _applied[patch]  # it would only fail again
        raise
    del _applied[patch]


def _unwanted(patch: Patch) -> Refusal | None:
    return _request.off.get(patch.name) if _request else Refusal("switched off", "patch_all()", "is not in effect")


def _displaced(patch: Patch) -> Refusal | None:
    """Why a patch is not wholly in force."""
    if (entry := _applied.get(patch)) is None:
        return None
    if not entry.is_whole:
        return Refusal("failed", "the patch", "was interrupted")
    return next(filter(None, (change.displaced() for change in entry.journal.changes)), None)
