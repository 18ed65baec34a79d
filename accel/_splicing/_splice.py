"""The splice: a few statements of an upstream function are wrapped in ours, and swapped in as its code.

The function object stays upstream's, with its signature and decorators, so models that already exist
are reached, and no class or module attribute changes.
"""

import ast
import builtins
import contextlib
import difflib
import functools
import io
import linecache
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType

from accel._splicing import _pattern, _source
from accel._splicing._skipped import Name, Skipped, stepped_aside
from accel._support._log import Unavailable, describe, has_run

# By function and code, so that the one assignment of `__code__` is all that changes what is in place.
_in_place: dict[tuple[FunctionType, int], list["Splice"]] = {}
_built: dict[tuple[object, ...], tuple[list[str], CodeType]] = {}  # so that a change of options compiles nothing twice
_users: dict[tuple[str, str], list[object]] = {}  # of each helper's name in a module
_START = ""  # as a pattern: no statement, before the first
_journal: ContextVar[list["Splice"]] = ContextVar("journal")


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

    def __call__(self) -> None:
        # The helpers stay in the module, since another thread may be in the middle of the spliced code.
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
    def has_run(self) -> bool | None:
        """Whether its guard has ever held, or None if it has none."""
        site = self.module.__name__, self.function.__qualname__, self.template
        return site in has_run if "note_run" in self.names else None

    @property
    def diff(self) -> str:
        """Of the whole function, with all its splices."""
        before, after = ast.unparse(self.stock).splitlines(), _text(_running(self.function)).splitlines()
        name = f"{self.module.__name__}.{self.function.__qualname__}"
        return "\n".join(difflib.unified_diff(before, after, name, self.function.__code__.co_filename, lineterm=""))


@contextlib.contextmanager
def listing_in(splices: list[Splice]) -> Iterator[None]:
    """Each splice that is made inside joins the list before it takes effect, so that none can be lost."""
    token = _journal.set(splices)
    try:
        yield
    finally:
        _journal.reset(token)


def rewrite(
    module: ModuleType,
    path: str,
    *,
    pattern: str | Sequence[str] = (),
    fingerprint: Collection[str] = (),
    template: str,
    helpers: Mapping[str, object],
) -> Splice:
    """Put `template` in place of statements of the function at `path`. They go where it says `...`.

    The statements are the one match of `pattern` or of its alternatives, or else the whole body. With a
    `fingerprint`, the whole function must be known. The template may use the pattern's placeholders and the `helpers`.
    """
    function = _source.recognise(module, path, fingerprint) if fingerprint else _source.locate(module, path)
    patterns = _alternatives(pattern)
    names = {name: _place(module, name, helper, (path, *patterns, template)) for name, helper in helpers.items()}
    return _add(Splice(module, function, _source.definition(function), patterns, template, names))


def prepend(module: ModuleType, path: str, statement: str, helpers: Mapping[str, object]) -> Splice:
    """Have the function at `path` begin with `statement`."""
    return rewrite(module, path, pattern=_START, template=f"{statement}\n...", helpers=helpers)


def reroute(module: ModuleType, path: str, helpers: Mapping[str, Callable[..., object]]) -> Splice:
    """Turn each `callee(*args)` into `helpers[callee](callee, *args)`, in the other splices' statements too.

    A call with keywords alone is named as `callee(**)`. If a call is rerouted twice, the later helper's `callee` leads
    to the earlier helper.
    """
    function = _source.locate(module, path)
    stock = _source.definition(function)
    if _pattern.callees(stock).isdisjoint(helpers):
        raise Unavailable(f"{path} calls none of {', '.join(helpers)}")
    vars(module)["_accel_partial"] = functools.partial
    names = {callee: _place(module, _name_of(helper), helper, _origin(helper)) for callee, helper in helpers.items()}
    return _add(Splice(module, function, stock, (), "", names))


def _origin(helper: Callable[..., object]) -> Callable[..., object]:
    return helper.func if isinstance(helper, functools.partial) else helper


def _name_of(helper: Callable[..., object]) -> str:
    return _origin(helper).__name__.strip("_<>")


def _place(module: ModuleType, name: str, helper: object, user: object) -> str:
    """Makes the helper a global of the module, under a name that no other `user` has there."""
    users = _users.setdefault((module.__name__, name), [])
    if user not in users:
        users.append(user)
    placed = f"_accel_{name}_{number}" if (number := users.index(user)) else f"_accel_{name}"
    vars(module)[placed] = helper
    return placed


def _alternatives(pattern: str | Sequence[str]) -> Sequence[str]:
    return [pattern] if isinstance(pattern, str) else pattern


