"""What a patch has changed. Each change joins its patch's journal before it takes effect, so that none is lost."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

from accel._context import current
from accel._registry._hooks import Patch
from accel._report._refusal import Refusal


class Change:
    """Calling a change undoes it, and calling it again does no harm. This one has changed nothing."""

    def __call__(self) -> None:
        pass

    def displaced(self) -> Refusal | None:
        """Why it is no longer in force, if other code has come in its place."""
        return None


@dataclass
class Journal:
    """The changes of one patch, which come and go together."""

    patch: str
    module: str
    changes: list[Change] = field(default_factory=list)
    declared: Patch | None = None


def add_to_journal(change: Change) -> None:
    if journal := current(Journal):
        journal.changes.append(change)


_ABSENT = object()
_assignments: dict[tuple[int, object], list["_Assignment"]] = {}  # by table and key, since patches may share an entry


def assign(table: MutableMapping[Any, Any], key: object, value: object) -> Change:
    """Sets an entry of a registry or a global of a module, until all who have set it are undone."""
    holders = _assignments.setdefault((id(table), key), [])
    new = _Assignment(table, key, value, holders[0].original if holders else table.get(key, _ABSENT), holders)
    add_to_journal(new)
    holders.append(new)
    table[key] = value
    return new


@dataclass(frozen=True, eq=False)
class _Assignment(Change):
    table: MutableMapping[Any, Any]
    key: object
    value: object
    original: object
    holders: list["_Assignment"]

    def __call__(self) -> None:
        if self not in self.holders:
            return
        if not self.displaced():
            others = [each.value for each in self.holders if each is not self]
            value = others[-1] if others else self.original
            if value is _ABSENT:
                del self.table[self.key]
            else:
                self.table[self.key] = value
        self.holders.remove(self)

    def displaced(self) -> Refusal | None:
        if any(self.table.get(self.key, _ABSENT) is each.value for each in self.holders):
            return None
        return Refusal("replaced", f"the entry {self.key!r}", "has been replaced or reloaded")
