"""The three ways to change an upstream function. Each returns its undo, and raises `Unavailable` if it does not fit."""

import ast
import builtins
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType

from accel._context import current
from accel._guards import _source
from accel._guards._code import Name, SkippedCode
from accel._registry._changes import Change, Journal
from accel._registry._kernel import name_of
from accel._report._record import note_refusal, note_run
from accel._report._refusal import Refusal
from accel._splicing import _pattern
from accel._splicing._splice import PARTIAL, Splice, add, find_once
from accel._support._log import Unavailable

Pattern = str | Sequence[str]
_users: dict[tuple[str, str], list[object]] = {}  # of each helper's name in a module


def splice(
    module: ModuleType,
    path: str,
    *,
    pattern: Pattern = (),
    fingerprint: Collection[str] = (),
    also_skips: Sequence[Name] = (),
    guard: str = "",
    otherwise: str = "",
    refuses: str = "",
    fused: str,
    helpers: Mapping[str, object],
    optional: bool = False,
) -> Change:
    """Makes a function run a fused statement in place of some of its own statements, whenever that is safe.

    The original statements stay in the function. They run if any code that the fusion would skip has been replaced, if
    `guard` is false, or if `refuses` gives a refusal.

    Args:
        module: The module that defines the function.
        path: The name of the function in that module, such as `"Qwen3MLP.forward"`.
        pattern: The source of the whole statements to replace, or a list of alternatives. There must be exactly one
            match. A name in capitals matches one variable, never a longer expression, and the other strings may use
            that name. Without a pattern, the whole body is replaced.
        fingerprint: The known versions of the function. If any are given, the function must be one of them, and
            everything that it calls is checked for replacements, not only what the statements call.
        also_skips: Further functions to check for replacements, each as `(owner, name)`. List those that the statements
            look up at run time.
        guard: An expression in the variables of the function, which says whether the fusion applies to this call.
        otherwise: The reason that the status shows if `guard` is false. Without it, no fallback is listed.
        refuses: An expression that is evaluated after `guard`. It gives None, or a `Refusal` for the status to list.
        fused: One statement that has the same effect as the replaced statements. Keep its logic in a helper.
        helpers: The values of the names that these strings use, apart from the names of the function itself.
        optional: Whether to do nothing, instead of raising, if the function lacks the statements.

    Returns:
        A callable that undoes the change.

    Raises:
        Unavailable: If the function is missing, replaced or of an unknown version, or the pattern does not match
            exactly once.
        NameError: If one of the strings uses an undefined name.
    """
    if optional and not contains(module, path, pattern):
        return Change()
    function, patterns = _source.locate(module, path), alternatives(pattern)
    skipped = function if fingerprint else _as_function(function, patterns)
    instance = "self" if function.__code__.co_varnames[:1] == ("self",) else ""
    checks = [f"skipped.why_not_stock({instance})"]
    checks += [f"site.unless(({guard}))"] if guard else []
    checks += [f"({refuses})"] if refuses else []
    template = f"if site.runs({' or '.join(checks)}): {fused}\nelse: ..."
    ours = {
        "skipped": SkippedCode(module.__name__.partition(".")[0], *also_skips, function=skipped),
        "site": _Site(current(Journal) or Journal(path, module.__name__), path, otherwise),
    }
    return _wrap(module, path, patterns, fingerprint, template, {**helpers, **ours}, is_guarded=True)


class _Site:
    """Tells the record what a splice does at each call, under the name of its patch."""

    def __init__(self, journal: Journal, path: str, otherwise: str) -> None:
        self.patch, self.module = journal.patch, journal.module
        self.otherwise = Refusal("unsupported", path, otherwise and f"fell back: {otherwise}")

    def unless(self, holds: object) -> Refusal | None:
        return None if holds else self.otherwise

    def runs(self, refusal: Refusal | None) -> bool:
        if refusal is None:
            note_run(self.patch, self.module)
            return True
        if not isinstance(refusal, Refusal):
            raise TypeError(f"accel: in the patch {self.patch}, `refuses` gave {refusal!r}, not None or a Refusal")
        if refusal.predicate:
            note_refusal(self.patch, refusal)
        return False


def rewrite(
    module: ModuleType,
    path: str,
    *,
    pattern: Pattern = (),
    fingerprint: Collection[str] = (),
    template: str,
    helpers: Mapping[str, object],
    optional: bool = False,
) -> Change:
    """Adds code before, after or around some statements of a function. The original statements still run.

    Args:
        module: The module that defines the function.
        path: The name of the function in that module.
        pattern: The statements, as for `splice`. They may equal or contain the statements that other splices match.
        fingerprint: The known versions of the function. If any are given, the function must be one of them.
        template: The new code, with `...` where the original statements go, as in `"with timed(): ..."`.
        helpers: The values of the names that the template uses, apart from the names of the function itself.
        optional: Whether to do nothing, instead of raising, if the function lacks the statements.

    Returns:
        A callable that undoes the change.

    Raises:
        Unavailable: If the function is missing, replaced or of an unknown version, or the pattern does not match
            exactly once.
        NameError: If the template uses an undefined name.
        ValueError: If the template does not have exactly one `...`.
    """
    if optional and not contains(module, path, pattern):
        return Change()
    return _wrap(module, path, alternatives(pattern), fingerprint, template, helpers, is_guarded=False)


