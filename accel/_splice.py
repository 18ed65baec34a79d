"""The guarded splice: `if guard: <fused> else: <the host's statements>`, swapped in as a function's code.

The function object stays the host's, with its signature and decorators, so models that already exist
are reached, and no class or module attribute changes.
"""

import ast
import difflib
import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType

from torch.compiler import is_dynamo_compiling

from accel import _pattern, _source
from accel._log import Unavailable, describe, note_fallback


@dataclass(frozen=True)
class Splice:
    """A splice in place. Calling it undoes it."""

    module: ModuleType
    function: FunctionType
    stock: CodeType
    spliced: CodeType
    diff: str

    def __call__(self) -> None:
        # The helpers stay in the module, since another thread may be in the middle of the spliced code.
        if self.function.__code__ is self.spliced:
            self.function.__code__ = self.stock

    def displaced(self) -> str | None:
        """Why the spliced code no longer runs, if something has replaced it since."""
        path = self.function.__qualname__
        try:
            current = _source.locate(self.module, path)
        except Unavailable as error:
            return describe(error)
        return None if current.__code__ is self.spliced else f"{path} has been replaced or reloaded"


def splice(
    module: ModuleType,
    path: str,
    *,
    pattern: str = "",
    fingerprint: str = "",
    guard: str,
    fused: str,
    otherwise: str,
    helpers: Mapping[str, object],
) -> Splice:
    """Run `fused` while `guard` holds, in place of statements of the function at `path`.

    The statements are the one match of `pattern`, or else the whole body, known by its `fingerprint`.
    `guard` and `fused` may use the pattern's placeholders and the `helpers`, whose names are shared by
    all splices in a module. `otherwise` is what `status()` says once the guard has failed.
    """
    function = _source.locate(module, path) if pattern else _source.recognise(module, path, fingerprint)
    tree = _source.definition(function)
    before = ast.unparse(tree)
    if pattern:
        matches = _pattern.find(tree, pattern)
        if len(matches) != 1:
            raise Unavailable(f"{path} has the statements to fuse {len(matches)} times, not once")
        match = matches[0]
    else:
        match = _pattern.Match(tree.body, slice(len(tree.body) - len(_source.statements(tree)), None), {})

    helpers = {**helpers, "stepped_aside": _stepped_aside}
    names = match.variables | {name: f"_accel_{name}" for name in helpers}
    (branch,) = _pattern.parse(f"if {guard}: ...\nelse: stepped_aside({path!r}, {otherwise!r})", names)
    assert isinstance(branch, ast.If)
    branch.body = _pattern.parse(fused, names)
    branch.orelse += match.block[match.span]
    match.block[match.span] = [branch]

    after, filename = ast.unparse(tree), f"<accel {module.__name__}.{path}>"
    code = _compile(after, filename, function.__code__)
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), f"{module.__name__}.{path}", filename, lineterm=""
    )
    result = Splice(module, function, function.__code__, code, "\n".join(lines))
    vars(module).update({names[name]: helper for name, helper in helpers.items()})
    function.__code__ = code
    return result


def _compile(source: str, filename: str, stock: CodeType) -> CodeType:
    if stock.co_freevars:
        raise Unavailable(f"{stock.co_name} uses super() or an enclosing scope, which a splice cannot keep")
    codes = _source.code_objects(compile(source, filename, "exec", dont_inherit=True))
    code = next(code for code in codes if code.co_name == stock.co_name)  # annotations have code too, from 3.14
    # With no time stamp the entry never expires, so tracebacks and debuggers show the spliced text.
    linecache.cache[filename] = (len(source), None, f"{source}\n".splitlines(keepends=True), filename)
    return code.replace(co_qualname=stock.co_qualname) if hasattr(stock, "co_qualname") else code


def _stepped_aside(path: str, reason: str) -> None:
    if not is_dynamo_compiling():
        note_fallback(path, "", reason)
