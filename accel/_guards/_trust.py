"""Whose code something is, and the table of the code that accel trusts. Each library's patch fills in its own."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType
from typing import Any, Literal, NoReturn, get_args

from accel._registry._changes import assign
from accel._report._refusal import Cause

Policy = Literal["bypass", "replay", "reshape", "lazy mask", "relay", "repeat"]  # _modules.py says what each one means
POLICIES = get_args(Policy)


@dataclass(frozen=True)
class Trust:
    policies: Collection[Policy]
    cause: Cause
    unwrap: Callable[[Any], object] | None

    def __or__(self, other: "Trust") -> "Trust":
        return Trust({*self.policies, *other.policies}, self.cause, self.unwrap or other.unwrap)


@dataclass
class _Table:
    code: dict[str | CodeType, Trust] = field(default_factory=dict)
    """Hooks, wrappers and classes of module, one by one."""
    dependencies: dict[str, set[str]] = field(default_factory=dict)
    """By package, the others whose functions it calls when nothing has been replaced."""
    ports: set[str] = field(default_factory=set)
    """The packages that wrap PyTorch's functions, to lead them to a device."""


table = _Table()


def trust(
    *code: str | type | FunctionType | CodeType,
    under: Collection[Policy],
    cause: Cause = "hooked",
    unwrap: Callable[[Any], object] | None = None,
) -> None:
    """Declares hooks, wrappers or module classes harmless, so that fast paths do not fall back because of them.

    If a patch makes this call, the declaration is withdrawn when the patch is undone.

    Args:
        *code: Classes, functions, code objects, or strings of the form `"package.module:name"`, which need no import. A
            string matches that name in the module or its submodules, and everything defined inside it. A whole package
            cannot be trusted.
        under: The policies that tolerate this code, in addition to any that already do. See `why_not_tolerated`.
        cause: The cause that the other policies report for this code, such as `"sharded"`.
        unwrap: A function that takes the wrapper and returns the wrapped method, or None while the two would give
            different results. A wrapper is tolerated only if it has one.

    Raises:
        ValueError: If a policy is unknown, or an item names no class or function.
    """
    if unknown := set(under) - set(POLICIES):
        no_such_policy(min(unknown))
    for key in map(_key_of, code):
        entry = Trust(under, cause, unwrap)
        assign(table.code, key, entry | table.code.get(key, entry))


def _key_of(code: object) -> str | CodeType:
    if isinstance(code, type):
        return f"{code.__module__}:{code.__name__}"
    key = getattr(code, "__code__", code)
    if isinstance(key, CodeType) or (isinstance(key, str) and key.partition(":")[2].isidentifier()):
        return key
    raise ValueError(f"{code!r} names no class or function. Write it as 'package.module:name'")


def no_such_policy(name: str) -> NoReturn:
    raise ValueError(f"there is no policy {name!r}. Choose from {', '.join(POLICIES)}")


def declare_dependencies(package: str, *dependencies: str, are_ports: bool = False) -> None:
    """Those of "torch" are every package's."""
    table.ports.update(dependencies if are_ports else ())
    # A new dict, so that a verdict which rests on the old one is reached anew.
    table.dependencies = table.dependencies | {package: {*table.dependencies.get(package, ()), *dependencies}}


def own_packages(package: str) -> set[str]:
    """Those whose decorators and functions may be part of the package's stock code."""
    return {package, "torch", *table.dependencies.get("torch", ()), *table.dependencies.get(package, ())}


def trust_in(target: Any) -> Trust | None:
    """The entry for a class, or for a function, method or partial."""
    if isinstance(target, type) and "<locals>" in target.__qualname__:  # whoever made it may have set its module
        target = vars(target).get("forward", target)
    if not isinstance(target, type):
        target = _plain_function(target)
        if type(target) is not FunctionType:
            return None
        if target.__code__ in table.code:
            return table.code[target.__code__]
        if hasattr(target, "__wrapped__") and (entry := table.code.get(f"{home(target)}:{target.__code__.co_name}")):
            return entry  # a wrapper that has taken the name of what it wraps
        *decorators, target = layers_of(target)
        if any(package_of(each) not in own_packages(package_of(target)) for each in decorators):
            return None
    names = _names_for(home(target), getattr(target, "__qualname__", ""))
    entries = [table.code[name] for name in names if name in table.code]
    return functools.reduce(Trust.__or__, entries) if entries else None


def is_trusted(target: object, policy: Policy) -> bool:
    entry = trust_in(target)
    return entry is not None and policy in entry.policies


def beneath_wrappers(instance: object, name: str, policy: Policy) -> Any:
    """The instance's method, with the wrappers taken off that are trusted under the policy."""
    method = getattr(instance, name)
    while not is_own(instance, name, method):
        entry = trust_in(method)
        if not (entry and entry.unwrap and policy in entry.policies):
            break
        method = entry.unwrap(method)
    return method


def is_own(instance: object, name: str, method: object) -> bool:
    is_bound = getattr(method, "__self__", None) is instance
    return is_bound and getattr(method, "__func__", None) is getattr(type(instance), name, ...)


@functools.lru_cache(maxsize=1024)
def _names_for(module: str, qualified_name: str) -> list[str]:
    places = list(accumulate(module.split("."), "{}.{}".format))
    return [f"{place}:{name}" for name in reversed(qualified_name.split(".")) for place in reversed(places)]


def _plain_function(target: Any) -> Any:
    target = target.func if isinstance(target, functools.partial) else target
    return getattr(target, "__func__", target)


def layers_of(function: Any) -> Iterator[Any]:
    """A function, and then each one that it decorates."""
    yield function
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        function = _plain_function(function.__wrapped__)
        yield function


def home(target: object) -> str:
    """The module whose code this is. A proxy can fool `isinstance`, and `functools.wraps` copies `__module__`."""
    if type(target) is FunctionType:
        return str(target.__globals__.get("__name__"))
    if type(target) is BuiltinFunctionType or isinstance(target, type):
        return target.__module__ or type(getattr(target, "__self__", None)).__module__
    return (target.__objclass__ if type(target) is MethodDescriptorType else type(target)).__module__


def package_of(target: object) -> str:
    return home(target).partition(".")[0]


def author_of(hook: object) -> str:
    """For a message: the module of a function, method or partial."""
    return home(_plain_function(hook))
