"""The files in locks/ follow pyproject.toml. `nox -s lock` mends a failure here."""

import re

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import TESTS

tomllib = pytest.importorskip("tomllib")
PYPROJECT = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())
each_lock = pytest.mark.parametrize("lock", sorted(TESTS.parent.glob("locks/*.txt")), ids=lambda lock: lock.stem)


def requirements(group):
    for entry in PYPROJECT["dependency-groups"][group]:
        if isinstance(entry, dict):
            yield from requirements(entry["include-group"])
        else:
            yield entry.removesuffix("+cpu")


@each_lock
def test_it_holds_only_exact_releases(lock):
    lines = lock.read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)] == []


@each_lock
def test_it_meets_its_group(lock):
    pins = [line.partition(" ;")[0].split("==") for line in lock.read_text().splitlines()]
    for wanted in map(Requirement, [*PYPROJECT["project"]["dependencies"], *requirements(lock.stem)]):
        releases = [release for name, release in pins if name == canonicalize_name(wanted.name)]
        assert releases, f"{wanted.name} is not locked"
        assert all(release in wanted.specifier for release in releases), f"{wanted} is locked at {releases}"


def test_pre_commit_runs_the_locked_ruff():
    (repository,) = yaml.safe_load((TESTS.parent / ".pre-commit-config.yaml").read_text())["repos"]
    (ruff,) = {pin for hook in repository["hooks"] for pin in hook["additional_dependencies"]}
    assert ruff in (TESTS.parent / "locks/lint.txt").read_text().splitlines()
