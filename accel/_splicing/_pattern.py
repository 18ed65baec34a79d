"""Match a run of statements against a pattern: an UPPER_CASE name is one variable, and `...` is any block.

`__` is any expression. The order of a call's keywords does not count, nor does the annotation of an assignment.
"""

import ast
import functools
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Match:
    block: list[ast.stmt]
    statements: list[ast.stmt]
    variables: dict[str, str]


def parse(text: str, renamed: Mapping[str, str] | None = None) -> list[ast.stmt]:
    tree = ast.parse(textwrap.dedent(text))
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and renamed:
            node.id = renamed.get(node.id, node.id)
    return tree.body


def filled(template: list[ast.stmt], statements: list[ast.stmt]) -> list[ast.stmt]:
    """The template, with `statements` in place of its `...`."""
    tree = ast.Module(template, [])
    gaps = [(block, i) for block in _blocks(tree) for i, node in enumerate(block) if _is_gap(node)]
    if len(gaps) != 1:
        raise ValueError(f"a template needs one `...` for the original statements, but this one has {len(gaps)}")
    block, index = gaps[0]
    block[index : index + 1] = statements
    return tree.body


def _is_gap(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.value.value is ...


def find(function: ast.FunctionDef, pattern: str) -> list[Match]:
    wanted = parse(pattern)
    matches = []
    for block in _blocks(function):
        for start in range(len(block)):
            statements, variables = block[start : start + len(wanted)], dict[str, str]()
            if _same(wanted, statements, variables):
                matches.append(Match(block, statements, variables))
    return matches


def nodes(function: ast.FunctionDef, pattern: str) -> list[ast.AST]:
    """All that matches. One expression matches wherever it stands, and `{key: value}` in any dict."""
    first, *rest = parse(pattern)
    if rest or not isinstance(first, ast.Expr):
        return [statement for match in find(function, pattern) for statement in match.statements]
    if isinstance(first.value, ast.Dict):
        dicts = [node for node in ast.walk(function) if isinstance(node, ast.Dict)]
        entries = [entry for each in dicts for entry in zip(each.keys, each.values, strict=True)]
        return [value for key, value in entries if _same([*first.value.keys, *first.value.values], [key, value], {})]
    return [node for node in ast.walk(function) if _same(first.value, node, {})]


@functools.lru_cache(maxsize=256)
def occurs(function: ast.FunctionDef, pattern: str) -> bool:
    """For a tree that no longer changes."""
    return bool(find(function, pattern))


def calls(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def callee(call: ast.Call) -> str:
    """As in `self.norm`, or `self.model(**)` if all arguments are keywords, which a helper has to expect."""
    return dotted(call.func) + ("" if call.args else "(**)")


@functools.lru_cache(maxsize=256)
def callees(function: ast.FunctionDef) -> frozenset[str]:
    """For a tree that no longer changes."""
    return frozenset(map(callee, calls(function)))


def dotted(node: ast.expr) -> str:
    return f"{dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        if block := getattr(tree, name, None):
            if isinstance(block[0], ast.stmt):
                yield block
            for child in block:
                yield from _blocks(child)


def _parts(call: ast.Call) -> list[object]:
    return [call.func, call.args, sorted(call.keywords, key=lambda keyword: keyword.arg or "")]


def _same(wanted: Any, found: Any, variables: dict[str, str]) -> bool:
    if isinstance(wanted, ast.Name) and wanted.id == "__":
        return True
    if isinstance(wanted, ast.Assign) and isinstance(found, ast.AnnAssign):
        return _same([*wanted.targets, wanted.value], [found.target, found.value], variables)
    if type(wanted) is not type(found):
        return False
    if isinstance(wanted, ast.Call):
        return _same(_parts(wanted), _parts(found), variables)
    if isinstance(wanted, list):
        if len(wanted) == 1 and _is_gap(wanted[0]):
            return True
        return len(wanted) == len(found) and all(_same(*pair, variables) for pair in zip(wanted, found, strict=True))
    if isinstance(wanted, ast.Name) and wanted.id.isupper():
        # Two placeholders never share a variable: the first statement could then feed the second.
        variables.setdefault(wanted.id, found.id)
        return variables[wanted.id] == found.id and len(set(variables.values())) == len(variables)
    if isinstance(wanted, ast.AST):
        return all(_same(value, getattr(found, name), variables) for name, value in ast.iter_fields(wanted))
    return bool(wanted == found)
