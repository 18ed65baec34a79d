"""A splicer applies one part of a patch to one family."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from accel._models._families import Family

Undo = Callable[[], None]
Splicer = Callable[[Family, ModuleType], Undo]


@dataclass(frozen=True)
class On:
    """A splicer that takes the name of one part. It is left out of the families that lack the part."""

    part: str
    splicer: Callable[[str, ModuleType], Undo]

    def __call__(self, family: Family, module: ModuleType) -> Undo:
        return self.splicer(family.name(self.part, module), module)


@dataclass(frozen=True)
class ByRecurrence:
    """One splicer for the families whose layers all attend, and another for those with recurrent layers too."""

    plain: Splicer
    recurrent: Splicer

    def __call__(self, family: Family, module: ModuleType) -> Undo:
        return (self.recurrent if family.recurrent else self.plain)(family, module)


class Together:
    """Splicers that are wrong without each other. They make one `Patch`, so all take effect or none does.

    They are applied in this order, and undone in reverse.
    """

    def __init__(self, *splicers: Splicer) -> None:
        self.splicers = splicers

    def __call__(self, family: Family, module: ModuleType) -> Undo:
        undos = [splicer(family, module) for splicer in self.splicers]

        def undo_all() -> None:
            for undo in reversed(undos):
                undo()

        return undo_all


def nothing_to_undo() -> None:
    """What a splicer returns for a release that does not need it."""
