"""Whether a model shares prompts. That happens inside its forward, which may fall back."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from accel._internal import FAMILIES, HARMLESS, is_on, record
from accel.patches.transformers.attention_guards import why_any_dropout
from accel.plugin import Refusal

# Of a micro-batch's tokens. A prompt's last token, and a prefix that is not worth sharing, may be computed again.
_LEEWAY = 0.05
UNPROVEN = Refusal(
    "absent", "no forward pass", "has confirmed yet that compact shares prompts"
)  # as at the start of every run


def why_no_sharing(model: nn.Module) -> Refusal | None:
    """What can be told before a forward. With dropout, another order would also give each row other noise."""
    modules = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    if not any(family.module in modules and "compact" in family.patches for family in FAMILIES):
        return Refusal(
            "absent", "the model", "is not one that compact covers, so accel does not group sequences by prompt"
        )
    return why_any_dropout(model)


def has_only_fallen_back() -> bool:
    return bool(_faults("compact")) and not _shared_so_far()


def _faults(name: str) -> frozenset[Refusal]:
    return frozenset(why for each, _, why in list(record.refusals) if each == name and why.cause not in HARMLESS)


def _shared_so_far() -> int:
    return int(record.counters["compact"]["shared_tokens"])


@dataclass
class _Evidence:
    """Of one model, either in training or outside it."""

    has_failed: bool = False
    """For good, since what depends on the batch may come again."""
    faults: frozenset[Refusal] | None = None
    """The fallbacks that were known when it last shared as planned."""


def _evidence(model: nn.Module) -> _Evidence:
    models = record.kept.setdefault(_Evidence, weakref.WeakKeyDictionary())
    found: _Evidence = models.setdefault(model, {}).setdefault(model.training, _Evidence())
    return found


@contextmanager
def expecting(model: nn.Module, tokens: int, shared: int) -> Iterator[None]:
    """Around the forward of a micro-batch with that many tokens, of which the plan takes `shared` to be shared."""
    before = _shared_so_far()
    yield
    if _shared_so_far() - before < shared - _LEEWAY * tokens:
        _evidence(model).has_failed = True
    elif shared > _LEEWAY * tokens:
        _evidence(model).faults = _faults("compact")


def why_not_larger(model: nn.Module, scorer: str) -> Refusal | None:
    """Why a token budget must count a shared token each time. `scorer` is the module in which `fused_loss` runs."""
    evidence, so = _evidence(model), "so the token budget counts a shared prompt once for every sequence"
    if not is_on("fused_loss"):
        return Refusal("not asked for", "fused_loss", f"is off and every sequence needs its own logits, {so}")
    if evidence.has_failed:
        return Refusal("unsupported", "a micro-batch", f"shared fewer tokens than its sequences have in common, {so}")
    if evidence.faults != _faults("compact"):
        return UNPROVEN
    if ("fused_loss", scorer) not in record.runs or _faults("fused_loss"):
        return Refusal("absent", "fused_loss", f"has fallen back, {so}")
    return None
