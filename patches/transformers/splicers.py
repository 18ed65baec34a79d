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
