"""Methods that another library sets on an instance, and that are known to give the result of the class's own."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.compiler import is_dynamo_compiling

Unwrap = Callable[[Any], object]
"""From such a method to the one that it stands for, or to None while it would give another result."""

_known: dict[CodeType, list[Unwrap]] = {}  # several patches may need one wrapper


def vouch_for(wrappers: dict[CodeType, Unwrap]) -> Callable[[], None]:
    """Lets fusions go around the methods that have this code. Calling the result takes that back."""
    for code, unwrap in wrappers.items():
        _known.setdefault(code, []).append(unwrap)

    def withdraw() -> None:
        while wrappers:
            _known[wrappers.popitem()[0]].pop()

    return withdraw


def is_vouched_for(instance: object, name: str) -> bool:
    """Whether the instance's own `name` is known wrappers alone, around the method of its class."""
    if is_dynamo_compiling():
        return False
    method = outermost = getattr(instance, name)
    while unwraps := _known.get(getattr(method, "__code__", None)):  # type: ignore[arg-type]
        method = unwraps[0](method)
    is_own = getattr(method, "__self__", None) is instance
    return method is not outermost and is_own and getattr(method, "__func__", None) is getattr(type(instance), name)
