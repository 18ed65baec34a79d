"""A snapshot of accel's state at one moment: plain data that prints as a report."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from accel._api._summary import summary
from accel._dispatch._select import candidates, switched_off
from accel._registry._discovery import registry
from accel._registry._hooks import Backend, Patch
from accel._registry._op import OPS
from accel._report._record import Model, record
from accel._report._refusal import HARMLESS, Cause
from accel._splicing import _patching
from accel._store import HOST, held


@dataclass(frozen=True)
class PatchStatus:
    name: str
    module: str
    state: str  # pending, applied or skipped
    reason: str
    has_run: bool | None = None  # its fused code, where accel can tell
    cause: Cause | None = None  # of its being skipped


@dataclass(frozen=True)
class BackendStatus:
    name: str
    device_type: str
    state: str  # pending, available, unavailable or skipped
    reason: str


@dataclass(frozen=True)
class KernelStatus:
    op: str
    device: str
    backend: str
    state: str  # unchecked, active or off
    calls: int
    reason: str
    name: str = ""  # of the kernel's forward


@dataclass(frozen=True)
class Fallback:
    name: str  # an op, a patch or a patched function
    device: str
    reason: str
    cause: Cause
    subject: str


@dataclass(frozen=True)
class BrokenPlugin:
    name: str
    reason: str


@dataclass(frozen=True)
class Decoding:
    """Totals over the calls of `generate`. Steps that were left to stock are not counted."""

    eager_steps: int = 0
    replayed_steps: int = 0
    captures: int = 0
    capture_seconds: float = 0.0
    row_steps: int = 0
    """The rows that those steps computed."""
    finished_row_steps: int = 0
    """Those that they left out under `compact`, since they had finished."""
    shared_prompt_tokens: int = 0
    """The prompt tokens for which, under `compact`, a row used its group's keys and values instead of a copy."""

    def __str__(self) -> str:
        graphs = f"{self.replayed_steps} replayed from {self.captures} graphs"
        if self.capture_seconds:
            graphs += f", captured in {self.capture_seconds:.2f} s"
        parts = [f"{self.eager_steps} eager steps" + (f", and {graphs}" if self.captures else "")]
        if self.finished_row_steps:
            share = self.finished_row_steps / (self.finished_row_steps + self.row_steps)
            parts.append(f"{share:.0%} of their rows had finished and were left out")
        if self.shared_prompt_tokens:
            parts.append(f"{self.shared_prompt_tokens} prompt tokens were shared in the cache")
        return "; ".join(parts)


@dataclass(frozen=True)
class Speculation:
    """Totals over accel's speculative calls of `generate`. A round counts once for each unfinished sequence."""

    rounds: int = 0
    """Those that checked a draft."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    plain_rounds: int = 0
    """Those without one, since there was none or recent ones had failed."""

    @property
    def tokens_per_round(self) -> float:
        """The accepted ones and the model's own next token, in the rounds that checked a draft."""
        return (self.accepted_tokens + self.rounds) / max(1, self.rounds)

    def __str__(self) -> str:
        accepted = f"{self.accepted_tokens} of {self.drafted_tokens} drafted tokens were accepted"
        rounds = f"{self.tokens_per_round:.2f} tokens a round in {self.rounds} rounds"
        return f"{accepted}, which made {rounds}; {self.plain_rounds} rounds had no draft"


@dataclass(frozen=True)
class Compact:
    """Totals over the forwards under `compact=True`, but for those that continue a cache."""

    tokens: int = 0
    padding_tokens: int = 0
    shared_tokens: int = 0
    patches: int = 0
    shared_patches: int = 0

    @property
    def tokens_saved(self) -> float:
        return (self.padding_tokens + self.shared_tokens) / max(1, self.tokens)

    @property
    def patches_saved(self) -> float:
        return self.shared_patches / max(1, self.patches)

    def __str__(self) -> str:
        kinds = f"{self.padding_tokens} of padding and {self.shared_tokens} shared"
        patches = f"{self.patches_saved:.0%} of {self.patches} image patches"
        return f"saved {self.tokens_saved:.0%} of {self.tokens} tokens ({kinds}), and {patches}"


@dataclass(frozen=True)
class Groups:
    """Totals over the batches of TRL and verl under `compact=True`.

    A token is lost if groups kept together would have shared it, and the order of the rows did not allow that.
    """

    tokens: int = 0
    lost_within_steps: int = 0
    lost_between_steps: int = 0  # which `keep_groups` saves

    @property
    def tokens_lost(self) -> float:
        return (self.lost_within_steps + self.lost_between_steps) / max(1, self.tokens)

    def __str__(self) -> str:
        kinds = f"{self.lost_within_steps} within optimiser steps and {self.lost_between_steps} between them"
        return f"the order of the rows cost {self.tokens_lost:.0%} of {self.tokens} tokens ({kinds})"


