"""Read the registry, the patches and the record into a `Status`."""

from collections.abc import Iterator, Sequence

from accel._api._status import (
    BackendStatus,
    BrokenPlugin,
    Compact,
    Decoding,
    Fallback,
    Groups,
    KernelStatus,
    PatchStatus,
    Reuse,
    Speculation,
    Status,
)
from accel._dispatch._select import candidates, switched_off
from accel._registry._discovery import registry
from accel._registry._hooks import Backend, Patch
from accel._registry._op import OPS
from accel._report._record import record
from accel._report._refusal import HARMLESS
from accel._splicing import _patching
from accel._store import HOST, held


def snapshot() -> Status:
    found = registry()
    backends = [_backend_status(backend) for backend in found.backends]
    loaded = [backend for backend in found.backends if isinstance(found.loaded.get(backend.name), dict)]
    parts: dict[tuple[str, str], list[Patch]] = {}
    for patch in found.patches:
        parts.setdefault((patch.name, patch.module), []).append(patch)
    return Status(
        patches=tuple(map(_patch_status, parts.values())),
        backends=tuple(backends),
        kernels=tuple(row for op in OPS for backend in loaded for row in _kernel_rows(op, backend)),
        fallbacks=tuple(
            Fallback(name, on, str(why), why.cause, why.subject) for name, on, why in list(record.refusals)
        ),
        broken_plugins=tuple(BrokenPlugin(*item) for item in found.broken_plugins.items()),
        decoding=Decoding(**record.counters["generate"]),
        compact=Compact(**record.counters["compact"]),
        groups=Groups(**record.counters["groups"]),
        speculation=Speculation(**record.counters["speculation"]),
        reuse=_reuse_status(),
        models=tuple(record.models),
    )


def _reuse_status() -> Reuse:
    sizes = held()
    return Reuse(**record.counters["reuse"], host_bytes=sizes[HOST], device_bytes=sizes.total() - sizes[HOST])


def _patch_status(parts: Sequence[Patch]) -> PatchStatus:
    """Of one name in one module. It is applied only if all its parts are. If some are, the reason says so."""
    name, module = parts[0].name, parts[0].module
    verdicts = {part: _patching.why_skipped(part) for part in parts}
    in_force = [part for part, refusal in verdicts.items() if not refusal and _patching.is_applied(part)]
    has_run: bool | None = (name, module) in record.runs
    if any(map(_patching.has_guards, in_force)):
        has_run = has_run or (name, "") in record.runs
    elif not has_run:
        has_run = None
    if refusals := sorted(dict.fromkeys(filter(None, verdicts.values())), key=lambda each: each.cause in HARMLESS):
        reason = ("in part: " if in_force else "") + "; ".join(map(str, refusals))
        return PatchStatus(name, module, "skipped", reason, has_run, refusals[0].cause)
    if in_force:
        return PatchStatus(name, module, "applied", "", has_run)
    reason = "its module is not imported yet" if _patching.is_installed(module) else "its package is not installed"
    return PatchStatus(name, module, "pending", reason)


def _backend_status(backend: Backend) -> BackendStatus:
    kernels = registry().loaded.get(backend.name)
    if refusal := switched_off().backends.get(backend.name):
        state, reason = "skipped", str(refusal)
    elif kernels is None:
        state, reason = "pending", "it is loaded at first use"
    elif isinstance(kernels, str):
        state, reason = "unavailable", kernels
    else:
        state, reason = "available", backend.note() if backend.note else ""
    return BackendStatus(backend.name, backend.device_type, state, reason)


def _kernel_rows(op: str, backend: Backend) -> Iterator[KernelStatus]:
    skipped = str(switched_off().ops.get(op) or switched_off().backends.get(backend.name) or "")
    offers = [offer for offer in list(candidates) if offer.op == op and offer.backend == backend.name]
    used = [candidate for offer in offers for candidate in candidates[offer]]
    for candidate in used:
        reason = candidate.failure or skipped
        state = "off" if reason else "active" if candidate.passed else "unchecked"
        yield KernelStatus(
            op, str(candidate.device), backend.name, state, candidate.calls, reason, candidate.kernel.name
        )
    if not used and isinstance(kernels := registry().load(backend), dict) and op in kernels:
        state = "off" if skipped else "unchecked"
        yield KernelStatus(op, backend.device_type, backend.name, state, 0, skipped, kernels[op][0].name)
