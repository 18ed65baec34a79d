"""A figure under accel's name has to come from accel's kernels."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from accel._api._status import Compact, Status, snapshot
from accel._support._log import Unavailable

# Patches that the arguments of `patch_all` leave out, and those of other models that happen to be imported.
_NO_LOSS = ("patch_all", "skip=", "does not cover this family")


@dataclass
class Evidence:
    note: str = ""


@contextlib.contextmanager
def compaction(contender: str, *, expected: bool = True) -> Iterator[dict[str, float]]:
    """Yields metrics, which on exit hold the shares that `compact` saved inside. Raises if `expected` and none was."""
    metrics: dict[str, float] = {}
    before = snapshot().compact
    yield metrics
    if contender == "accel-compact":
        after = snapshot()
        saved = Compact(**{name: total - getattr(before, name) for name, total in vars(after.compact).items()})
        if expected and not saved.tokens_saved:
            reasons = "; ".join(f.reason for f in after.fallbacks if f.name == "compact")
            raise Unavailable(f"the batch was left to stock ({reasons or 'see accel doctor'})")
        metrics |= {"tokens_saved": saved.tokens_saved, "patches_saved": saved.patches_saved}


@contextlib.contextmanager
def accel_at_work(contender: str, *, generating: bool = False, adapted: bool = False) -> Iterator[Evidence]:
    """If the contender is accel: raises unless a kernel ran inside, and notes what fell back.

    When `generating`, the steps have to be accel's too, and when `adapted`, the LoRA layers.
    """
    evidence, before = Evidence(), snapshot()
    yield evidence
    if contender.startswith("accel"):
        after = snapshot()
        reasons = [f"{f.name}: {f.reason}" for f in after.fallbacks if f not in before.fallbacks]
        skipped = [p for p in after.patches if p.state == "skipped" and p.module in sys.modules]
        reasons += [f"{p.name}: {p.reason}" for p in skipped if not any(words in p.reason for words in _NO_LOSS)]
        evidence.note = "; ".join(dict.fromkeys(reasons))
        if sum(k.calls for k in after.kernels) == sum(k.calls for k in before.kernels):
            raise Unavailable(f"no kernel ran ({evidence.note or 'see accel doctor'})")
        if adapted and _lora_calls(after) == _lora_calls(before):
            raise Unavailable(f"the adapters ran stock's code ({evidence.note or 'see accel doctor'})")
        if generating and after.decoding == before.decoding:
            raise Unavailable(f"generate ran stock's steps ({evidence.note or 'see accel doctor'})")


def _lora_calls(status: Status) -> int:
    return sum(kernel.calls for kernel in status.kernels if kernel.op == "lora_linear")
