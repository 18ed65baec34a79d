"""Every snippet in the docs runs or parses, and every link leads somewhere."""

import importlib
import re
import shlex
import subprocess
from unittest import mock

import pytest
import yaml

import rollout
from accel._cli import host_settings, new_parser
from accel._registry._op import OPS
from helpers import TESTS, each_op

DOCS = TESTS.parent / "docs"
PAGES = [*sorted(TESTS.parent.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def snippets(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def with_its_rig(page):
    needs_vllm = any("from vllm" in code for _, code in snippets(page))
    return pytest.param(page, marks=[pytest.mark.rig("vllm")] * needs_vllm, id=page.name)


@pytest.mark.parametrize("page", list(map(with_its_rig, PAGES)))
def test_python_runs(page, tmp_path, monkeypatch, pytestconfig):
    if pytestconfig.option.rig == "vllm" and rollout.is_vllm_0_23():
        pytest.skip("it starts with the largest image, through Triton's interpreter")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    rollout.save_checkpoint("Qwen3-VL-8B-Instruct")
    namespace = {"__name__": "__main__"}
    with mock.patch.dict(OPS):  # a page may register one
        for language, code in snippets(page):
            if language == "python":
                exec(compile(code, page.name, "exec"), namespace)


def parse_shell(code):
    subprocess.run(["sh", "-n"], input=code, text=True, check=True)
    for command in re.findall(r"(?:^|[ /])accel ([^&#\n]+)", re.sub(r"#.*|\\\n", "", code), re.MULTILINE):
        new_parser().parse_args(shlex.split(command))
    settings = dict(re.findall(r"^export (\w+)=(\S+)", code, re.MULTILINE))
    assert [note for note in host_settings.review(settings, set()) if note.kind != "advice"] == []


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


@pytest.mark.parametrize("module", ["", ".ops", ".flops", ".batching", ".parallel", ".plugin", ".ops.layouts"])
def test_the_reference_lists_each_public_name(module):
    section = (DOCS / "reference.md").read_text().split(f"\n## accel{module}\n")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
    assert sorted(listed) == sorted(importlib.import_module(f"accel{module}").__all__)


@each_op
def test_the_table_of_ops(op):
    groups = [op.name], op.parameters, op.outputs, op.differentiable, op.differentiable and op.least_saved
    row = "| " + " | ".join(f"`{', '.join(names)}`" if names else "none" for names in groups) + " |"
    assert row in (DOCS / "backends.md").read_text().splitlines(), row
