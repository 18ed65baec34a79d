"""Find an upstream function and its syntax tree, and make sure that the tree is what really runs."""

import ast
import copy
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.autograd import Function
from torch.nn import Module

from accel._guards._replacements import Replacement, entry_for
from accel._guards._trust import home, own_packages, package_of, trust_in
from accel._report._refusal import Refusal
from accel._support._log import Unavailable

SPLICED = "<accel "  # how the file name of spliced code starts
_UNREAD = "annotation", "decorator_list"  # by a fingerprint
swapped: dict[FunctionType, CodeType] = {}  # the stock code of each function that accel has spliced


class Superseded(Unavailable):
    """A known replacement has taken a function's place. That is no fault, since it has patches of its own."""

    def __init__(self, path: str, function: FunctionType, entry: Replacement) -> None:
        super().__init__(Refusal("absent", path, f"has been replaced by {function.__qualname__} of {home(function)}"))
        self.function, self.entry = function, entry


def stock_code(function: FunctionType) -> CodeType:
    """What the function would run without accel."""
    code = function.__code__
    return swapped.get(function, code) if code.co_filename.startswith(SPLICED) else code


def locate(module: ModuleType, path: str) -> FunctionType:
    """The function that `module` defined at `path`, beneath upstream's own decorators and known wrappers."""
    first, *rest = path.split(".")
    try:
        target: Any = functools.reduce(getattr, rest, _defined_as(module, first))
    except AttributeError:
        raise Unavailable(Refusal("replaced", path, "is missing from this release")) from None
    target = as_function(target)
    packages = own_packages(module.__name__.partition(".")[0])
    while type(target) is FunctionType:
        if package_of(target) not in packages:
            if not (entry := confirmed_entry(target, f"{module.__name__}:{path}")):
                break
            if not entry.unwrap:
                raise Superseded(path, target, entry)
            target = entry.unwrap(target)
        elif hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif target.__globals__ is vars(module) and target.__qualname__ == path:
            return target
        elif inner := _enclosed(target, path):
            target = inner
        else:
            break
    raise Unavailable(replaced_by(path, target))


def _defined_as(module: ModuleType, name: str) -> Any:
    """If a known class has taken the name, models that were built before still have stock's."""
    value = getattr(module, name)
    if not isinstance(value, type) or value.__module__ == module.__name__:
        return value
    forward: Any = getattr(value, "forward", None)
    if not (entry := confirmed_entry(forward, f"{module.__name__}:{name}.forward")) or home(value) != home(forward):
        return value
    for kind in reversed(Module.__subclasses__()):
        if (kind.__module__, kind.__qualname__) == (module.__name__, name) and "forward" in vars(kind):
            return kind
    raise Superseded(name, forward, entry)


def stock_class(module: ModuleType, name: str) -> Any:
    """The class that `module` defined. If a known one has taken its name and nothing holds it, an empty one."""
    try:
        return _defined_as(module, name)
    except Superseded:
        return type(name, (Module,), {"__module__": module.__name__})


def confirmed_entry(function: Any, place: str) -> Replacement | None:
    """None unless the table has the function for that place. Raises `Unavailable` if its code is not the known one."""
    entry = entry_for(function, place)
    if entry and entry.fingerprint is not None:
        outermost, is_nested, _ = function.__qualname__.partition(".<locals>")
        definition(function)  # which raises unless its code is that of its source
        require_known(locate(module_of(function), outermost) if is_nested else function, entry.fingerprint)
        for owner, name in helpers_of(function):
            require_known(getattr(owner, name), entry.helpers)
    return entry


def helpers_of(function: FunctionType) -> list[tuple[Any, str]]:
    """The owner and name of each function of its own file that it leads to, with both halves of autograd's."""
    found: dict[tuple[Any, str], None] = {}
    functions, module = [function], module_of(function)
    for caller in functions:  # which grows
        code = stock_code(caller)
        for name in (name for each in (code, *code_objects(code)) for name in each.co_names):
            value = getattr(module, name, None)
            if home(value) != home(function):
                continue
            is_autograds = isinstance(value, type) and issubclass(value, Function)
            for place in [(value, "forward"), (value, "backward")] if is_autograds else [(module, name)]:
                if place not in found and type(helper := getattr(*place)) is FunctionType:
                    found[place] = None
                    functions.append(helper)
    return list(found)


