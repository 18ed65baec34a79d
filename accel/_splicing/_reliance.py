"""Confirm the few things that a patch relies on in a long function, so that an edit elsewhere in it does no harm.

Each function raises `Unavailable` if the stock code does not fit. A pattern may also be one expression.
"""

import ast
from types import FunctionType, ModuleType

from accel._guards import _source
from accel._report._refusal import Refusal
from accel._splicing import _pattern
from accel._splicing._verbs import Pattern, alternatives
from accel._support._log import Unavailable


def require_statements(module: ModuleType, path: str, *patterns: Pattern) -> FunctionType:
    """The function at `path` has each of the patterns, or one of a pattern's alternatives."""
    function = _source.locate(module, path)
    for options in map(alternatives, patterns):
        if not any(_pattern.nodes(_source.definition(function), each) for each in options):
            start = options[0].strip().splitlines()[0]
            raise Unavailable(Refusal("replaced", path, f"lacks the statements that start with `{start}`"))
    return function


def require_confined(module: ModuleType, path: str, value: str, *patterns: str) -> FunctionType:
    """The function uses the variable or expression only within the patterns. For what a splice sets in part, or not."""
    function = _source.locate(module, path)
    stock = _source.definition(function)
    known = {inner for each in patterns for node in _pattern.nodes(stock, each) for inner in ast.walk(node)}
    changed = [node.target for node in ast.walk(stock) if isinstance(node, ast.AugAssign)]
    deleted = [target for node in ast.walk(stock) if isinstance(node, ast.Delete) for target in node.targets]
    uses = [*_pattern.nodes(stock, value), *(node for node in changed + deleted if ast.unparse(node) == value)]
    if new := [getattr(node, "lineno", 0) for node in uses if node not in known]:
        raise Unavailable(
            Refusal("replaced", path, f"uses {value} in a way that accel does not know, in line {min(new)}")
        )
    return function


def require_no_effects(module: ModuleType, path: str) -> FunctionType:
    """The method neither assigns to a part of `self` nor calls one for its effect. A probe sees only its results."""
    function = _source.locate(module, path)
    for node in ast.walk(_source.definition(function)):
        if not isinstance(node, ast.Expr | ast.Attribute | ast.Subscript) or _root(node) != "self":
            continue
        if isinstance(node, ast.Expr) or not isinstance(node.ctx, ast.Load):
            raise Unavailable(Refusal("replaced", path, f"may change the state of self, in line {node.lineno}"))
    return function


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Expr | ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")
