"""The splice: a few statements of a host's function are wrapped in ours, and swapped in as its code.

The function object stays the host's, with its signature and decorators, so models that already exist
are reached, and no class or module attribute changes.
"""

import ast
import contextlib
import difflib
import linecache
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType

from torch.compiler import is_dynamo_compiling

from accel._log import Unavailable, describe, note_fallback
from accel._splicing import _pattern, _source

_in_place: dict[FunctionType, list["Splice"]] = {}
_built: dict[tuple[object, ...], tuple[str, CodeType]] = {}  # so that a change of options compiles nothing twice


@dataclass(frozen=True, eq=False)
class Splice:
    """A splice in place. Calling it undoes it, and leaves any others in the same function."""

    module: ModuleType
    function: FunctionType
    stock: ast.FunctionDef
    patterns: Sequence[str]
    template: str
    """Empty if no statement is replaced, and the calls to `names` are rerouted."""
    names: dict[str, str]
    on_undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __call__(self) -> None:
        # The helpers stay in the module, since another thread may be in the middle of the spliced code.
        self.on_undo.close()
        if self in (splices := _running(self.function)):
            _install(self.function, [other for other in splices if other is not self])

    def displaced(self) -> str | None:
        """Why the spliced code no longer runs, if something has replaced it since."""
        path = self.function.__qualname__
        try:
            current = _source.locate(self.module, path)
        except Unavailable as error:
            return describe(error)
        return None if self in _running(current) else f"{path} has been replaced or reloaded"

    @property
    def diff(self) -> str:
        """Of the whole function, with all its splices."""
        before, after = ast.unparse(self.stock).splitlines(), _text(_running(self.function)).splitlines()
        name = f"{self.module.__name__}.{self.function.__qualname__}"
        return "\n".join(difflib.unified_diff(before, after, name, self.function.__code__.co_filename, lineterm=""))


def rewrite(
    module: ModuleType,
    path: str,
    *,
    pattern: str | Sequence[str] = (),
    fingerprint: str = "",
    template: str,
    helpers: Mapping[str, object],
) -> Splice:
    """Put `template` in place of statements of the function at `path`. They go where it says `...`.

    The statements are the one match of `pattern` or of its alternatives, or else the whole body. With a
    `fingerprint`, the whole function must be known. The template may use the pattern's placeholders and the
    `helpers`, whose names are shared by all splices in a module.
    """
    function = _source.recognise(module, path, fingerprint) if fingerprint else _source.locate(module, path)
    names = {name: f"_accel_{name}" for name in helpers}
    patterns = [pattern] if isinstance(pattern, str) else pattern
    return _add(Splice(module, function, _source.definition(function), patterns, template, names), helpers)


def reroute(module: ModuleType, path: str, helpers: Mapping[str, Callable[..., object]]) -> Splice:
    """Turn each `callee(*args)` into `helpers[callee](callee, *args)`, in the other splices' statements too."""
    function = _source.locate(module, path)
    stock, names = _source.definition(function), {callee: f"_accel{helpers[callee].__name__}" for callee in helpers}
    if _pattern.callees(stock).isdisjoint(helpers):
        raise Unavailable(f"{path} calls none of {', '.join(helpers)}")
    return _add(Splice(module, function, stock, (), "", names), helpers)


def contains(module: ModuleType, path: str, pattern: str) -> bool:
    """Whether the stock function at `path` has the statements."""
    return _pattern.occurs(_source.definition(_source.locate(module, path)), pattern)


def rewrite_if_present(
    module: ModuleType, path: str, *, pattern: str, template: str, helpers: Mapping[str, object]
) -> Callable[[], None]:
    """For statements that only some releases have, where the others need nothing in their place."""
    if not contains(module, path, pattern):
        return lambda: None
    return rewrite(module, path, pattern=pattern, template=template, helpers=helpers)


def _add(new: Splice, helpers: Mapping[str, object]) -> Splice:
    vars(new.module).update({new.names[name]: helper for name, helper in helpers.items()})
    _install(new.function, [*_running(new.function), new])
    return new


