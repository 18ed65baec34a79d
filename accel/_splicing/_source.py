"""Find a host's function and its syntax tree, and make sure that the tree is what really runs."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from accel._log import Unavailable

swapped: dict[FunctionType, tuple[CodeType, CodeType]] = {}  # the code that accel put in, and the stock code


def stock_code(function: FunctionType) -> CodeType:
    """What the function would run without accel."""
    ours, stock = swapped.get(function, (None, None))
    return stock if stock and function.__code__ is ours else function.__code__


def locate(module: ModuleType, path: str) -> FunctionType:
    """The function that `module` defined at `path`, beneath the host's own decorators."""
    try:
        target: Any = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise Unavailable(f"{path} is missing from this release") from None
    target = _beneath_hub_kernel(target)
    hosts = {_package(module.__name__), "torch", "kernels"}  # transformers decorates with the last
    while isinstance(target, FunctionType) and _package(_home(target)) in hosts:
        if hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif target.__globals__ is vars(module) and target.__qualname__ == path:
            return target
        elif inner := _enclosed(target, path):
            target = inner
        else:
            break
    raise Unavailable(f"{path} has been replaced by code from {_home(target)}")


def _enclosed(wrapper: FunctionType, path: str) -> FunctionType | None:
    """What a decorator has wrapped, if it did so without `functools.wraps`."""
    variables = inspect.getclosurevars(wrapper).nonlocals.values()
    found = [value for value in variables if isinstance(value, FunctionType) and value.__qualname__ == path]
    return found[0] if len(found) == 1 else None


def definition(function: FunctionType) -> ast.FunctionDef:
    """The function's stock syntax tree, without decorators. It is shared, and not to be changed."""
    code, name = stock_code(function), function.__qualname__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not source:
        raise Unavailable(f"the source of {name} is not available")
    definitions, codes = _parse(source)
    if (place := (code.co_name, code.co_firstlineno)) in definitions and codes.get(place) == code:
        return definitions[place]
    raise Unavailable(f"the code of {name} is not what its source file says")


def recognise(module: ModuleType, path: str, expected: str) -> FunctionType:
    """The function at `path`, if it has the `expected` fingerprint, or one of several with spaces between."""
    return require_known(locate(module, path), expected)


def require_known(function: FunctionType, expected: str) -> FunctionType:
    if (found := fingerprint(definition(function))) not in expected.split():
        raise Unavailable(f"{function.__qualname__} is not the code that accel knows (its fingerprint is {found})")
    return function


@functools.lru_cache(maxsize=256)
def fingerprint(function: ast.FunctionDef) -> str:
    """Changes with parameters and statements, but not with layout, docstring, annotations or Python."""
    return hashlib.sha256(_canonical([function.args, statements(function)]).encode()).hexdigest()[:12]


def statements(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def _canonical(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(map(_canonical, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    inner = ",".join(f"{name}={_canonical(value)}" for name, value in fields if name != "annotation")
    return f"{type(node).__name__}({inner})"


@functools.lru_cache(maxsize=32)  # more than the files that are patched, which each patch_all() goes through in turn
def _parse(source: str) -> tuple[dict[tuple[str, int], ast.FunctionDef], dict[tuple[str, int], CodeType]]:
    """A file's functions and their code, by name and first line."""
    tree = ast.parse(source)
    codes = code_objects(compile(tree, "<source>", "exec", dont_inherit=True))
    definitions = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            definitions[node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
            node.decorator_list = []
    return definitions, {(code.co_name, code.co_firstlineno): code for code in codes}


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Those nested in `code`, outermost first."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from code_objects(constant)


def _beneath_hub_kernel(target: object) -> object:
    """With `kernels` installed, transformers turns some functions into modules that call them."""
    forward: Any = getattr(type(target), "forward", None)
    if _package(_home(forward)) != "kernels":
        return target
    return inspect.getclosurevars(forward).nonlocals.get("func", target)


def is_the_hosts(function: object, package: str) -> bool:
    return _package(_home(function)) == package


def _home(target: object) -> str:
    # Not `__module__`, which functools.wraps copies from the function that was replaced.
    if isinstance(target, FunctionType):
        return str(target.__globals__.get("__name__"))
    return type(target).__module__


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