def reroute(
    module: ModuleType, path: str, helpers: Mapping[str, Callable[..., object]], *, optional: bool = False
) -> Change:
    """Redirects calls inside a function, so that each `callee(*args)` becomes `helper(callee, *args)`.

    Calls in the statements that other splices add are redirected too. If several patches reroute the same call, the
    `callee` that one helper receives may lead to the next helper.

    Args:
        module: The module that defines the function.
        path: The name of the function in that module.
        helpers: The helper for each callee, keyed as the source spells the callee, such as `"self.norm"`. For a call
            that has only keyword arguments, write `"self.model(**)"`.
        optional: Whether to do nothing, instead of raising, if the function has none of the calls.

    Returns:
        A callable that undoes the change.

    Raises:
        Unavailable: If the function is missing or replaced, or has none of the calls.
    """
    function = _source.locate(module, path)
    stock = _source.definition(function)
    if _pattern.callees(stock).isdisjoint(helpers):
        if optional:
            return Change()
        raise Unavailable(Refusal("replaced", path, f"calls none of {', '.join(helpers)}"))
    vars(module)[PARTIAL] = functools.partial
    names = {}
    for callee, helper in helpers.items():
        origin = helper.func if isinstance(helper, functools.partial) else helper
        names[callee] = _place(module, name_of(origin).strip("_<>"), helper, origin)
    return add(Splice(module, function, stock, (), "", names))


def contains(module: ModuleType, path: str, pattern: Pattern) -> bool:
    """Whether the stock function at `path` has the statements."""
    stock = _source.definition(_source.locate(module, path))
    return any(_pattern.occurs(stock, each) for each in alternatives(pattern))


def alternatives(pattern: Pattern) -> tuple[str, ...]:
    return (pattern,) if isinstance(pattern, str) else tuple(pattern)


def _wrap(
    module: ModuleType,
    path: str,
    patterns: tuple[str, ...],
    fingerprint: Collection[str],
    template: str,
    helpers: Mapping[str, object],
    is_guarded: bool,
) -> Splice:
    function = _source.recognise(module, path, fingerprint) if fingerprint else _source.locate(module, path)
    _require_well_formed(function, patterns, template, helpers)
    names = {name: _place(module, name, helper, (path, *patterns, template)) for name, helper in helpers.items()}
    return add(Splice(module, function, _source.definition(function), patterns, template, names, is_guarded))


def _place(module: ModuleType, name: str, helper: object, user: object) -> str:
    """Makes the helper a global of the module, under a name that no other `user` has there."""
    users = _users.setdefault((module.__name__, name), [])
    if user not in users:
        users.append(user)
    placed = f"_accel_{name}_{number}" if (number := users.index(user)) else f"_accel_{name}"
    vars(module)[placed] = helper
    return placed


def _require_well_formed(
    function: FunctionType, patterns: tuple[str, ...], template: str, helpers: Mapping[str, object]
) -> None:
    """A mistake would otherwise show only in the model's forward."""
    wanted = _global_names(_source.stock_code(function), patterns, template)
    scopes = helpers, function.__globals__, vars(builtins)
    if unknown := [name for name in wanted if not any(name in scope for scope in scopes)]:
        raise NameError(f"{min(unknown)} is not in the helpers, in the pattern or in {function.__qualname__}")


@functools.lru_cache(maxsize=1024)
def _global_names(stock: CodeType, patterns: tuple[str, ...], template: str) -> frozenset[str]:
    """Those that the template uses, and that neither it, the patterns nor the function bind."""
    names = [node for tree in _pattern.parse(template) for node in ast.walk(tree) if isinstance(node, ast.Name)]
    known = set(re.findall(r"\w+", " ".join(patterns)))
    for code in (stock, *_source.code_objects(stock)):  # the statements may be in a function that this one defines
        known.update(code.co_varnames, code.co_cellvars, code.co_freevars)
    known.update(name.id for name in names if isinstance(name.ctx, ast.Store) and not name.id.isupper())
    return frozenset(name.id for name in names) - known


def _as_function(function: FunctionType, patterns: tuple[str, ...]) -> FunctionType:
    """The matched statements alone, with the function's variables as their parameters."""
    code, path = _source.stock_code(function), function.__qualname__
    variables = frozenset((*code.co_varnames, *code.co_cellvars))
    part = FunctionType(_matched_code(_source.definition(function), patterns, path, variables), function.__globals__)
    part.__qualname__ = path
    return part


@functools.lru_cache(maxsize=512)
def _matched_code(stock: ast.FunctionDef, patterns: Sequence[str], path: str, variables: Collection[str]) -> CodeType:
    tree = ast.parse(f"def skipped({', '.join(variables)}): ...")
    tree.body[0].body = find_once(stock, patterns, path).statements  # type: ignore[attr-defined]
    return next(_source.code_objects(compile(tree, "<skipped>", "exec")))
