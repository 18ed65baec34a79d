"""Turn `only`, `skip` and the environment into the set of things that are switched off."""

import difflib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from accel._registry._discovery import registry
from accel._registry._hooks import Groundwork
from accel._registry._op import OPS
from accel._report._refusal import Refusal

Names = str | Iterable[str]


@dataclass(frozen=True)
class Off:
    """Why each switched-off patch, op and backend is off, by name."""

    patches: dict[str, Refusal]
    ops: dict[str, Refusal]
    backends: dict[str, Refusal]


def switches() -> list[str]:
    """The options of `patch_all` that are true or false."""
    return [*_opt_in_patches(), "strict"]


def _opt_in_patches() -> list[str]:
    return list(dict.fromkeys(patch.name for patch in registry().patches if patch.opt_in))


def resolve(only: Names = (), skip: Names = (), asked_for: Collection[str] = ()) -> Off:
    """`asked_for` has the opt-in patches that are on, whatever `only` says."""
    backends = [backend.name for backend in registry().backends]
    ops_of: dict[str, set[str]] = {}
    for patch in registry().patches:
        if not isinstance(patch, Groundwork):
            ops_of.setdefault(patch.name, set()).update(patch.ops)
    choices = {"patches": list(ops_of), "ops": list(OPS), "backends": backends}

    wanted = _parse("only", only, choices)
    if wanted - set(backends):
        wanted |= set(asked_for)
    off = dict.fromkeys(_left_out(wanted, ops_of, set(backends)), Refusal("switched off", "only=", "does not name it"))
    for name in set(_opt_in_patches()) - set(asked_for):
        off[name] = Refusal("not asked for", "it", f"needs patch_all({name}=True)")
    for name in _parse("skip", skip, choices):
        off[name] = Refusal("switched off", "skip=", f"names {name}")
    for name in _parse("ACCEL_SKIP", os.environ.get("ACCEL_SKIP", ""), choices):
        off[name] = Refusal("switched off", "ACCEL_SKIP", f"names {name}")
    if _flag("ACCEL_DISABLE"):
        everything = [patch.name for patch in registry().patches], OPS, backends
        return Off(*(dict.fromkeys(names, Refusal("switched off", "ACCEL_DISABLE", "is set")) for names in everything))

    for op in OPS.values():
        for part in sorted(off.keys() & op.built_from):
            off.setdefault(op.name, off[part])
    for name, ops in ops_of.items():
        if ops and ops <= off.keys():
            off[name] = off[min(ops)]
    return Off(*({name: off[name] for name in names if name in off} for names in choices.values()))


def _left_out(wanted: set[str], ops_of: dict[str, set[str]], backends: set[str]) -> set[str]:
    """Backends are chosen apart from the rest; an op brings its patches, and a patch its ops."""
    left_out = backends - wanted if wanted & backends else set()
    if features := wanted - backends:
        ops = features & OPS.keys()
        for op in OPS.values():  # each comes after its parts
            ops |= {op.name} if op.built_from and ops.issuperset(op.built_from) else set()
        patches = {name for name, used in ops_of.items() if name in features or used & ops}
        ops = ops.union(*(ops_of[name] for name in patches))
        for op in reversed(OPS.values()):
            ops.update(op.built_from if op.name in ops else ())
        left_out |= (ops_of.keys() - patches) | (OPS.keys() - ops)
    return left_out


def listed(names: Names) -> list[str]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _parse(source: str, names: Names, choices: dict[str, list[str]]) -> set[str]:
    items = listed(names)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{source} takes a name or a list of names, not {items!r}")
    known = {name.lower(): name for group in choices.values() for name in group}
    words = " ".join(items).replace(",", " ").lower().split()
    for word in words:
        if word not in known:
            hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(word, known, 1))
            listing = "; ".join(f"{kind}: {', '.join(sorted(group))}" for kind, group in choices.items())
            raise ValueError(f"unknown name {word!r} in {source}{hint}. Choose from {listing}")
    return {known[word] for word in words}


def switches_in_environment() -> dict[str, bool]:
    names = _parse("ACCEL_OPTIONS", os.environ.get("ACCEL_OPTIONS", ""), {"options": switches()})
    return dict.fromkeys(names, True)


def _flag(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("1", "true", "yes", "on", "", "0", "false", "no", "off"):
        raise ValueError(f"{variable} is {value!r}. Choose from 1, true, yes, on, or 0, false, no, off")
    return value in ("1", "true", "yes", "on")