def splice(
    module: ModuleType,
    path: str,
    *,
    pattern: str | Sequence[str] = (),
    fingerprint: str = "",
    guard: str,
    fused: str,
    otherwise: str = "",
    helpers: Mapping[str, object],
) -> Splice:
    """The usual `rewrite`: `fused` runs while `guard` holds. `otherwise` is what `status()` says once it has not."""
    note = f"stepped_aside({path!r}, {otherwise!r}); " if otherwise else ""
    template = f"if {guard}: {fused}\nelse: {note}..."
    helpers = {**helpers, "stepped_aside": _stepped_aside}
    return rewrite(module, path, pattern=pattern, fingerprint=fingerprint, template=template, helpers=helpers)


def _running(function: FunctionType) -> list[Splice]:
    return [] if _source.stock_code(function) is function.__code__ else _in_place[function]


def _install(function: FunctionType, splices: list[Splice]) -> None:
    stock = _source.stock_code(function)
    code = _spliced(function, stock, splices) if splices else stock
    _in_place[function], _source.swapped[function] = splices, (code, stock)
    function.__code__ = code


def _spliced(function: FunctionType, stock: CodeType, splices: Sequence[Splice]) -> CodeType:
    key = (function, stock, *((*each.patterns, each.template, *each.names.items()) for each in splices))
    if key not in _built:
        source = _text(splices)
        _built[key] = source, _compile(source, function)
    source, code = _built[key]
    # With no time stamp the entry never expires, so tracebacks and debuggers show the spliced text.
    linecache.cache[code.co_filename] = (len(source), None, f"{source}\n".splitlines(keepends=True), code.co_filename)
    return code


def _text(splices: Sequence[Splice]) -> str:
    tree = pickle.loads(pickle.dumps(splices[0].stock))  # a deep copy, at a tenth of the cost
    path = splices[0].function.__qualname__
    # All are matched in the stock code, and applied from the end, so that none moves or feeds another.
    matches = [(_match(tree, each.patterns, path), each) for each in splices if each.template]
    hosts = [statement for match, _ in matches for statement in match.block[match.span]]
    if len(set(hosts)) < len(hosts):
        raise Unavailable(f"two patches want the same statements of {path}")
    for match, each in sorted(matches, key=lambda pair: pair[0].span.start, reverse=True):
        ours = _pattern.parse(each.template, match.variables | each.names)
        match.block[match.span] = _pattern.filled(ours, match.block[match.span])
    rerouted = {callee: name for each in splices if not each.template for callee, name in each.names.items()}
    for call in _pattern.calls(tree, rerouted) if rerouted else ():
        call.func, call.args = ast.Name(rerouted[_pattern.dotted(call.func)], ast.Load()), [call.func, *call.args]
    return ast.unparse(tree)


def _match(tree: ast.FunctionDef, patterns: Sequence[str], path: str) -> _pattern.Match:
    if not patterns:
        return _pattern.Match(tree.body, slice(len(tree.body) - len(_source.statements(tree)), len(tree.body)), {})
    matches = [match for pattern in patterns for match in _pattern.find(tree, pattern)]
    if len(matches) != 1:
        raise Unavailable(f"{path} has the statements to fuse {len(matches)} times, not once")
    return matches[0]


def _compile(source: str, function: FunctionType) -> CodeType:
    stock, filename = function.__code__, f"<accel {function.__globals__['__name__']}.{function.__qualname__}>"
    tree = ast.parse(source)
    if owner := function.__qualname__.split(".")[-2:-1]:  # a method needs its class, for super() and __names
        frame = ast.parse(f"class {owner[0]}: ...")
        frame.body[0].body, tree = tree.body, frame  # type: ignore[attr-defined]
    codes = _source.code_objects(compile(tree, filename, "exec", dont_inherit=True))
    code = next(code for code in codes if code.co_name == stock.co_name)  # annotations have code too, from 3.14
    if code.co_freevars != stock.co_freevars:
        raise Unavailable(f"{function.__qualname__} uses an enclosing scope, which a splice cannot keep")
    return code


def _stepped_aside(path: str, reason: str) -> None:
    if not is_dynamo_compiling():
        note_fallback(path, "", reason)
