"""A snapshot of accel's state at one moment: plain data that prints as a report."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from accel._api._summary import summary
from accel._report._record import Model
from accel._report._refusal import Cause
from accel._splicing import _patching
from accel._support._text import counted, in_words, table


@dataclass(frozen=True)
class PatchStatus:
    """The state of one patch in one module.

    Attributes:
        name: The name of the patch, as `only` and `skip` take it.
        module: The Python module that the patch changes.
        state: `"applied"`, `"skipped"`, or `"pending"` while the module is not imported.
        reason: Why the patch is pending or skipped. It starts with "in part" if some of the patch still applies.
        has_run: Whether the fused code has run, or None if accel cannot tell.
        cause: The cause of a skipped patch, such as `"replaced"`. Otherwise it is None.
    """

    name: str
    module: str
    state: str
    reason: str
    has_run: bool | None = None
    cause: Cause | None = None


@dataclass(frozen=True)
class BackendStatus:
    """The state of one backend, which is the set of kernels for a device type.

    Attributes:
        name: The name of the backend, such as `"cuda"`.
        device_type: The device type that its kernels run on.
        state: `"available"`, `"unavailable"`, `"skipped"`, or `"pending"` until the backend is loaded.
        reason: Why the backend is not available. An available backend may have a note here.
    """

    name: str
    device_type: str
    state: str
    reason: str


@dataclass(frozen=True)
class KernelStatus:
    """The state of one kernel on one device.

    Attributes:
        op: The name of the op that the kernel computes.
        device: The device, such as `"cuda:0"`, or only its type if the kernel has not been needed yet.
        backend: The name of the backend that provides the kernel.
        state: `"unchecked"` until its first use, `"active"` once it has matched PyTorch's result, or `"off"`.
        calls: The number of forward calls since the status was reset. Replays of a graph are not counted.
        reason: Why the kernel is off.
        name: The name of the kernel's forward function, which profiles show too.
    """

    op: str
    device: str
    backend: str
    state: str
    calls: int
    reason: str
    name: str = ""


@dataclass(frozen=True)
class Fallback:
    """One reason why the original code ran in place of a fast path. Each distinct reason is listed once.

    Attributes:
        name: The op, patch or patched function that fell back.
        device: The device on which it fell back, or an empty string if that does not matter.
        reason: The explanation for people. Its wording may change between releases.
        cause: The category for programs, such as `"hooked"` or `"dtype"`. docs/start/troubleshooting.md explains each
            cause.
        subject: What the reason is about, such as `"the input"` or the name of a module.
    """

    name: str  # an op, a patch or a patched function
    device: str
    reason: str
    cause: Cause
    subject: str


@dataclass(frozen=True)
class BrokenPlugin:
    """A plugin that accel could not load.

    Attributes:
        name: The name of the plugin's entry point, or of its module if it is built in.
        reason: The error that loading it raised.
    """

    name: str
    reason: str


@dataclass(frozen=True)
class Decoding:
    """Totals over the calls of `generate`. Steps that fell back to transformers' own decoding are not counted.

    Attributes:
        eager_steps: The decoding steps that ran without a graph.
        replayed_steps: The decoding steps that were replayed from a graph.
        captures: The number of graphs that were captured.
        capture_seconds: The time that capturing them took.
        row_steps: The number of sequences that were computed, summed over the steps.
        finished_row_steps: The number of finished sequences that `compact=True` skipped, summed over the steps.
        shared_prompt_tokens: The prompt tokens for which `compact=True` let a sequence use shared keys and values in
            place of its own copy.
    """

    eager_steps: int = 0
    replayed_steps: int = 0
    captures: int = 0
    capture_seconds: float = 0.0
    row_steps: int = 0
    finished_row_steps: int = 0
    shared_prompt_tokens: int = 0

    def __str__(self) -> str:
        steps = f"accel ran {counted(self.eager_steps, 'step')} eagerly"
        if self.captures:
            steps += f" and replayed {self.replayed_steps} from {counted(self.captures, 'graph')}"
            steps += f", which took {self.capture_seconds:.2f} s to capture" if self.capture_seconds else ""
        sentences = [f"{steps}."]
        if self.finished_row_steps:
            share = self.finished_row_steps / (self.finished_row_steps + self.row_steps)
            sentences.append(f"On average, {share:.0%} of the sequences in a step had finished and were skipped.")
        if self.shared_prompt_tokens:
            sentences.append(f"Sequences shared {counted(self.shared_prompt_tokens, 'prompt token')} in the KV cache.")
        return " ".join(sentences)


@dataclass(frozen=True)
class Speculation:
    """Totals over accel's speculative decoding. A round is counted once for each unfinished sequence.

    Attributes:
        rounds: The rounds in which the model verified a draft.
        drafted_tokens: The tokens in those drafts.
        accepted_tokens: The drafted tokens that the model accepted.
        plain_rounds: The rounds without a draft, because none was found or recent drafts had been rejected.
    """

    rounds: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    plain_rounds: int = 0

    @property
    def tokens_per_round(self) -> float:
        """The mean number of tokens that a round with a draft produced, including the model's own next token."""
        return (self.accepted_tokens + self.rounds) / max(1, self.rounds)

    def __str__(self) -> str:
        return (
            f"The model accepted {self.accepted_tokens} of {counted(self.drafted_tokens, 'drafted token')}. "
            f"It produced {self.tokens_per_round:.2f} tokens per round in {counted(self.rounds, 'round')} "
            f"with a draft, and ran {counted(self.plain_rounds, 'round')} without one."
        )


