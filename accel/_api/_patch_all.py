from dataclasses import replace

from accel._api import _seen, _vllm
from accel._api._status import Status, snapshot
from accel._api._summary import advice
from accel._dispatch import _compile, _select
from accel._registry._discovery import registry
from accel._registry._options import Names, listed, resolve
from accel._splicing import _patching


def patch_all(
    *,
    only: Names = (),
    skip: Names = (),
    fused_loss: bool = False,
    mixed_batches: bool = False,
    strict: bool = False,
    compact: bool = False,
) -> Status:
    """Make supported models call accel's ops: those already imported now, the others on import.

    `only` and `skip` take names of patches, ops and backends. A patch that does not fit the installed
    code is skipped with a warning, or raises if `strict`. The options of the latest call hold.

    With `fused_loss`, a training forward with labels returns no logits. With `mixed_batches`, every
    forward calls each tower equally often, so that ranks with unlike batches stay in step. With `compact`, padding
    is not computed and its outputs are zeros, and a prefix or an image that rows share is computed once.
    """
    only, skip = listed(only), listed(skip)
    off = resolve(only, skip, fused_loss=fused_loss, mixed_batches=mixed_batches, compact=compact)
    request = _patching.Request(off.patches, strict, force_vllm=_vllm.mode() == "force")
    _patching.watch_imports()
    with _patching.lock:
        changed = _patching.request(request) | _select.switch_off(off)
        if _patching.is_installed("vllm"):
            _vllm.hand_down({"only": only, "skip": skip, "strict": bool(strict)})
    if changed:
        _compile.forget_graphs()
    return snapshot()


def unpatch_all() -> None:
    """Put the stock code back, and forget the options of `patch_all`."""
    with _patching.lock:
        changed = _patching.request(None) | _select.switch_off(None)
        _vllm.hand_down(None)
    if changed:
        _compile.forget_graphs()


def status() -> Status:
    """What is patched, which kernels run where, and why anything has fallen back.

    Unlike `patch_all`, this loads the backends, so that it can say which of them work.
    """
    for backend in registry().backends:
        if backend.name not in _select.switched_off().backends:
            registry().load(backend)
    return with_advice()


def with_advice() -> Status:
    """A status for which the models and batches that have run are looked at. That waits for their devices."""
    _seen.look_again()
    found = snapshot()
    return replace(found, advice=advice(found))
