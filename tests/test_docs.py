"""Every snippet in the docs runs or parses, and every link leads somewhere."""

import importlib
import re

import pytest
import yaml

from helpers import TESTS, each_op
from snippets import parse_shell, run_snippets, snippets, with_its_rig

DOCS = TESTS.parent / "docs"
PAGES = [*sorted(TESTS.parent.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", list(map(with_its_rig, PAGES)))
def test_python_runs(page, tmp_path):
    run_snippets(page, tmp_path)


@each_page
def test_the_rest_parses(page):
    parsers = {"sh": parse_shell, "yaml": yaml.safe_load, "toml": pytest.importorskip("tomllib").loads}
    for language, code in snippets(page):
        if language not in ("python", "text"):
            parsers[language](code)


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "module", ["", ".ops", ".flops", ".batching", ".parallel", ".reuse", ".speculation", ".plugin", ".ops.layouts"]
)
def test_the_reference_lists_each_public_name(module):
    section = (DOCS / "reference.md").read_text().split(f"\n## accel{module}\n")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
    assert sorted(listed) == sorted(importlib.import_module(f"accel{module}").__all__)


@each_op
def test_the_table_of_ops(op):
    groups = [op.name], op.parameters, op.outputs, op.differentiable, op.differentiable and op.least_saved
    row = "| " + " | ".join(f"`{', '.join(names)}`" if names else "none" for names in groups) + " |"
    assert row in (DOCS / "backends.md").read_text().splitlines(), row
