"""A fusion skips only code that is stock at the time of the call.

What the code reaches is read off its bytecode, so no patch has to list it: the global names that it uses, the methods
of its class and of tensors, and what those functions use in turn.
"""

import dis
import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._dispatch._conditions import function_mode, interceptor
from accel._guards import _source
from accel._guards._modules import stands_for_its_own
from accel._guards._recompute import as_in_forward, checkpoint
from accel._guards._trust import home, own_packages, package_of, table
from accel._report._refusal import Refusal, refusal_in
from accel._support._log import Unavailable

Name = tuple[Any, str]  # an owner, such as a module or a class, and its attribute
# Libraries that place tensors wrap these, which move values and compute none.
_MOVES = {"to", "cpu", "tolist"}


class Entries:
    """Lets an entry of a registry be a `Name`."""

    def __init__(self, registry: Mapping[str, object]) -> None:
        self._registry = registry

    def __getattr__(self, key: str) -> object:
        return self._registry.get(key)


class _Found(NamedTuple):
    bindings: tuple[tuple[Any, str, object], ...]
    """Each name that was reached, with its value. While they all hold, so does the rest."""
    guardable: tuple[tuple[Any, str, object], ...]
    """Those that Dynamo can guard. They are picked beforehand, since its guard on `type(a_module)` is faulty."""
    methods: tuple[tuple[str, object], ...]
    """Those called on `self`, which a subclass or an instance can override."""
    refusal: Refusal | None


class SkippedCode:
    """The code of `function` and of the functions that `names` hold, which belongs to the upstream `package`."""

    def __init__(self, package: str, *names: Name, function: FunctionType | None = None) -> None:
        self._package, self._names, self._function = package, names, function
        self._first_seen: dict[tuple[str, str], CodeType] = {}
        self._found = _Walk(self).result()
        self._number = next(_numbers)
        _all[self._number] = self

    def why_not_stock(self, instance: object = None) -> Refusal | None:
        """`instance` is the code's `self`. This runs several times in each layer, for each token that is decoded."""
        if is_dynamo_compiling():
            return self._why_not_stock_while_compiling(instance)
        found = self._found
        for owner, name, value in found.bindings:
            if getattr(owner, name, None) is not value:
                found = self._found = _Walk(self).result()
                break
        refusal = interceptor() or found.refusal or (self._why_overridden(instance) if found.methods else None)
        return as_in_forward(self, instance, refusal) if checkpoint.run else refusal

    def _why_not_stock_while_compiling(self, instance: object) -> Refusal | None:
        _look_while_compiling(self._number)
        for owner, name, value in self._found.guardable:
            if getattr(owner, name) is not value:  # read, so that Dynamo guards it
                break
        return function_mode() or self._found.refusal or self._why_overridden(instance)

    def _why_overridden(self, instance: object) -> Refusal | None:
        for name, method in () if instance is None else self._found.methods:
            is_hidden = name in instance.__dict__
            if is_hidden and not is_dynamo_compiling():
                is_hidden = not stands_for_its_own(instance, name, "bypass")
            if is_hidden or getattr(type(instance), name, None) is not method:
                return Refusal("replaced", f"{type(instance).__name__}.{name}", "has been replaced")
        return None


# By number, which is all that Dynamo can pass to a function that it runs while tracing.
_all: "weakref.WeakValueDictionary[int, SkippedCode]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _look_while_compiling(number: int) -> None:
    _all[number].why_not_stock()  # which brings what it has found up to date