def contains(module: ModuleType, path: str, pattern: str) -> bool:
    """Whether the stock function at `path` has the statements."""
    return _pattern.occurs(_source.definition(_source.locate(module, path)), pattern)


def calls(module: ModuleType, path: str, callee: str) -> bool:
    """Whether the stock function at `path` has a call that `reroute` would find."""
    return callee in _pattern.callees(_source.definition(_source.locate(module, path)))


def rewrite_if_present(
    module: ModuleType, path: str, *, pattern: str, template: str, helpers: Mapping[str, object]
) -> Callable[[], None]:
    """For statements that only some releases have, where the others need nothing in their place."""
    if not contains(module, path, pattern):
        return lambda: None
    return rewrite(module, path, pattern=pattern, template=template, helpers=helpers)


def _add(new: Splice) -> Splice:
    _journal.get([]).append(new)
    _install(new.function, [*_running(new.function), new])
    return new


def splice(
    module: ModuleType,
    path: str,
    *,
    pattern: str | Sequence[str] = (),
    fingerprint: Collection[str] = (),
    also_skips: Sequence[Name] = (),
    guard: str = "True",
    fused: str,
    otherwise: str = "",
    helpers: Mapping[str, object],
) -> Splice:
    """Runs `fused` in place of some of a function's statements, while `guard` holds and all that it skips is stock.

    Calling the result undoes it. Raises `Unavailable` if the function is not recognised.

    Args:
        module: The module that defines the function.
        path: The function's name in it, such as `"Qwen3MLP.forward"`.
        pattern: The whole statements to replace, or alternatives, which must match exactly once. A name in capitals
            stands for one variable, never a longer expression, and `guard` and `fused` may use it. Without a
            pattern, the whole body is replaced.
        fingerprint: The known versions of the function. If any are given it must be one of them, and all that it
            calls counts as skipped, not only what the statements call.
        also_skips: Callees that the statements find at run time, each as `(owner, name)`. They too must be stock.
        guard: An expression in the function's own variables.
        fused: One statement, which leaves behind what the replaced ones would. Keep the logic in a helper.
        otherwise: What `status()` says once `guard` has not held.
        helpers: The names that `guard` and `fused` use, apart from the function's own, with their values.
    """
    function = _source.locate(module, path)
    _require_well_formed(function, _alternatives(pattern), guard, fused, helpers)
    skipped = function if fingerprint else _as_function(function, _alternatives(pattern))
    instance = ", self" if function.__code__.co_varnames[:1] == ("self",) else ""
    guard = f"({guard}) or stepped_aside({path!r}, {otherwise!r})" if otherwise else guard
    template = f"if not skipped.steps_aside({path!r}{instance}) and ({guard}) and note_run(): {fused}\nelse: ..."
    confirmation = Skipped(module.__name__.partition(".")[0], *also_skips, function=skipped)
    note_run = _run_noter((module.__name__, path, template))
    helpers = {**helpers, "skipped": confirmation, "stepped_aside": stepped_aside, "note_run": note_run}
    return rewrite(module, path, pattern=pattern, fingerprint=fingerprint, template=template, helpers=helpers)


def _run_noter(site: object) -> Callable[[], bool]:
    def note_run() -> bool:
        has_run.add(site)
        return True

    note_run._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return note_run


def _require_well_formed(
    function: FunctionType, patterns: Sequence[str], guard: str, fused: str, helpers: Mapping[str, object]
) -> None:
    """A mistake would otherwise show only in the model's forward."""
    ours = [ast.parse(f"({guard})", "<guard>"), ast.parse(fused, "<fused>")]
    names = [node for tree in ours for node in ast.walk(tree) if isinstance(node, ast.Name)]
    code = _source.stock_code(function)
    known = {*helpers, *code.co_varnames, *code.co_cellvars, *code.co_freevars, *function.__globals__, *vars(builtins)}
    known.update(re.findall(r"\w+", " ".join(patterns)))
    known.update(name.id for name in names if isinstance(name.ctx, ast.Store) and not name.id.isupper())
    if unknown := {name.id for name in names} - known:
        raise NameError(f"{min(unknown)} is not in the helpers, in the pattern or in {function.__qualname__}")


def _as_function(function: FunctionType, patterns: Sequence[str]) -> FunctionType:
    """The matched statements alone, with the function's variables as their parameters."""
    code, path = _source.stock_code(function), function.__qualname__
    variables = frozenset((*code.co_varnames, *code.co_cellvars))
    part = FunctionType(
        _matched_code(_source.definition(function), tuple(patterns), path, variables), function.__globals__
    )
    part.__qualname__ = path
    return part