@dataclass(frozen=True)
class Compact:
    """Totals over the forwards under `compact=True`. Forwards that continue from a KV cache are not counted.

    Attributes:
        tokens: All tokens of the batches, including padding.
        padding_tokens: The padding tokens that were skipped.
        shared_tokens: The tokens that were skipped because another sequence has the same prefix.
        patches: All image patches of the batches.
        shared_patches: The image patches that were skipped because their image was repeated.
    """

    tokens: int = 0
    padding_tokens: int = 0
    shared_tokens: int = 0
    patches: int = 0
    shared_patches: int = 0

    @property
    def tokens_saved(self) -> float:
        """The fraction of the tokens that were skipped, from 0 to 1."""
        return (self.padding_tokens + self.shared_tokens) / max(1, self.tokens)

    @property
    def patches_saved(self) -> float:
        """The fraction of the image patches that were skipped, from 0 to 1."""
        return self.shared_patches / max(1, self.patches)

    def __str__(self) -> str:
        kinds = f"{self.padding_tokens} padding, {self.shared_tokens} shared"
        patches = f" and {self.patches_saved:.0%} of {self.patches} image patches" if self.patches else ""
        return f"accel skipped {self.tokens_saved:.0%} of {self.tokens} tokens ({kinds}){patches}."


@dataclass(frozen=True)
class Groups:
    """Totals over the batches of TRL and verl under `compact=True`.

    A group is the set of answers to one prompt. When a trainer splits a group over several forwards, the prompt is
    computed more than once. Those repeated tokens count as lost.

    Attributes:
        tokens: All tokens of the batches, without padding.
        lost_within_steps: The tokens that another order within each optimiser step would have saved.
        lost_between_steps: The tokens that `keep_groups=True` would have saved.
    """

    tokens: int = 0
    lost_within_steps: int = 0
    lost_between_steps: int = 0

    @property
    def tokens_lost(self) -> float:
        """The fraction of the tokens that were lost in either way, from 0 to 1."""
        return (self.lost_within_steps + self.lost_between_steps) / max(1, self.tokens)

    def __str__(self) -> str:
        if not self.tokens_lost:
            return f"No sharing was lost to the order of the sequences, in {self.tokens} tokens."
        return (
            f"{self.tokens_lost:.0%} of {self.tokens} tokens were computed again because the answers to a prompt were "
            f"split up ({self.lost_within_steps} within optimiser steps, {self.lost_between_steps} between them)."
        )


