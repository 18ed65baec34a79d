import os
from dataclasses import replace

from accel import _store
from accel._api import _vllm
from accel._api._status import Status, snapshot
from accel._api._summary import advice
from accel._dispatch import _compile, _select
from accel._registry._discovery import registry
from accel._registry._options import Names, listed, resolve, switches
from accel._report._record import record
from accel._splicing import _patching
from accel._splicing._hidden import note_hidden_methods


def patch_all(
    *,
    only: Names = (),
    skip: Names = (),
    fused_loss: bool = False,
    mixed_batches: bool = False,
    strict: bool = False,
    compact: bool = False,
    keep_groups: bool = False,
    reuse: bool = False,
    uint8_pixels: bool = False,
    **options: bool,
) -> Status:
    """Make supported models call accel's ops: those already imported now, the others on import.

    `only` and `skip` take names of patches, ops and backends. A patch that does not fit the installed
    code is skipped with a warning, or raises if `strict`. The options of the latest call hold.

    With `fused_loss`, a training forward with labels returns no logits. With `mixed_batches`, every
    forward calls each tower equally often, so that ranks with unlike batches stay in step. With `compact`, padding
    is not computed and its outputs are zeros, and a prefix or an image that rows share is computed once. With
    `keep_groups`, TRL and verl keep the answers to a prompt in one optimiser step, which changes the run.
    With `reuse`, processed images, image features, keys and values are kept between calls, within the budget of
    `accel.reuse.set_budget`. With `uint8_pixels`, processors return bytes, which the model normalises on its device.
    Any other keyword turns on a plugin's opt-in patch of that name.
    """
    if strict:
        _require_built_in_plugins()
    if unknown := options.keys() - switches():
        raise TypeError(f"patch_all() has no option {min(unknown)!r}. Choose from only, skip, {', '.join(switches())}")
    options |= {"fused_loss": fused_loss, "mixed_batches": mixed_batches, "compact": compact}
    options |= {"keep_groups": keep_groups, "reuse": reuse, "uint8_pixels": uint8_pixels}
    only, skip = listed(only), listed(skip)
    asked_for = {name: True for name, is_on in options.items() if is_on}
    off = resolve(only, skip, asked_for)
    _vllm.mode()  # raises if its variable is misspelt
    budget = _store.budget_in_environment()
    variables = {name: value.strip().lower() for name, value in os.environ.items() if name.startswith("ACCEL_")}
    _patching.watch_imports()
    with _patching.lock:
        changed = _patching.request(_patching.Request(off.patches, strict, variables)) | _select.switch_off(off)
        if _patching.is_installed("vllm"):
            _vllm.hand_down({"only": only, "skip": skip, "strict": bool(strict), **asked_for})
    _store.set_budget(budget)
    if "reuse" in off.patches:
        _store.clear()
    if changed:
        _compile.forget_graphs()
    return snapshot()


def _require_built_in_plugins() -> None:
    for name, reason in registry().broken_plugins.items():
        if name.startswith("accel."):
            raise RuntimeError(f"accel: the built-in plugin {name} is broken: {reason}")


def unpatch_all() -> None:
    """Put the stock code back, forget the options of `patch_all`, and reset the status."""
    restore_stock()
    reset_status()


def restore_stock() -> None:
    with _patching.lock:
        changed = _patching.request(None) | _select.switch_off(None)
        _vllm.hand_down(None)
    _store.clear()
    if changed:
        _compile.forget_graphs()


def reset_status() -> None:
    """Forget the models, calls, fallbacks and totals that `status()` has gathered. The patches stay as they are."""
    record.reset()
    _select.reset_calls()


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
    for model in list(record.watched):
        note_hidden_methods(model)
    found = snapshot()
    return replace(found, advice=advice(found))
