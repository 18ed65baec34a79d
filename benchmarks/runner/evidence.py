"""A figure under accel's name has to come from accel's kernels."""

import contextlib
import os
import sys
from collections.abc import Iterator

from accel._api._snapshot import snapshot
from accel._api._status import Compact, Status
from accel._report._refusal import HARMLESS
from accel._support._log import Unavailable
from accel.benchmarks.runner.implementation import Implementation
from accel.benchmarks.runner.turn import Turn


@contextlib.contextmanager
def accel_at_work(
    implementation: Implementation,
    *,
    generating: bool = False,
    adapted: bool = False,
    compacted: bool = False,
    patch: str = "",
) -> Iterator[Turn]:
    """Yields a turn to fill. For accel it raises unless a kernel ran inside, and notes what fell back or was saved.

    When `generating`, the steps have to be accel's too, and when `adapted`, the LoRA layers. When `compacted`,
    `compact=True` has to have saved tokens. Work that needs no kernel names the `patch` that has to have run.
    """
    evidence, before = Turn(), snapshot()
    yield evidence
    if implementation.is_accel:
        after = snapshot()
        reasons = [f"{f.name}: {f.reason}" for f in after.fallbacks if f not in before.fallbacks]
        skipped = [p for p in after.patches if p.cause not in (None, *HARMLESS) and p.module in sys.modules]
        reasons += [f"{p.name}: {p.reason}" for p in skipped]
        reasons += [f"{name}={os.environ[name]}" for name in ("ACCEL_SKIP", "ACCEL_DISABLE") if os.environ.get(name)]
        evidence.note = "; ".join(dict.fromkeys(reasons))
        hint = evidence.note or "run `accel doctor` to look for the cause"
        if patch and not any(p.has_run for p in after.patches if p.name == patch):
            raise Unavailable(f"the patch {patch} did not run ({hint})")
        if not patch and sum(k.calls for k in after.kernels) == sum(k.calls for k in before.kernels):
            raise Unavailable(f"none of accel's kernels ran ({hint})")
        if adapted and _lora_calls(after) == _lora_calls(before):
            raise Unavailable(f"the LoRA layers fell back to stock ({hint})")
        if generating and after.decoding == before.decoding:
            raise Unavailable(f"generate fell back to stock ({hint})")
        is_idle = after.reuse.tokens_prefilled == before.reuse.tokens_prefilled
        if generating and implementation.options.get("reuse") and is_idle:  # its cost would then seem to be nothing
            raise Unavailable(f"reuse=True kept no KV cache ({hint})")
        if implementation.options.get("compact"):
            saved = Compact(**{name: n - getattr(before.compact, name) for name, n in vars(after.compact).items()})
            if compacted and not saved.tokens_saved:
                why = "; ".join(f.reason for f in after.fallbacks if f.name == "compact")
                raise Unavailable(f"compact=True saved no tokens ({why or hint})")
            evidence.metrics |= {"tokens_saved": saved.tokens_saved, "patches_saved": saved.patches_saved}


def _lora_calls(status: Status) -> int:
    return sum(kernel.calls for kernel in status.kernels if kernel.op == "lora_linear")
