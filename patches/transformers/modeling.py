"""How a patch is declared once, for all the model families that it covers."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from types import ModuleType
from typing import Any, NoReturn

from accel._internal import FAMILIES, Family, callees, definition, locate, stock_class
from accel.plugin import Patch, Refusal, Unavailable


@dataclass(frozen=True)
class Modeling:
    """A family's module, as the loaded release has it. Its classes go by the parts of the family table."""

    family: Family
    module: Any

    def name(self, part: str) -> str:
        return self.family.name(part, self.module)

    def kind(self, part: str) -> Any:
        return stock_class(self.module, self.name(part))

    def forward(self, part: str) -> str:
        return f"{self.name(part)}.forward"

    def variables(self, path: str) -> tuple[str, ...]:
        """The function's parameters and locals, which differ between releases."""
        return locate(self.module, path).__code__.co_varnames

    def text_model_call(self) -> tuple[str, str]:
        """The function that calls the text model, and the callee there."""
        path, call = self.forward("body"), "self.language_model(**)"
        is_in_the_body = call in callees(definition(locate(self.module, path)))
        return (path, call) if is_in_the_body else (self.forward("head"), "self.model(**)")

    def require_the_common_cache(self) -> None:
        """Raises if the family keeps the states of its linear attention in a cache class of its own."""
        if hasattr(self.module, f"{self.family.text}DynamicCache"):
            predicate = "of transformers has a separate cache class for linear attention (upgrade to 5.5 or later)"
            raise Unavailable(Refusal("absent", "this release", predicate))


def per_family(
    name: str, *splicers: Callable[..., object], parts: Collection[str] = (), **settings: Any
) -> Iterator[Patch]:
    """The patches of a name, for each family whose row lists it. `settings` are as for `Patch`.

    Each splicer takes a `Modeling`, and must be right without the others. With `parts`, it takes one of those too, and
    is applied for each that the family has.
    """
    for family in FAMILIES:
        if name in family.patches:
            arguments = [(part,) for part in parts if part in family.parts] if parts else [()]
            for splicer, rest in product(splicers, arguments):
                yield Patch(name, family.module, for_family(family, splicer, *rest), **settings)


def for_family(family: Family, splicer: Callable[..., object], *rest: object) -> Callable[[ModuleType], object]:
    return lambda module: splicer(Modeling(family, module), *rest)


def not_covered(name: str, families: Iterable[Family]) -> Iterator[Patch]:
    """So that `status()` can say that an option does nothing for a family."""
    for family in families:
        if name not in family.patches:
            yield Patch(name, family.module, for_family(family, _refuse))


def _refuse(model: Modeling) -> NoReturn:
    raise Unavailable(Refusal("absent", "this option", f"does not cover {model.family.model_type}"))