def module_of(function: FunctionType) -> Any:
    module = sys.modules.get(home(function))
    if module and vars(module) is function.__globals__:
        return module
    stand_in = _Globals()
    stand_in.__dict__ = function.__globals__
    return stand_in


class _Globals:
    """Those of a module that `sys.modules` no longer has."""


def replaced_by(name: str, code: object) -> Refusal:
    return Refusal("replaced", name, f"has been replaced by code from {home(code)}")


def _enclosed(wrapper: FunctionType, path: str) -> FunctionType | None:
    """What a decorator has wrapped, if it did so without `functools.wraps`."""
    variables = inspect.getclosurevars(wrapper).nonlocals.values()
    found = [value for value in variables if isinstance(value, FunctionType) and value.__qualname__ == path]
    return found[0] if len(found) == 1 else None


def definition(function: FunctionType) -> ast.FunctionDef:
    """The function's stock syntax tree, without its own decorators. It is shared, and not to be changed."""
    return _definition(function, stock_code(function))


@functools.lru_cache(maxsize=1024)
def _definition(function: FunctionType, code: CodeType) -> ast.FunctionDef:
    name = function.__qualname__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not source:
        raise Unavailable(Refusal("unsupported", f"the source of {name}", "is not available"))
    definitions, codes = _parse(source)
    if (place := (code.co_name, code.co_firstlineno)) in definitions and codes.get(place) == code:
        return definitions[place]
    raise Unavailable(Refusal("replaced", f"the code of {name}", "does not match its source file"))


def recognise(module: ModuleType, path: str, expected: Collection[str]) -> FunctionType:
    """Checks that a function on which a patch relies is a known version.

    A replacement from another library passes too, if accel knows that it computes the same result.

    Args:
        module: The module that defines the function.
        path: The name of the function in that module, such as `"Qwen3MLP.forward"`.
        expected: The `fingerprint` of each known version.

    Returns:
        The function, without its decorators.

    Raises:
        Unavailable: If the function is missing, replaced or of an unknown version.
    """
    try:
        return require_known(locate(module, path), expected)
    except Superseded as error:
        if "bypass" not in error.entry.policies:
            raise
        return error.function


def fingerprint(module: ModuleType, path: str) -> str:
    """Returns a short hash that identifies a version of a function.

    The hash depends on the parameters and statements, but not on formatting, the docstring, annotations or decorators.

    Args:
        module: The module that defines the function.
        path: The name of the function in that module, such as `"Qwen3MLP.forward"`.

    Raises:
        Unavailable: If the function is missing or replaced, or its source is not available.
    """
    return digest(definition(locate(module, path)))


def require_known(function: FunctionType, expected: Collection[str]) -> FunctionType:
    if (found := digest(definition(function))) not in expected:
        unknown = f"is not a version that accel knows (its fingerprint is {found})"
        raise Unavailable(Refusal("replaced", function.__qualname__, unknown))
    return function


@functools.lru_cache(maxsize=256)
def digest(function: ast.FunctionDef) -> str:
    """It is the same in every version of Python."""
    return hashlib.sha256(_canonical([function.args, statements(function)]).encode()).hexdigest()[:12]


def statements(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def _canonical(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(map(_canonical, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    inner = ",".join(f"{name}={_canonical(value)}" for name, value in fields if name not in _UNREAD)
    return f"{type(node).__name__}({inner})"


@functools.lru_cache(maxsize=32)  # more than the files that are patched, which each patch_all() goes through in turn
def _parse(source: str) -> tuple[dict[tuple[str, int], ast.FunctionDef], dict[tuple[str, int], CodeType]]:
    """A file's functions and their code, by name and first line."""
    tree = ast.parse(source)
    codes = code_objects(compile(tree, "<source>", "exec", dont_inherit=True))
    definitions = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            undecorated = copy.copy(node)  # a function that encloses this one still needs the decorators
            undecorated.decorator_list = []
            definitions[node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno] = undecorated
    return definitions, {(code.co_name, code.co_firstlineno): code for code in codes}


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Those nested in `code`, outermost first."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from code_objects(constant)


def as_function(target: object) -> object:
    """A trusted library may have turned a function into a module that calls it."""
    entry = trust_in(type(target)) if issubclass(type(target), Module) else None
    return entry.unwrap(target) if entry and entry.unwrap else target
