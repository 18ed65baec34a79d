"""Refuse to build a package that would lack its kernels. pyproject.toml holds all the settings."""

from pathlib import Path

from setuptools import setup

# Where git cannot make a symbolic link it writes a text file, which setuptools would leave out and say nothing.
LINKS = ["accel/backends", "accel/benchmarks", "accel/patches"]

if broken := [link for link in LINKS if not Path(__file__).parent.joinpath(link, "__init__.py").is_file()]:
    raise SystemExit(
        f"accel cannot be built: this checkout lacks the symbolic links {', '.join(broken)}.\n"
        f"Restore them with: git config core.symlinks true && git checkout -- {' '.join(broken)}\n"
        "If this is no git clone, or its file system has no links, clone it on one that has, or install a wheel."
    )
setup()