@functools.lru_cache(maxsize=512)
def _matched_code(stock: ast.FunctionDef, patterns: Sequence[str], path: str, variables: Collection[str]) -> CodeType:
    match, tree = _match(stock, patterns, path), ast.parse(f"def skipped({', '.join(variables)}): ...")
    tree.body[0].body = match.block[match.span]  # type: ignore[attr-defined]
    return next(_source.code_objects(compile(tree, "<skipped>", "exec")))


def _running(function: FunctionType) -> list[Splice]:
    return _in_place.get((function, id(function.__code__)), [])


def _install(function: FunctionType, splices: list[Splice]) -> None:
    code = _source.swapped[function] = _source.stock_code(function)
    if splices:
        code = _spliced(function, code, splices)
        _in_place[function, id(code)] = splices
    function.__code__ = code


def _spliced(function: FunctionType, stock: CodeType, splices: Sequence[Splice]) -> CodeType:
    """Its file is upstream's, with the spliced text after it.

    The code starts where upstream's does, so `inspect.getsource` gives the text from which other libraries rewrite it.
    Its statements lie in the spliced text, so tracebacks and debuggers show what runs.
    """
    key = (function, stock, *((*each.patterns, each.template, *each.names.items()) for each in splices))
    if key not in _built:
        # A statement ends upstream's last block.
        above, source = [*linecache.getlines(stock.co_filename, function.__globals__), "pass\n"], _text(splices)
        _built[key] = [*above, *io.StringIO(f"{source}\n")], _compile(source, function, stock, len(above))
    lines, code = _built[key]
    # With no time stamp the entry never expires.
    linecache.cache[code.co_filename] = (len(lines), None, lines, code.co_filename)
    return code


def _text(splices: Sequence[Splice]) -> str:
    tree = pickle.loads(pickle.dumps(splices[0].stock))  # a deep copy, at a tenth of the cost
    path = splices[0].function.__qualname__
    # All are matched in the stock code, and applied from the end, so that none moves or feeds another.
    # Two patches may both need one splice.
    distinct = {(*each.patterns, each.template, *each.names.values()): each for each in splices if each.template}
    matches = [(_match(tree, each.patterns, path), each) for each in distinct.values()]
    replaced = [statement for match, _ in matches for statement in match.block[match.span]]
    if len(set(replaced)) < len(replaced):
        raise Unavailable(f"two patches want the same statements of {path}")
    for match, each in sorted(matches, key=lambda pair: (pair[0].span.start, pair[0].span.stop), reverse=True):
        ours = _pattern.parse(each.template, match.variables | each.names)
        match.block[match.span] = _pattern.filled(ours, match.block[match.span])
    reroutes = [each.names for each in splices if not each.template]
    for call in _pattern.calls(tree) if reroutes else ():
        callee = _pattern.callee(call)
        if not any(callee in names for names in reroutes):
            continue
        *earlier, last = [ast.Name(names[callee], ast.Load()) for names in reroutes if callee in names]
        for helper in earlier:
            call.func = ast.Call(ast.Name("_accel_partial", ast.Load()), [helper, call.func], [])
        call.func, call.args = last, [call.func, *call.args]
    return ast.unparse(tree)


def _match(tree: ast.FunctionDef, patterns: Sequence[str], path: str) -> _pattern.Match:
    first = len(tree.body) - len(_source.statements(tree))
    if not patterns or list(patterns) == [_START]:
        return _pattern.Match(tree.body, slice(first, first if patterns else len(tree.body)), {})
    matches = [match for pattern in patterns for match in _pattern.find(tree, pattern)]
    if len(matches) != 1:
        start = patterns[0].strip().splitlines()[0]
        raise Unavailable(f"{path} has the statements to fuse {len(matches)} times, not once. They start `{start}`")
    return matches[0]


def _compile(source: str, function: FunctionType, stock: CodeType, lines_above: int) -> CodeType:
    filename = f"{_source.SPLICED}{function.__globals__['__name__']}.{function.__qualname__}>"
    tree = ast.increment_lineno(ast.parse(source), lines_above)
    tree.body[0].lineno = stock.co_firstlineno
    if owner := function.__qualname__.split(".")[-2:-1]:  # a method needs its class, for super() and __names
        frame = ast.parse(f"class {owner[0]}: ...")
        frame.body[0].body, tree = tree.body, frame  # type: ignore[attr-defined]
    codes = _source.code_objects(compile(tree, filename, "exec", dont_inherit=True))
    code = next(code for code in codes if code.co_name == stock.co_name)  # annotations have code too, from 3.14
    if code.co_freevars != stock.co_freevars:
        raise Unavailable(f"{function.__qualname__} uses an enclosing scope, which a splice cannot keep")
    return code