@dataclass(frozen=True)
class Reuse:
    """Totals under `reuse=True`, in this process. Videos count as images."""

    images_processed: int = 0
    processor_hits: int = 0
    """The images that the processor was given and did not have to process."""
    images_encoded: int = 0
    encoder_hits: int = 0
    """Likewise for the vision encoder."""
    tokens_prefilled: int = 0
    token_hits: int = 0
    """The prompt tokens whose keys and values came from an earlier call of `generate`."""
    host_bytes: int = 0
    device_bytes: int = 0
    """What is held now, on all GPUs and NPUs together."""

    def __str__(self) -> str:
        kinds = {
            "images in the processor": (self.processor_hits, self.images_processed),
            "images in the vision encoder": (self.encoder_hits, self.images_encoded),
            "prompt tokens": (self.token_hits, self.tokens_prefilled),
        }
        shares = [f"{hits} of {hits + misses} {kind}" for kind, (hits, misses) in kinds.items() if hits + misses]
        memory = f"holds {self.host_bytes / 2**20:.0f} MiB on the host"
        memory += f" and {self.device_bytes / 2**20:.0f} MiB on the device" if self.device_bytes else ""
        return f"reused {', '.join(shares) or 'nothing'}; {memory}"


@dataclass(frozen=True)
class Status:
    """What `accel.status()` returns. docs/reference/status.md describes the fields."""

    patches: tuple[PatchStatus, ...]
    backends: tuple[BackendStatus, ...]
    kernels: tuple[KernelStatus, ...]
    fallbacks: tuple[Fallback, ...]
    broken_plugins: tuple[BrokenPlugin, ...]
    decoding: Decoding = field(default_factory=Decoding)
    compact: Compact = field(default_factory=Compact)
    models: tuple[Model, ...] = ()
    advice: str = ""
    groups: Groups = field(default_factory=Groups)
    reuse: Reuse = field(default_factory=Reuse)
    speculation: Speculation = field(default_factory=Speculation)

    def __str__(self) -> str:
        return "\n".join([*summary(self), "print(accel.status().details()) lists every patch and kernel."])

    def details(self) -> str:
        """Every patch, backend, kernel and fallback."""
        patches = [p for p in self.patches if _patching.is_installed(p.module)]
        sections: dict[str, Sequence[Sequence[str]]] = {
            "Patches": [[line] for line in _by_state(patches)],
            "Backends": [(b.name, b.state, b.reason) for b in self.backends],
            "Kernels": [
                (k.op, f"on {k.device}", f"by {k.backend}", k.state, f"{k.calls} calls", k.name, k.reason)
                for k in self.kernels
            ],
            "Decoding": [[str(self.decoding)]] if self.decoding.eager_steps else [],
            "Speculation": [[str(self.speculation)]] if self.speculation != Speculation() else [],
            "Compact": [[str(self.compact)]] if self.compact.tokens else [],
            "Groups": [[str(self.groups)]] if self.groups.tokens else [],
            "Reuse": [[str(self.reuse)]] if self.reuse != Reuse() else [],
            "Fallbacks": [(f.name, f.device, f.cause, f.reason) for f in self.fallbacks],
            "Broken plugins": [(plugin.name, plugin.reason) for plugin in self.broken_plugins],
        }
        return "\n\n".join(table(title, rows) for title, rows in sections.items() if rows)


def _by_state(patches: Sequence[PatchStatus]) -> Iterator[str]:
    """The names that fared alike in a module share an entry, and so do the modules that have the same entry."""
    names: dict[tuple[str, str, str], dict[str, None]] = {}
    for p in patches:
        names.setdefault((p.state, p.reason, p.module), {})[p.name] = None
    modules: dict[tuple[str, str, str], list[str]] = {}
    for (state, reason, module), alike in names.items():
        listing = "" if state == "pending" else f": {', '.join(alike)}"
        modules.setdefault((state, reason, listing), []).append(module.rpartition(".")[2].removeprefix("modeling_"))
    for (state, reason, listing), where in sorted(modules.items(), key=lambda entry: entry[0][0]):
        entry = f"{state} in {', '.join(where)}{listing}" + (f" ({reason})" if reason else "")
        yield from textwrap.wrap(entry, 116, subsequent_indent="    ")


def table(title: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join([title, *lines])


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
