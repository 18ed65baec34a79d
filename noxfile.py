"""`nox` runs all that CI runs. `nox -l` also lists the sessions that run on demand."""

import shutil
import tempfile
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.options.sessions = ["main", "older", "ascend"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

TOOLS = ["pytest", "pytest-xdist", "hypothesis", "setuptools>=69", "numpy", "pillow", "jinja2"]
TRANSFORMERS = "transformers==5.27.1"


@nox.session
def main(session: nox.Session) -> None:
    """Lint; the tests on the CPU and on any card; and the CUDA kernels in Triton's interpreter."""
    session.install("torch==2.14.1", "torchvision==0.29.1", TRANSFORMERS, "accelerate", "peft", *TOOLS)
    session.install("ruff==0.17.8", "mypy==2.5.0")
    install_accel(session)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    pytest(session)
    pytest(session, "--rig=triton")


@nox.session
def older(session: nox.Session) -> None:
    """The patches on transformers 4.57, and the CUDA kernels on Triton 3.6."""
    install_cpu_torch(session)
    session.install("transformers==4.57.1", "triton==3.6.0", *TOOLS)
    install_accel(session)
    pytest(session, "patches", "backends/test_cuda_compiled.py")
    pytest(session, "--rig=triton", "backends", "rigs")


@nox.session
def ascend(session: nox.Session) -> None:
    """The real torch_npu on host memory. Merely installing it breaks torch, hence an environment of its own."""
    install_cpu_torch(session)
    session.install("torch-npu==2.13.0", "pyyaml", TRANSFORMERS, *TOOLS)
    install_accel(session)
    libraries = str(Path(session.create_tmp(), "cann").absolute())
    session.run("python", "tests/rigs/ascend_runtime.py", libraries)
    pytest(session, "--rig=ascend", LD_LIBRARY_PATH=libraries)


@nox.session
def transformers(session: nox.Session) -> None:
    """On demand, the patches on other releases: nox -s transformers -- 5.0.0 5.17.0"""
    if not session.posargs:
        session.error("name the releases: nox -s transformers -- 5.0.0 5.17.0")
    install_cpu_torch(session)
    install_accel(session)
    for release in session.posargs:
        session.install(f"transformers=={release}", *TOOLS)
        pytest(session, "patches")


def install_cpu_torch(session: nox.Session) -> None:
    try:
        session.install("torch==2.13.0+cpu")
    except CommandFailed:  # it is not on PyPI
        session.install("torch==2.13.0+cpu", "--index-url=https://download.pytorch.org/whl/cpu")


def install_accel(session: nox.Session) -> None:
    """From a wheel, built in a clean copy so that no stale file gets in."""
    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
        session.install(str(shutil.copytree(".", Path(folder, "source"), symlinks=True, ignore=ignored)))


def pytest(session: nox.Session, *arguments: str, **variables: str) -> None:
    # Away from the checkout's root, so that `import accel` finds the wheel.
    with session.chdir("tests"):
        workers = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
        session.run("pytest", "--quiet", *workers, *arguments, env={"OMP_NUM_THREADS": "1", **variables})
