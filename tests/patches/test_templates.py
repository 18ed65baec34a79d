"""Spliced code stays readable: a statement to a line, and one statement in place of what is fused."""

import ast
import importlib
import importlib.util
import textwrap
from pathlib import Path

import pytest

import accel
from accel._models._families import FAMILIES
from accel._splicing import _patching

VLLM_MODELS = [f"vllm.model_executor.models.{name}" for name in ("qwen3_vl", "qwen3_vl_moe")]


def assert_readable(package):
    accel.patch_all(fused_loss=True, mixed_batches=True, compact=True, strict=True)
    splices = [each for entry in _patching._applied.values() for each in entry.splices]
    assert any(each.template and each.module.__name__.startswith(package) for each in splices)
    assert [text for each in splices for text in (each.template, *each.patterns) if ";" in text] == []
    guarded = [each.template for each in splices if "skipped" in each.names]
    assert [text for text in guarded if len(ast.parse(textwrap.dedent(text)).body[0].body) != 1] == []


def test_the_splices_in_transformers():
    for family in FAMILIES:
        if importlib.util.find_spec(f"transformers.models.{family.model_type}"):
            importlib.import_module(family.module)
    assert_readable("transformers")


@pytest.mark.rig("vllm")
def test_the_splices_in_vllm():
    for module in VLLM_MODELS:
        importlib.import_module(module)
    assert_readable("vllm")


def test_those_that_only_other_releases_need():
    """They are not in force here, so this reads the source."""
    texts = []
    for file in Path(accel.__file__).with_name("patches").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            is_argument = isinstance(node, ast.keyword) and node.arg in ("pattern", "fused", "template")
            if is_argument or isinstance(node, ast.Assign):
                texts.append(ast.unparse(node.value))
    assert any("unique_consecutive" in text for text in texts)
    assert [text for text in texts if ";" in text] == []
