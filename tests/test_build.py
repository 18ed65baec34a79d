"""What setuptools makes of a checkout, with its symbolic links and without."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from helpers import TESTS

LINKED = ["backends", "benchmarks", "patches"]


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "tests", "results")
    for name in ["accel", *LINKED]:
        shutil.copytree(TESTS.parent / name, tmp_path / "checkout" / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(TESTS.parent / name, tmp_path / "checkout")
    return tmp_path / "checkout"


def build(kind, folder):
    """By the hook that pip calls. Gives the errors, and the files made."""
    code = f"from setuptools import build_meta; build_meta.build_{kind}('{kind}')"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    return done.stderr if done.returncode else "", list(folder.glob(f"{kind}/*"))


def built(kind, folder):
    errors, files = build(kind, folder)
    assert (errors, len(files)) == ("", 1)
    return files[0]


def test_a_wheel_is_whole_from_the_checkout_and_from_its_sdist(checkout, tmp_path):
    files = [file for name in ["accel", *LINKED] for file in (checkout / name).rglob("*") if file.is_file()]
    expected = {Path("accel", str(file.relative_to(checkout)).removeprefix("accel/")) for file in files}
    with tarfile.open(built("sdist", checkout)) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    for source in (checkout, *(tmp_path / "unpacked").iterdir()):
        with zipfile.ZipFile(built("wheel", source)) as wheel:
            assert {Path(name) for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_an_editable_install_leads_to_the_checkout(checkout):
    with zipfile.ZipFile(built("editable", checkout)) as wheel:
        assert any(str(checkout).encode() in wheel.read(name) for name in wheel.namelist())


@pytest.mark.parametrize("kind", ["wheel", "sdist", "editable"])
def test_without_links_the_build_fails_and_says_why(checkout, kind):
    for name in LINKED:  # as git leaves them with core.symlinks=false
        (checkout / "accel" / name).unlink()
        (checkout / "accel" / name).write_text(f"../{name}")
    errors, files = build(kind, checkout)
    assert "lacks the symbolic links accel/backends, accel/benchmarks, accel/patches" in errors
    assert "git config core.symlinks true" in errors
    assert files == []
