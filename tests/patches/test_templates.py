"""Logic belongs in typed Python, so a string for a splice holds one call of a helper and no branch."""

import ast
import importlib
import importlib.util
import re
import textwrap
from pathlib import Path

import pytest

import accel
from accel._models._families import FAMILIES
from accel._splicing import _patching

BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Compare, ast.For, ast.While, ast.comprehension, ast.Lambda, ast.Try)
STRINGS = ("guard", "refuses", "fused", "template")


def faults(text, helpers):
    text = re.sub(r"^if (\w+\(\)): break$", r"\1", text, flags=re.MULTILINE)  # no helper can leave a loop
    if guarded := re.fullmatch(r"if \w+ := (.*?\)): (.*)\n(else: )?\.\.\.", text):  # where a splice cannot serve
        return any(faults(part, helpers) for part in guarded.groups()[:2])
    nodes = list(ast.walk(ast.parse(textwrap.dedent(text))))
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).partition(".")[0] in helpers]
    return ";" in text or len(calls) > 1 or any(isinstance(node, BRANCHES) for node in nodes)


def strings_of(splice):
    if not splice.is_guarded:
        return [splice.template]
    (branch,) = ast.parse(splice.template).body
    (checks,) = branch.test.args
    given = checks.values[1:] if isinstance(checks, ast.BoolOp) else []
    assert len(branch.body) == 1
    return [f"({ast.unparse(each)})" for each in given] + [ast.unparse(branch.body[0])]


def assert_plain(package):
    accel.patch_all(fused_loss=True, mixed_batches=True, compact=True, reuse=True, uint8_pixels=True, strict=True)
    splices = [each for patch in _patching.applied() for each in _patching._splices_of(patch) if each.template]
    assert any(each.module.__name__.startswith(package) for each in splices)
    assert [text for each in splices for text in strings_of(each) if faults(text, each.names.keys() - {"site"})] == []


def test_the_splices_in_transformers():
    for family in FAMILIES:
        if importlib.util.find_spec(f"transformers.models.{family.model_type}"):
            importlib.import_module(family.module)
    assert_plain("transformers")


@pytest.mark.rig("vllm")
def test_the_splices_in_vllm():
    for name in ("qwen3_vl", "qwen3_vl_moe"):
        importlib.import_module(f"vllm.model_executor.models.{name}")
    assert_plain("vllm")


def test_those_that_only_other_libraries_and_releases_need():
    """They are not in force here, so this reads the source."""
    found = []
    for file in Path(accel.__file__).with_name("patches").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(node, ast.Call)):
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            helpers = [key.value for key in getattr(given.get("helpers"), "keys", []) if key]
            for name in given.keys() & STRINGS:
                if isinstance(given[name], ast.Constant):
                    found.append((f"({given[name].value})" if name in STRINGS[:2] else given[name].value, helpers))
    assert any("transposed_experts" in text for text, _ in found)
    assert [text for text, helpers in found if faults(text, helpers)] == []
