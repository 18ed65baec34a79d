"""The splice: a few statements of an upstream function are wrapped in ours, and swapped in as its code.

The function object stays upstream's, with its signature and decorators, so models that already exist are reached.
The result depends on which splices are in a function, and not on the order in which they came.

The helpers that the new code calls are added to the function's module as `_accel_*` globals, and stay after an undo.
"""

import ast
import difflib
import io
import linecache
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from types import CodeType, FunctionType, ModuleType

from accel._guards import _source
from accel._registry._changes import Change, add_to_journal
from accel._report._refusal import Refusal, refusal_in
from accel._splicing import _pattern
from accel._support._log import Unavailable

PARTIAL = "_accel_partial"  # `functools.partial`, in a module with a rerouted call
# By function and code, so that the one assignment of `__code__` is all that changes what is in place.
_in_place: dict[tuple[FunctionType, int], list["Splice"]] = {}
_built: dict[tuple[object, ...], tuple[list[str], CodeType]] = {}  # so that a change of options compiles nothing twice


@dataclass(frozen=True, eq=False)
class Splice(Change):
    """A splice in place. Calling it undoes it, and leaves any others in the same function."""

    module: ModuleType
    function: FunctionType
    stock: ast.FunctionDef
    patterns: tuple[str, ...]
    template: str
    """Empty if no statement is replaced, and the calls to `names` are rerouted."""
    names: dict[str, str]
    """What the helpers are called in the module."""
    is_guarded: bool = False
    """Whether the statements may be skipped."""

    def __call__(self) -> None:
        # The helpers stay in the module, since another thread may be in the middle of the spliced code.
        if self in (splices := _running(self.function)):
            _install(self.function, [other for other in splices if other is not self])

    def displaced(self) -> Refusal | None:
        path = self.function.__qualname__
        try:
            current = _source.locate(self.module, path)
        except _source.Superseded:  # so it is idle, and the patch's other changes stay in force
            return None
        except Unavailable as error:
            return refusal_in(error, path)
        return None if self in _running(current) else Refusal("replaced", path, "has been replaced or reloaded")

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for splices that do the same, as when two patches need one."""
        return self.template, self.patterns, *self.names.items()

    @property
    def diff(self) -> str:
        """Of the whole function, with all its splices."""
        before, after = ast.unparse(self.stock).splitlines(), _text(_running(self.function)).splitlines()
        name = f"{self.module.__name__}.{self.function.__qualname__}"
        return "\n".join(difflib.unified_diff(before, after, name, self.function.__code__.co_filename, lineterm=""))


def add(new: Splice) -> Splice:
    add_to_journal(new)
    _install(new.function, [*_running(new.function), new])
    return new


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
    key = (function, stock, *(each.identity for each in splices))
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
    distinct = {each.identity: each for each in splices}
    ordered = [distinct[identity] for identity in sorted(distinct)]
    _wrap_statements(tree, [each for each in ordered if each.template])
    _reroute_calls(tree, [each.names for each in ordered if not each.template])
    return ast.unparse(tree)


def _wrap_statements(tree: ast.FunctionDef, splices: Sequence[Splice]) -> None:
    """All are matched in the stock code, so that none feeds another. A rewrite may enclose other splices."""
    matches = [(find_once(tree, each.patterns, each.function.__qualname__), each) for each in splices]
    matches.sort(key=lambda pair: (len(pair[0].statements), not pair[1].is_guarded))  # from the inside out
    for (inner, _), (outer, each) in combinations(matches, 2):
        shared = set(inner.statements) & set(outer.statements)
        if shared and (each.is_guarded or len(shared) < len(inner.statements)):
            raise Unavailable(
                Refusal("unsupported", each.function.__qualname__, "has statements that two patches try to replace")
            )
    # What stands for each of stock's statements so far. The first of a match stands for them all.
    standing = {statement: [statement] for match, _ in matches for statement in match.statements}
    for match, each in matches:
        enclosed = [new for statement in match.statements for new in standing[statement]]
        ours = _pattern.filled(_pattern.parse(each.template, match.variables | each.names), enclosed)
        standing.update({statement: [] for statement in match.statements})
        standing[match.statements[0]] = ours
    for block in {id(match.block): match.block for match, _ in matches}.values():
        block[:] = [new for statement in block for new in standing.get(statement, [statement])]


def _reroute_calls(tree: ast.FunctionDef, reroutes: Sequence[dict[str, str]]) -> None:
    for call in _pattern.calls(tree) if reroutes else ():
        callee = _pattern.callee(call)
        if helpers := [ast.Name(names[callee], ast.Load()) for names in reroutes if callee in names]:
            for helper in helpers[:-1]:
                call.func = ast.Call(ast.Name(PARTIAL, ast.Load()), [helper, call.func], [])
            call.func, call.args = helpers[-1], [call.func, *call.args]


def find_once(tree: ast.FunctionDef, patterns: Sequence[str], path: str) -> _pattern.Match:
    """Without patterns, the whole body."""
    if not patterns:
        return _pattern.Match(tree.body, _source.statements(tree), {})
    matches = [match for pattern in patterns for match in _pattern.find(tree, pattern)]
    if len(matches) != 1:
        start = patterns[0].strip().splitlines()[0]
        count = f"has {len(matches)} matches instead of one for the statements to fuse, which start with `{start}`"
        raise Unavailable(Refusal("replaced", path, count))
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
        predicate = "uses variables of an enclosing function, so accel cannot patch it"
        raise Unavailable(Refusal("unsupported", function.__qualname__, predicate))
    return code
