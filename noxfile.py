"""`nox` runs all that CI runs. `nox -l` lists the sessions that run on demand, and `-- --on-demand` adds slow tests."""

import re
import shutil
import tempfile
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.options.sessions = ["main", "ascend"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

TOOLS = ["pytest", "pytest-xdist", "hypothesis", "setuptools>=69", "numpy", "pillow", "jinja2", "pyyaml"]
TRANSFORMERS = "transformers==5.27.1"
CLIENTS = ["accelerate", "peft", "bitsandbytes", "trl", "matplotlib"]
STACKS = {  # by vLLM's release; the older is the one that vllm-ascend 0.23 pins
    "0.35.0": ["torch==2.14.1", "torchvision==0.29.1", TRANSFORMERS],
    "0.23.0": ["torch==2.10.0", "torchvision==0.25.0", "transformers==5.5.4"],
}
# Of vLLM's requirements: those that are chosen here, and those for a GPU.
NOT_FROM_VLLM = (
    "torch|transformers|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming"
)


@nox.session
def main(session: nox.Session) -> None:
    """Lint; the tests on the CPU and on any GPU; the CUDA kernels in Triton's interpreter; and vLLM."""
    install_torch(session, *STACKS["0.35.0"][:2])
    install(session, TRANSFORMERS, "ruff==0.17.8", "mypy==2.5.0", "import-linter", *CLIENTS, *TOOLS)
    install(session, "--no-deps", "liger-kernel==0.8.7")
    install_accel(session)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    pytest(session, *session.posargs)
    pytest(
        session, "--rig=triton", "-k", "not test_check_passes", *session.posargs
    )  # which repeats the numerical tests, slowly
    install_vllm(session, "0.35.0")
    pytest(session, "--rig=vllm", "--dist=loadfile")  # an engine is too slow to start in every worker


@nox.session(python="3.10")
def oldest(session: nox.Session) -> None:
    """On demand, the oldest stack that accel declares, which Ascend users still run."""
    install_torch(session, "torch==2.7.1", "torchvision==0.22.1")
    install(session, "transformers==4.57.1", "peft==0.17.0", "accelerate", "matplotlib", *TOOLS)
    install_accel(session)
    folders = ["api", "registry", "dispatch", "splicing", "ops", "loss", "flops", "patches", "batching", "released"]
    pytest(session, *folders, "parallel", "compact", "decode", *session.posargs)


@nox.session
def newest(session: nox.Session) -> None:
    """On demand, the newest releases."""
    install_torch(session, "--upgrade", "torch", "torchvision")
    install(session, "--upgrade", "transformers", *CLIENTS, *TOOLS)
    install(session, "--upgrade", "--no-deps", "liger-kernel")
    install_accel(session)
    pytest(session, *session.posargs)


@nox.session
def older_triton(session: nox.Session) -> None:
    """On demand, the CUDA kernels on Triton 3.6."""
    install_cpu_torch(session)
    install(session, TRANSFORMERS, "triton==3.6.0", *TOOLS)
    install_accel(session)
    pytest(session, "backends/test_cuda_compiled.py")
    pytest(session, "--rig=triton", "ops", "backends", "rigs")


@nox.session
def ascend(session: nox.Session) -> None:
    """The real torch_npu on host memory. Merely installing it breaks torch, hence an environment of its own."""
    install_cpu_torch(session)
    install(session, "torch-npu==2.13.0", TRANSFORMERS, "scipy", "matplotlib", "peft", *TOOLS)
    install(session, "--no-deps", "verl==0.9.1")
    install_accel(session)
    libraries = str(Path(session.create_tmp(), "cann").absolute())
    session.run("python", "tests/rigs/ascend_runtime.py", libraries)
    pytest(session, "--rig=ascend", *session.posargs, LD_LIBRARY_PATH=libraries)
    install_vllm(session, "0.35.0")
    install(session, "--no-deps", "vllm-ascend==0.35.0rc1")
    pytest(session, "--rig=vllm-ascend", "--numprocesses=0", "patches/vllm", LD_LIBRARY_PATH=libraries)


@nox.session
@nox.parametrize("release", list(STACKS))
def vllm(session: nox.Session, release: str) -> None:
    """On demand, vLLM with its slow tests: pipeline stages, the compile cache and the benchmark."""
    install_torch(session, *STACKS[release])
    install(session, "matplotlib", "peft", *TOOLS)
    install_accel(session)
    install_vllm(session, release)
    pytest(session, "--rig=vllm", "--dist=loadfile", "--on-demand")


@nox.session
def verl(session: nox.Session) -> None:
    """On demand, verl's FSDP engine on two CPU ranks, with the transformers that it pins."""
    install_torch(session, *STACKS["0.35.0"][:2])
    install(session, "verl==0.9.1", "transformers==5.9.0", *TOOLS)
    install_accel(session)
    pytest(session, "--on-demand", "--numprocesses=0", "trainers/test_verl.py")


@nox.session
def llamafactory(session: nox.Session) -> None:
    """On demand, LLaMA-Factory's SFT and DPO. It needs Python 3.11 or newer."""
    install_torch(session, *STACKS["0.35.0"][:2])
    install(session, "llamafactory==0.9.5", *TOOLS)
    install_accel(session)
    pytest(session, "--on-demand", "trainers/test_llamafactory.py")


@nox.session
def ms_swift(session: nox.Session) -> None:
    """On demand, ms-swift's recipes. It holds transformers, TRL and PEFT back, hence an environment of its own."""
    install_torch(session, *STACKS["0.35.0"][:2])
    held_back = ["transformers==5.19.0", "trl==0.29.1", "peft==0.20.0"]
    install(session, "ms-swift==4.6.0", *held_back, "qwen-vl-utils", "msgspec", *TOOLS)
    install_accel(session)
    pytest(session, "--on-demand", "trainers", "-k", "ms_swift", *session.posargs)


@nox.session
def transformers(session: nox.Session) -> None:
    """On demand, the patches on other releases: nox -s transformers -- 5.0.0 5.17.0"""
    if not session.posargs:
        session.error("name the releases: nox -s transformers -- 5.0.0 5.17.0")
    install_cpu_torch(session)
    install_accel(session)
    for release in session.posargs:
        install(session, f"transformers=={release}", *TOOLS)
        pytest(session, "splicing", "patches")


@nox.session
def releases(session: nox.Session) -> None:
    """On demand, every patch against the source of each transformers release, or of the named ones."""
    install_cpu_torch(session)
    install(session, TRANSFORMERS, "httpx", "requests", *TOOLS)  # which older releases import
    install_accel(session)
    session.run("python", "tests/match_releases.py", *session.posargs)


@nox.session
def fingerprints(session: nox.Session) -> None:
    """On demand, regenerate patches/fingerprints.py. New code is shown, and taken only with `-- --accept`."""
    install_cpu_torch(session)
    install(session, "packaging", "numpy")
    install_accel(session)
    session.run("python", "tests/make_fingerprints.py", *session.posargs)


@nox.session(name="install", reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"])
def install_as_a_user(session: nox.Session, source: str) -> None:
    """On demand, the demo and a benchmark away from the checkout. The git URL has what is committed."""
    install_torch(session, *STACKS["0.35.0"][:2])
    with tempfile.TemporaryDirectory() as folder:
        origin = f"git+{Path.cwd().as_uri()}".replace("///", "//localhost/")  # older pips want a host
        if source == "wheel":
            session.run("pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", origin)
            origin = next(Path(folder).glob("*.whl")).as_uri()
        session.install(f"accel-kernels[demo,bench] @ {origin}")
        with session.chdir(folder):
            code = "import importlib.metadata as m; print(*{f.parts[0] for f in m.files('accel-kernels')} - {'..'})"
            names = str(session.run("python", "-c", code, silent=True)).split()
            if [name for name in names if not name.endswith(".dist-info")] != ["accel"]:
                session.error(f"site-packages got {names}")
            session.run("accel", "demo")
            session.run("accel", "bench", "loss", "--baselines=accel", "--rounds=1")


def install(session: nox.Session, *arguments: str) -> None:
    """By uv, which saves minutes; or else by pip, since uv does not read its settings for a mirror."""
    try:
        session.run_install("uv", "pip", "install", "--quiet", *arguments)
    except CommandFailed:
        session.install(*arguments)


def install_torch(session: nox.Session, *arguments: str) -> None:
    """By pip, which finds local builds. Most of the files are never imported, so they are not compiled."""
    session.install("--no-compile", *arguments)
    session.install("uv")
    # An earlier run's, which `accel doctor` would import in the middle of other tests.
    session.run_install("uv", "pip", "uninstall", "--quiet", "vllm", "vllm-ascend")


def install_vllm(session: nox.Session, release: str) -> None:
    install(session, "--no-deps", f"vllm=={release}")
    code = "import importlib.metadata as m; print(*m.requires('vllm'), sep='\\n')"
    lines = str(session.run("python", "-c", code, silent=True)).splitlines()
    requirements = [line for line in lines if "extra ==" not in line and not re.match(NOT_FROM_VLLM, line)]
    install(session, *requirements, STACKS[release][-1])  # or one of them replaces transformers with another release


def install_cpu_torch(session: nox.Session) -> None:
    try:
        install_torch(session, "torch==2.13.0+cpu")
    except CommandFailed:  # it is not on PyPI
        install_torch(session, "torch==2.13.0+cpu", "--index-url=https://download.pytorch.org/whl/cpu")


def install_accel(session: nox.Session) -> None:
    """From a wheel, built in a clean copy so that no stale file gets in."""
    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
        install(session, str(shutil.copytree(".", Path(folder, "source"), symlinks=True, ignore=ignored)))


def pytest(session: nox.Session, *arguments: str, **variables: str) -> None:
    # Away from the checkout's root, so that `import accel` finds the wheel.
    with session.chdir("tests"):
        workers = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
        common = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
        session.run("pytest", "--quiet", *workers, *arguments, env=common | variables)