@dataclass(frozen=True)
class Reuse:
    """Totals under `reuse=True` in this process. A video counts as one image.

    Attributes:
        images_processed: The images that the processor had to process.
        processor_hits: The images for which the processor reused an earlier result.
        images_encoded: The images that the vision encoder had to encode.
        encoder_hits: The images whose features were reused.
        tokens_prefilled: The prompt tokens that had to be computed.
        token_hits: The prompt tokens whose keys and values came from an earlier call of `generate`.
        host_bytes: The host memory that is held at present.
        device_bytes: The memory that is held at present on all GPUs and NPUs together.
    """

    images_processed: int = 0
    processor_hits: int = 0
    images_encoded: int = 0
    encoder_hits: int = 0
    tokens_prefilled: int = 0
    token_hits: int = 0
    host_bytes: int = 0
    device_bytes: int = 0

    def __str__(self) -> str:
        kinds = {
            "images in the processor": (self.processor_hits, self.images_processed),
            "images in the vision encoder": (self.encoder_hits, self.images_encoded),
            "prompt tokens": (self.token_hits, self.tokens_prefilled),
        }
        shares = [f"{hits} of {hits + misses} {kind}" for kind, (hits, misses) in kinds.items() if hits + misses]
        memory = f"{self.host_bytes / 2**20:.0f} MiB on the host"
        memory += f" and {self.device_bytes / 2**20:.0f} MiB on the device" if self.device_bytes else ""
        return f"accel reused {in_words(shares) or 'nothing'}. It holds {memory}."


@dataclass(frozen=True)
class Status:
    """A snapshot of what accel has done in this process, as `accel.status()` returns it.

    Printing it gives a short summary, and `details` gives the full listing. It is plain data, which can be pickled.
    docs/reference/status.md describes the summary and the fields of each entry.

    Attributes:
        patches: One entry for each patch in each module, with `name`, `module`, `state`, `reason`, `has_run` and
            `cause`.
        backends: One entry for each backend, with `name`, `device_type`, `state` and `reason`.
        kernels: One entry for each kernel on each device, with `op`, `device`, `backend`, `state`, `calls`, `reason`
            and `name`.
        fallbacks: One entry for each distinct reason why a fast path did not run, with `name`, `device`, `reason`,
            `cause` and `subject`. Programs should test `cause`, because the wording of `reason` may change.
        broken_plugins: The plugins that could not be loaded, each with `name` and `reason`.
        decoding: The totals of `generate`, such as `eager_steps` and `replayed_steps`.
        compact: The totals of `compact=True`, such as `tokens_saved`.
        models: The patched models that have run, each with `module`, `device`, `dtype` and `within`.
        advice: The changes to try next, in a sentence or two each, or an empty string.
        groups: The tokens that TRL or verl computed again because it split a group, such as `tokens_lost`.
        reuse: The totals of `reuse=True`, such as `encoder_hits` and `token_hits`.
        speculation: The totals of speculative decoding, such as `tokens_per_round`.
    """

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
        return "\n".join(summary(self, "print(accel.status().details()) lists every patch and kernel."))

    def details(self) -> str:
        """Returns a text that lists every patch, backend, kernel and fallback, with the totals."""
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
        modules.setdefault((state, reason, listing), []).append(_short_name(module))
    for (state, reason, listing), where in sorted(modules.items(), key=lambda entry: entry[0][0]):
        entry = f"{state} in {', '.join(where)}{listing}" + (f" ({reason})" if reason else "")
        yield from textwrap.wrap(entry, 116, subsequent_indent="    ")


def _short_name(module: str) -> str:
    """A model of transformers goes by its family."""
    name = module.rpartition(".")[2]
    is_model = module.startswith("transformers.models.") and name.startswith("modeling_")
    return name.removeprefix("modeling_") if is_model else module
