import os
from dataclasses import replace

from accel import _store
from accel._api import _vllm
from accel._api._snapshot import snapshot
from accel._api._status import Status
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
    """Patches the supported models and libraries, so that they call accel's kernels.

    Modules that are already imported are patched at once, which also reaches the models that already exist. Other
    modules are patched when they are imported. Without options, the results are those of the unpatched code, up to
    rounding.

    Each call replaces the options of the previous call. It affects this process and vLLM's workers, so call it in any
    other process that you spawn.

    Args:
        only: The patches, ops or backends to keep, as one name or a list of names. Naming a patch keeps the ops that it
            calls, and naming an op keeps the patches that call it. Naming a backend switches off the other backends. By
            default, everything is kept.
        skip: The patches, ops or backends to switch off. It takes precedence over `only`.
        fused_loss: Computes the training loss without building the full logits. A training forward with labels then
            returns no logits.
        mixed_batches: Calls the vision and audio encoders equally often in every forward, whatever the batch holds.
            This keeps distributed training from hanging when only some ranks have images, videos or audio.
        strict: Raises if a patch does not fit the installed code. By default, accel warns once and skips that patch.
        compact: Skips padding, and computes a prefix or an image once if several sequences of the batch share it. The
            outputs at padded positions differ from stock's.
        keep_groups: Makes TRL and verl keep all answers to a prompt in one optimiser step, so that `compact` can share
            the prompt. This changes which samples are trained on together.
        reuse: Keeps processed images, image features and the KV cache between calls. `accel.reuse.set_budget` limits
            the memory that they take.
        uint8_pixels: Makes the processor return pixels as uint8. The model then normalises them on its device.
        **options: The opt-in patches of plugins to switch on, each as `name=True`.

    Returns:
        The status after patching. Unlike `status`, this call loads no backend and gives no advice.

    Raises:
        TypeError: If an option is unknown, or `only` or `skip` holds something other than names.
        ValueError: If a name is unknown, or an `ACCEL_` environment variable has an invalid value.
        RuntimeError: If a patch does not fit the installed code, and either `strict` is set or the patch is a required
            one, such as `mixed_batches`. For a module that is imported later, the import raises instead. With `strict`,
            a broken built-in plugin raises too.

    Example::

        accel.patch_all(fused_loss=True, skip=["vision_rotary"])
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
    """Undoes `patch_all`, so that all models run their original code again.

    It also forgets the options, frees the memory that `reuse=True` holds, and resets the status.
    """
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
    """Clears the models, kernel calls, fallbacks and totals that `status` reports, for example after a warm-up.

    The patches stay in effect.
    """
    record.reset()
    _select.reset_calls()


def status() -> Status:
    """Reports what ran fused, what fell back and why, and which change would help most.

    Call it after a step or two, because most of the report is about what has run. It loads the backends to find out
    which of them work, and working out the advice can cause a host-device sync.

    Returns:
        A snapshot of this process. Print it for a summary, or read its fields.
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
