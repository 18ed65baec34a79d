"""Find an upstream function and its syntax tree, and make sure that the tree is what really runs."""

import ast
import copy
import functools
import hashlib
import inspect
import linecache
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.nn import Module

from accel._guards._trust import home, own_packages, package_of, trust_in
from accel._report._refusal import Refusal
from accel._support._log import Unavailable

SPLICED = "<accel "  # how the file name of spliced code starts
_UNREAD = "annotation", "decorator_list"  # by a fingerprint
swapped: dict[FunctionType, CodeType] = {}  # the stock code of each function that accel has spliced


def stock_code(function: FunctionType) -> CodeType:
    """What the function would run without accel."""
    code = function.__code__
    return swapped.get(function, code) if code.co_filename.startswith(SPLICED) else code


def locate(module: ModuleType, path: str) -> FunctionType:
    """The function that `module` defined at `path`, beneath upstream's own decorators."""
    try:
        target: Any = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise Unavailable(Refusal("replaced", path, "is missing from this release")) from None
    target = as_function(target)
    packages = own_packages(module.__name__.partition(".")[0])
    while type(target) is FunctionType and package_of(target) in packages:
        if hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif target.__globals__ is vars(module) and target.__qualname__ == path:
            return target
        elif inner := _enclosed(target, path):
            target = inner
        else:
            break
    raise Unavailable(replaced_by(path, target))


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
    raise Unavailable(Refusal("replaced", f"the code of {name}", "is not what its source file says"))


def recognise(module: ModuleType, path: str, expected: Collection[str]) -> FunctionType:
    """Returns a function whose meaning a patch relies on. Raises `Unavailable` unless it is a known version.

    Args:
        module: The module that defines the function.
        path: The function's name in it, such as `"Qwen3MLP.forward"`.
        expected: The `fingerprint` of each known version.
    """
    return require_known(locate(module, path), expected)


def fingerprint(module: ModuleType, path: str) -> str:
    """Changes with a function's parameters and statements, but not its layout, docstring, annotations or decorators.

    Args:
        module: The module that defines the function.
        path: The function's name in it.
    """
    return digest(definition(locate(module, path)))


def require_known(function: FunctionType, expected: Collection[str]) -> FunctionType:
    if (found := digest(definition(function))) not in expected:
        unknown = f"is not the code that accel knows (its fingerprint is {found})"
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
