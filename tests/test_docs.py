"""Every snippet in the docs runs or parses, and every link leads somewhere."""

import importlib
import re

import pytest
import yaml

from accel._report._refusal import CAUSES
from helpers import TESTS, each_op
from snippets import parse_shell, run_snippets, snippets, with_its_rig

DOCS = TESTS.parent / "docs"
PAGES = [*sorted(TESTS.parent.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")


@pytest.mark.parametrize("page", list(map(with_its_rig, PAGES)))
def test_python_runs(page, tmp_path):
    run_snippets(page, tmp_path)


@each_page
def test_the_rest_parses(page):
    parsers = {"sh": parse_shell, "yaml": yaml.safe_load, "toml": pytest.importorskip("tomllib").loads}
    for language, code in snippets(page):
        if language not in ("python", "text", "{toctree}", "{eval-rst}"):  # Sphinx checks the last two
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
def test_the_reference_documents_each_public_name(module):
    pages = (DOCS / "reference/api.md").read_text() + (DOCS / "internals/plugin-api.md").read_text()
    section = pages.split(f"\n## accel{module}\n")[1].split("\n#")[0]
    assert f".. automodule:: accel{module}\n" in section
    assert set(re.findall(r"`(\w+)`", section)) == set(importlib.import_module(f"accel{module}").__all__)


def test_troubleshooting_has_a_section_for_each_cause():
    causes = (DOCS / "start/troubleshooting.md").read_text().split("\n## Causes\n")[1].split("\n## ")[0]
    assert re.findall(r"^### (.*)", causes, re.MULTILINE) == list(CAUSES)


@each_op
def test_the_table_of_ops(op):
    groups = [op.name], op.parameters, op.outputs, op.differentiable, op.differentiable and op.least_saved
    row = "| " + " | ".join(f"`{', '.join(names)}`" if names else "none" for names in groups) + " |"
    assert row in (DOCS / "internals/plugins.md").read_text().splitlines(), row
