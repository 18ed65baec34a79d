"""A fusion skips only code that is stock at the time of the call.

What the code reaches is read off its bytecode, so no patch has to list it: the global names that it uses, the methods
of its class and of tensors, and what those functions use in turn. A known replacement counts as stock, and what it
reaches is watched in the same way.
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
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from accel._dispatch._conditions import function_mode, interceptor
from accel._guards import _source
from accel._guards._recompute import as_in_forward, checkpoint
from accel._guards._replacements import Condition, Replacement, entry_for, place_of, replacements
from accel._guards._trust import Policy, beneath_wrappers, home, is_own, own_packages, package_of, table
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
    replaced: tuple[tuple[FunctionType, Condition | None], ...]
    """The known replacements among it all, each with what it requires of `self`."""
    depends_on_self: bool
    refusal: Refusal | None


class SkippedCode:
    """The code of `function` and of the functions that `names` hold, which belongs to the upstream `package`.

    With a `place`, `function` has to be a known replacement of that. Only those known under `policy` count.
    """

    def __init__(
        self,
        package: str,
        *names: Name,
        function: FunctionType | None = None,
        place: str = "",
        policy: Policy = "bypass",
    ) -> None:
        self._package, self._names, self._function, self._place = package, names, function, place
        self._policy: Policy = policy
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
        refusal = interceptor() or found.refusal or (self._why_overridden(instance) if found.depends_on_self else None)
        return as_in_forward(self, instance, refusal) if checkpoint.run else refusal

    @property
    def replacements(self) -> tuple[object, ...]:
        """The known replacements that the latest `why_not_stock` let pass."""
        return self._found.replaced

    def _why_not_stock_while_compiling(self, instance: object) -> Refusal | None:
        _look_while_compiling(self._number)
        for owner, name, value in self._found.guardable:
            if getattr(owner, name) is not value:  # read, so that Dynamo guards it
                break
        return function_mode() or self._found.refusal or self._why_overridden(instance)

    def _why_overridden(self, instance: object) -> Refusal | None:
        if instance is None:
            return None
        for _, refuses in self._found.replaced:
            if refuses and (refusal := refuses(instance)):
                return refusal
        for name, method in self._found.methods:
            is_hidden = name in instance.__dict__
            if is_hidden and not is_dynamo_compiling():
                is_hidden = not is_own(instance, name, beneath_wrappers(instance, name, "bypass"))
            if is_hidden or getattr(type(instance), name, None) is not method:
                return Refusal("replaced", f"{type(instance).__name__}.{name}", "has been replaced")
        return None


def known_code(function: Any, place: str, policy: Policy) -> SkippedCode | None:
    """The guard of a function that the table has for a place, under the policy. It confirms the code."""
    entry = entry_for(function, place)
    return _in_place(function, place, policy) if entry and policy in entry.policies else None


@functools.lru_cache(maxsize=256)
def _in_place(function: FunctionType, place: str, policy: Policy) -> SkippedCode:
    return SkippedCode(place.partition(":")[0].partition(".")[0], function=function, place=place, policy=policy)


@functools.lru_cache(maxsize=256)
def _reached_by(function: FunctionType, policy: Policy) -> SkippedCode:
    """Apart from the stock code around it, in which no other function of its package is at home."""
    return SkippedCode(package_of(function), *_source.helpers_of(function), function=function, policy=policy)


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
        self.replaced: dict[FunctionType, Condition | None] = {}
        self.visited: set[FunctionType] = set()

    def result(self) -> _Found:
        refusal = None
        try:
            function, place = self.skipped._function, self.skipped._place
            if place:
                function = self.confirm_value(function, place, place.partition(":")[2])
            if function:
                self.visit(function, is_root=True)
            for owner, name in self.skipped._names:
                if function := self.confirm(owner, name):
                    self.visit(function, is_root=True)
        except Unavailable as error:
            refusal = refusal_in(error, self.skipped._package)
            self.bind(table, "dependencies")  # which a plugin that loads later may extend
            self.bind(replacements, "by_place")
        bindings = tuple(self.bindings.values())
        guardable = tuple((owner, name, value) for owner, name, value in bindings if _is_guardable(owner))
        methods, replaced = tuple(self.methods.items()), tuple(self.replaced.items())
        return _Found(bindings, guardable, methods, replaced, bool(methods) or any(self.replaced.values()), refusal)

    def visit(self, function: FunctionType, *, is_root: bool = False) -> None:
        if function in self.visited:
            return
        self.visited.add(function)
        module, (paths, attributes) = _source.module_of(function), _names_in(_source.stock_code(function))
        for path in paths:
            callee = self.follow(module, path)
            # Further off are logging, checks of versions, and the inside of PyTorch.
            nearby = home(callee) in (home(function), "torch.nn.functional")
            if callee and (nearby or (is_root and self.is_upstreams(callee))):
                self.visit(callee)
        kind = self.class_of(function)
        for name in attributes:
            if callable(getattr(Tensor, name, None)) and name not in (*_MOVES, "__call__"):  # which is its metaclass's
                self.confirm(Tensor, name)
            if kind and callable(getattr(kind, name, None)) and not hasattr(nn.Module, name):
                self.methods[name] = getattr(kind, name)
                if method := self.confirm(kind, name):
                    self.visit(method, is_root=is_root)

    def class_of(self, function: FunctionType) -> type | None:
        """That of its `self`, which may be a subclass of the one that defines it."""
        kind = function.__globals__.get(function.__qualname__.rpartition(".")[0])
        if not isinstance(kind, type) or issubclass(kind, Function):  # whose methods take a context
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
        label = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
        value = self.confirm_value(self.bind(owner, name), place_of(owner, name), label)
        if value is None:
            return None
        # One model's `rotate_half` is not another's, though both are upstream's.
        code, key = _source.stock_code(value), (getattr(owner, "__name__", None) or "", name)
        first = self.skipped._first_seen.get(key)
        # A guard that is made on demand may have met another model's first. The module's own then ends that.
        is_back = first and first.co_filename != code.co_filename and (home(value), value.__qualname__) == key
        if package_of(value) not in table.ports:
            if first and first != code and not is_back:
                raise Unavailable(_source.replaced_by(label, value))
            self.skipped._first_seen[key] = code
        return value

    def confirm_value(self, value: Any, place: str, label: str) -> FunctionType | None:
        value = _source.as_function(value)
        while True:
            if type(value) is FunctionType:
                self.bind(value, "__code__")
                if _has_foreign_code(value):
                    raise Unavailable(
                        Refusal("replaced", label, f"has been replaced by code from {value.__code__.co_filename}")
                    )
            if (entry := entry_for(value, place)) and self.skipped._policy in entry.policies:
                self.confirm_replacement(value, place, entry)
                if not entry.unwrap:
                    return None
                value = entry.unwrap(value)
            elif not self.is_stock(value, label.rpartition(".")[2]):
                raise Unavailable(_source.replaced_by(label, value))
            elif hasattr(value, "__wrapped__"):
                value = value.__wrapped__
            else:
                return value if type(value) is FunctionType else None

    def confirm_replacement(self, function: FunctionType, place: str, entry: Replacement) -> None:
        reached = _Walk(_reached_by(function, self.skipped._policy)).result()
        for owner, name, _ in reached.bindings:
            self.bind(owner, name)
        _source.confirmed_entry(function, place)
        if reached.refusal:
            raise Unavailable(reached.refusal)
        self.replaced[function] = entry.refuses if self.skipped._policy == "bypass" else None

    def is_stock(self, value: Any, name: str) -> bool:
        package = package_of(value)
        is_function = type(value) in (FunctionType, BuiltinFunctionType, MethodDescriptorType)
        # Python's own functions and classes, but not its partials or mocks, which can hold anything.
        may_be_pythons = is_function or isinstance(value, type) or type(value) is functools._lru_cache_wrapper
        if not (package in self.packages or (may_be_pythons and package in sys.stdlib_module_names)):
            return False
        return not is_function or package in table.ports or _is_named_for(home(value), value.__name__, name)


@functools.lru_cache(maxsize=4096)
def _is_named_for(module: str, own_name: str, name: str) -> bool:
    """So that `F.silu = F.relu` shows. Upstream's own aliases only add words to a name, or drop some."""
    if name == f"_{module.rpartition('.')[2]}_{own_name}":  # a private alias that names the module
        return True
    namespace = module.partition("torch._C._")[2]  # `torch.linalg.norm` is named `linalg_norm`
    own_words = own_name.removeprefix(f"{namespace}_").strip("_").split("_")
    return all(own == word for own, word in zip(own_words, name.strip("_").split("_"), strict=False))


def _is_guardable(owner: object) -> bool:
    return type(owner) is ModuleType or (isinstance(owner, type) and owner is not Tensor)


def _has_foreign_code(function: FunctionType) -> bool:
    file = _source.stock_code(function).co_filename
    return file != function.__globals__.get("__file__", file) and not file.startswith("<frozen ")


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[tuple[str, ...]], list[str]]:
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
    return list(dict.fromkeys(map(tuple, paths))), list(dict.fromkeys(attributes))
