"""The table of the functions that other libraries put in the place of stock's, and that accel knows.

Their code stays where they put it. An entry is only a name, so it needs no import and holds in any order. The code is
confirmed when a guard first meets it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from accel._guards._trust import Policy, home, trust
from accel._report._refusal import Refusal

Condition = Callable[[Any], Refusal | None]


@dataclass(frozen=True)
class Replacement:
    fingerprint: Collection[str] | None
    helpers: Collection[str]
    policies: Collection[Policy]
    refuses: Condition | None
    unwrap: Callable[[FunctionType], object] | None


@dataclass
class _Table:
    by_place: dict[str, dict[str, Replacement]] = field(default_factory=dict)
    """By the name of the stock function, and then by that of the replacement."""


replacements = _Table()


def know(
    name: str,
    fingerprint: Collection[str] | None,
    *,
    stands_for: Collection[str],
    under: Collection[Policy],
    helpers: Collection[str] = (),
    refuses: Condition | None = None,
    unwrap: Callable[[FunctionType], object] | None = None,
) -> None:
    """Declares that a library's function may take the place of some of stock's: in a module, a class or an instance.

    Args:
        name: As in `"package.module:Class.forward"`. Such a class may then take the place of a stock class.
        fingerprint: Its known versions. For a function that another one defines, these are of the outermost. With None,
            the name is enough. Under no policy, all that changes is that the stock function's patches count as absent.
        stands_for: The names of those stock functions, in the same form.
        under: The policies that tolerate it. "bypass" says that it computes what stock does, if its tensors have one
            dtype. The others say only that it is as harmless to call.
        helpers: The known versions of the functions of its own file that it calls, autograd's included.
        refuses: Takes its `self`, and says why it is not to be bypassed with that instance's settings.
        unwrap: For a wrapper. It leads to the function inside, which must be stock in its turn.
    """
    entry = Replacement(fingerprint, helpers, under, refuses, unwrap)
    entries = dict.fromkeys(stands_for, entry)
    kind, _, method = name.rpartition(".")
    if method == "forward" and ":" in kind and "<locals>" not in kind:
        # In its own class it stands for nothing in particular, so it can only be called.
        policies = [policy for policy in under if policy != "bypass"]
        entries[name] = replace(entry, policies=policies)
        trust(kind, under=policies)
    known = replacements.by_place
    # A new dict, so that a verdict which rests on the old one is reached anew.
    replacements.by_place = known | {place: {**known.get(place, {}), name: each} for place, each in entries.items()}


def entry_for(function: object, place: str) -> Replacement | None:
    """By its name alone."""
    entries = replacements.by_place.get(place)
    if not entries or type(function) is not FunctionType:
        return None
    return entries.get(f"{home(function)}:{function.__qualname__}")


def place_of(owner: object, name: str) -> str:
    """The table's name for an attribute of a class or a module."""
    if isinstance(owner, type):
        return f"{owner.__module__}:{owner.__qualname__}.{name}"
    return f"{owner.__name__}:{name}" if isinstance(owner, ModuleType) else ""
