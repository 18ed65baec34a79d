"""The first lines of a status: what ran fused, what did not, and what to change."""

import collections
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from accel._models._families import FAMILIES
from accel._registry._discovery import registry
from accel._report._record import Model
from accel._report._refusal import CAUSES, HARMLESS
from accel._support._log import describe, warn_once
from accel._support._signals import raise_if_interruption
from accel._support._text import counted, in_words, printable

if TYPE_CHECKING:
    from accel._api._status import Fallback, PatchStatus, Status

_MOST_REASONS = 4
_TROUBLESHOOTING = "The page Troubleshooting in accel's manual explains each cause in brackets, and what to do."
_FAULTS = set(CAUSES) - set(HARMLESS)


def summary(status: "Status", *hints: str) -> list[str]:
    in_use = _patches_in_use(status)
    entries: Sequence[PatchStatus | Fallback] = [*in_use, *status.fallbacks]
    broken = [f"{plugin.name} (failed): the plugin is broken: {plugin.reason}" for plugin in status.broken_plugins]
    sections = {
        "Model": [", ".join(map(_described, status.models)) or _why_no_model(status)],
        "Fused": list(_fused(status)),
        "Decoding": [str(status.decoding)] if status.decoding.eager_steps else [],
        "Speculation": [str(status.speculation)] if any(vars(status.speculation).values()) else [],
        "Compact": [str(status.compact)] if status.compact.tokens else [],
        "Groups": [str(status.groups)] if status.groups.tokens else [],
        "Reuse": [str(status.reuse)] if any(vars(status.reuse).values()) else [],
        "Not fused": broken + _by_reason(entries, _FAULTS) + _by_reason(_asked_in_vain(status, in_use), ["absent"]),
        "Unchanged": _by_reason(entries, ["no gain", "switched off"]),
        "Not used yet": [", ".join(idle)] if (idle := _idle_options(status, in_use)) else [],
        "Advice": [status.advice] if status.advice else [],
    }
    lines = []
    for label, texts in sections.items():
        if len(texts) > _MOST_REASONS + 1:
            texts[_MOST_REASONS:] = [f"and {len(texts) - _MOST_REASONS} more"]
        for index, text in enumerate(texts):
            start = f"{label * (index == 0):14}"
            lines += textwrap.wrap(printable(text), 112, initial_indent=start, subsequent_indent=" " * 16)
    return [*lines, *hints, *([_TROUBLESHOOTING] if sections["Not fused"] else [])]


def _described(model: Model) -> str:
    family = model.module.rpartition(".")[2].removeprefix("modeling_")
    part = f"{family} in {model.dtype} on {model.device}" if model.device else f"{family}, {model.dtype}"
    return f"{model.within}, of which only the text model is patched: {part}" if model.within else part


def _why_no_model(status: "Status") -> str:
    if all(patch.state == "skipped" for patch in status.patches):
        return f"nothing is patched: {status.patches[0].reason}" if status.patches else "nothing is patched"
    if any(patch.state == "applied" and patch.module.startswith("vllm") for patch in status.patches):
        return "vLLM is patched"
    return "no patched model has run"


def _fused(status: "Status") -> Iterator[str]:
    labels = {op: patch.label for patch in registry().patches if patch.label for op in patch.ops}  # built-in ones last
    work: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for kernel in status.kernels:
        if kernel.calls:
            work[kernel.device, kernel.backend][labels.get(kernel.op, kernel.op)] += kernel.calls
    for (device, backend), calls in work.items():
        yield f"{in_words(calls)}, by the {backend} backend on {device} ({counted(calls.total(), 'kernel call')})"


def _patches_in_use(status: "Status") -> list["PatchStatus"]:
    """Those of the models that have run, and of the loaded modules that define no model."""
    if all(patch.state == "skipped" for patch in status.patches):  # which the first line says
        return []
    idle = {family.module for family in FAMILIES} - {model.module for model in status.models}
    loaded = [patch for patch in status.patches if patch.module in sys.modules and patch.module not in idle]
    return [patch for patch in loaded if patch.name != "status"]


def _asked_in_vain(status: "Status", in_use: Sequence["PatchStatus"]) -> list["PatchStatus | Fallback"]:
    """What is absent matters only if a call or an option has asked for it."""
    options, models = _opt_in(), {model.module for model in status.models}
    return [*(patch for patch in in_use if patch.name in options and patch.module in models), *status.fallbacks]


def _idle_options(status: "Status", in_use: Sequence["PatchStatus"]) -> list[str]:
    accounted_for = {patch.name for patch in status.patches if patch.has_run} | {f.name for f in status.fallbacks}
    return sorted({patch.name for patch in in_use if patch.has_run is False} & _opt_in() - accounted_for)


def _opt_in() -> set[str]:
    return {patch.name for patch in registry().patches if patch.opt_in}


def _by_reason(entries: Sequence["PatchStatus | Fallback"], causes: Collection[str]) -> list[str]:
    names: dict[tuple[str | None, str], dict[str, None]] = {}
    for entry in entries:
        if entry.cause in causes:
            names.setdefault((entry.cause, entry.reason), {})[entry.name] = None
    return [f"{', '.join(alike)} ({cause}): {reason}" for (cause, reason), alike in names.items()]


def advice(status: "Status") -> str:
    """A backend that cannot load comes alone. Otherwise every patch has its say, and failing that a hook is named."""
    devices = {model.device.partition(":")[0] for model in status.models}
    working = {backend.device_type for backend in status.backends if backend.state == "available"}
    for backend in status.backends:
        if backend.device_type in devices - working and backend.state == "unavailable":
            return f"No kernel can run on {backend.device_type}, since {backend.reason}. Fix that first."
    if sentences := " ".join(filter(None, _advice_of_patches(status))):
        return sentences
    for fallback in status.fallbacks:
        if fallback.cause == "hooked":
            return f"{fallback.name} fell back, since {fallback.reason}. Remove the hook or wrapper if you can."
    return ""


def _advice_of_patches(status: "Status") -> Iterator[str]:
    for advise, name in {patch.advice: patch.name for patch in registry().patches if patch.advice}.items():
        try:
            yield advise(status)
        except Exception as error:  # the rest of the status is still worth having
            raise_if_interruption(error)
            warn_once(f"the advice on {name} is left out, since it raised {describe(error)}")