_look_while_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Walk:
    def __init__(self, skipped: SkippedCode) -> None:
        self.skipped, self.packages = skipped, own_packages(skipped._package)
        self.classes = [owner for owner, _ in skipped._names if isinstance(owner, type)]
        self.bindings: dict[tuple[int, str], tuple[Any, str, object]] = {}
        self.methods: dict[str, object] = {}
        self.visited: set[FunctionType] = set()

    def result(self) -> _Found:
        refusal = None
        try:
            if self.skipped._function:
                self.visit(self.skipped._function, is_root=True)
            for owner, name in self.skipped._names:
                if function := self.confirm(owner, name):
                    self.visit(function, is_root=True)
        except Unavailable as error:
            refusal = refusal_in(error, self.skipped._package)
            self.bind(table, "dependencies")  # which a plugin that loads later may extend
        bindings = tuple(self.bindings.values())
        guardable = tuple((owner, name, value) for owner, name, value in bindings if _is_guardable(owner))
        return _Found(bindings, guardable, tuple(self.methods.items()), refusal)

    def visit(self, function: FunctionType, *, is_root: bool = False) -> None:
        if function in self.visited:
            return
        self.visited.add(function)
        module, (paths, attributes) = _module_of(function), _names_in(_source.stock_code(function))
        for path in paths:
            callee = self.follow(module, path)
            # Further off are logging, checks of versions, and the inside of PyTorch.
            nearby = home(callee) in (home(function), "torch.nn.functional")
            if callee and (nearby or (is_root and self.is_upstreams(callee))):
                self.visit(callee)
        kind = self.class_of(function)
        for name in attributes:
            if callable(getattr(Tensor, name, None)) and name not in _MOVES:
                self.confirm(Tensor, name)
            if kind and callable(getattr(kind, name, None)) and not hasattr(nn.Module, name):
                self.methods[name] = getattr(kind, name)
                if method := self.confirm(kind, name):
                    self.visit(method, is_root=is_root)

    def class_of(self, function: FunctionType) -> type | None:
        """That of its `self`, which may be a subclass of the one that defines it."""
        kind = function.__globals__.get(function.__qualname__.rpartition(".")[0])
        if not isinstance(kind, type):
            return None
        return next((each for each in self.classes if issubclass(each, kind)), kind)

    def is_upstreams(self, function: object) -> bool:
        return package_of(function) == self.skipped._package != "torch"

    def follow(self, owner: Any, path: Iterable[str]) -> FunctionType | None:
        """Through modules, as in `nn.functional.silu`, to the first thing that is none."""
        for name in path:
            value = vars(owner).get(name)
            if not isinstance(value, ModuleType):
                return self.confirm(owner, name) if callable(value) else None
            self.bind(owner, name)
            owner = value
        return None

    def bind(self, owner: Any, name: str) -> Any:
        return self.bindings.setdefault((id(owner), name), (owner, name, getattr(owner, name, None)))[2]

    def confirm(self, owner: Any, name: str) -> FunctionType | None:
        """Raises unless the name holds stock's. Returns the Python function beneath any decorators, if there is one."""
        value = _source.as_function(self.bind(owner, name))
        label = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
        while True:
            if type(value) is FunctionType:
                self.bind(value, "__code__")
                if _has_foreign_code(value):
                    raise Unavailable(
                        Refusal("replaced", label, f"has been given code from {value.__code__.co_filename}")
                    )
            if not self.is_stock(value, name):
                raise Unavailable(_source.replaced_by(label, value))
            if not hasattr(value, "__wrapped__"):
                break
            value = value.__wrapped__
        if type(value) is not FunctionType:
            return None
        # One model's `rotate_half` is not another's, though both are upstream's.
        code, place = _source.stock_code(value), (getattr(owner, "__name__", None) or "", name)
        if package_of(value) not in table.ports and self.skipped._first_seen.setdefault(place, code) != code:
            raise Unavailable(_source.replaced_by(label, value))
        return value

    def is_stock(self, value: Any, name: str) -> bool:
        package = package_of(value)
        is_function = type(value) in (FunctionType, BuiltinFunctionType, MethodDescriptorType)
        # Python's own functions and classes, but not its partials or mocks, which can hold anything.
        may_be_pythons = is_function or isinstance(value, type) or type(value) is functools._lru_cache_wrapper
        if not (package in self.packages or (may_be_pythons and package in sys.stdlib_module_names)):
            return False
        return not is_function or package in table.ports or _is_named_for(value, name)


def _is_named_for(function: Any, name: str) -> bool:
    """So that `F.silu = F.relu` shows. Upstream's own aliases only add words to a name, or drop some."""
    namespace = home(function).partition("torch._C._")[2]  # `torch.linalg.norm` is named `linalg_norm`
    own_words = function.__name__.removeprefix(f"{namespace}_").strip("_").split("_")
    return all(own == word for own, word in zip(own_words, name.strip("_").split("_"), strict=False))


def _is_guardable(owner: object) -> bool:
    return type(owner) is ModuleType or (isinstance(owner, type) and owner is not Tensor)


def _has_foreign_code(function: FunctionType) -> bool:
    file = _source.stock_code(function).co_filename
    return file != function.__globals__.get("__file__", file) and not file.startswith("<frozen ")


def _module_of(function: FunctionType) -> Any:
    module = sys.modules.get(home(function))
    if module and vars(module) is function.__globals__:
        return module
    stand_in = _Globals()
    stand_in.__dict__ = function.__globals__
    return stand_in


class _Globals:
    """Those of a module that `sys.modules` no longer has."""


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[list[str]], list[str]]:
    """Each global name that the code loads, with the attributes that it then takes; and all other attributes."""
    paths: list[list[str]] = []
    attributes: list[str] = []
    in_path = False
    for each in (code, *_source.code_objects(code)):
        for instruction in dis.get_instructions(each):
            if instruction.opname == "LOAD_GLOBAL":
                paths.append([instruction.argval])
                in_path = True
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                (paths[-1] if in_path else attributes).append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                in_path = False
    return paths, attributes
