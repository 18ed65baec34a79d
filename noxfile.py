"""`nox` runs all that CI runs. `nox -l` lists the sessions that run on demand, and `-- --on-demand` adds slow tests.

An environment is a dependency group of pyproject.toml, installed from its file in locks/.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nox
from nox.command import CommandFailed

# transformers, TRL and vLLM have left Python 3.10, so there the oldest stack is the one to test.
nox.options.sessions = ["main", "ascend"] if sys.version_info >= (3, 11) else ["lint", "oldest"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PYPROJECT = nox.project.load_toml("pyproject.toml")
LOCKS = Path("locks").absolute()
FROM_PYTHON_3_10 = ["venv", "lint", "oldest"]
FROM_PYTHON_3_11 = [
    *["main", "ascend", "vllm-0-36", "vllm-0-35", "vllm-0-23", "vllm-ascend"],
    *["older-triton", "releases", "verl", "verl-ascend", "llamafactory", "ms-swift", "deepspeed", "dflash"],
]
# A group's pins of these hold, whatever its other packages ask for.
OVERRIDING = ["torch", "torchvision", "triton", "transformers"]
# What PyPI's torch brings for CUDA.
CUDA_FOR_TORCH = [
    *["cuda-bindings", "cuda-toolkit", "triton"],
    *["nvidia-cudnn-cu13", "nvidia-cusparselt-cu13", "nvidia-nccl-cu13", "nvidia-nvshmem-cu13"],
]
# Of vLLM's requirements, those that its rig does without.
UNUSED_BY_VLLM = [
    *["torchaudio", "torchcodec", "torchvision", "pynvvideocodec", "fastsafetensors", "instanttensor", "nvtx"],
    *["flashinfer-cubin", "flashinfer-python", "humming-kernels", "quack-kernels", "tilelang", "tokenspeed-mla"],
    *["nvidia-cudnn-frontend", "nvidia-cutlass-dsl"],
]
# By each trainer, its environment and its tests.
TRAINERS = {
    "trl": ["main", "trainers/test_trl.py", "groups/test_trl_groups.py", "clients"],
    "verl": ["verl", "--numprocesses=0", "trainers/test_verl.py", "trainers/test_verl_sharing.py"],
    "ms-swift": ["ms-swift", "trainers", "-k", "ms_swift"],
    "llamafactory": ["llamafactory", "trainers/test_llamafactory.py"],
}
# Files from most parts of accel, chosen for what they cover in a second.
QUICK = [
    *["api/test_status.py", "api/test_interruptions.py", "registry/test_interface.py", "registry/test_options.py"],
    *["dispatch/test_route.py", "dispatch/test_verify.py", "splicing/test_verbs.py", "api/test_advice.py"],
    *["guards", "ops", "loss", "models", "parallel", "released", "batching/test_sampler.py"],
    *["batching/test_pack.py", "compact/test_like_stock.py", "decode/test_in_place.py", "patches/peft/test_lora.py"],
    *[f"patches/transformers/test_{name}.py" for name in ("families", "loss", "experts", "positions")],
    *["patches/test_fingerprints.py", "trainers/test_trl.py", "test_docs.py::test_links", "test_locks.py"],
]


@nox.session
def main(session: nox.Session) -> None:
    """The linters, the docs site, and the tests on the CPU, on any GPU, on the rigs for CUDA and under vLLM."""
    install(session, "main")
    run_linters(session)
    build_site(session)
    run_main_tests(session)
    install(session, "vllm-0-36")
    run_vllm_tests(session)


@nox.session
def ascend(session: nox.Session) -> None:
    """The real torch_npu on host memory. Merely installing it breaks torch, hence an environment of its own."""
    install(session, "ascend")
    pip_install(session, "--no-deps", *requirements("verl-source"), *requirements("ms-swift-source"))
    libraries = ascend_libraries(session)
    pytest(session, "--rig=ascend", *session.posargs, LD_LIBRARY_PATH=libraries)
    install(session, "vllm-ascend")
    pip_install(session, "--no-deps", *requirements("vllm-ascend-source"))
    pytest(session, "--rig=vllm-ascend", "--numprocesses=0", "patches/vllm", LD_LIBRARY_PATH=libraries)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy and import-linter, in seconds once mypy has its cache."""
    install_locked(session, "lint")
    run_linters(session)


@nox.session
def docs(session: nox.Session) -> None:
    """The docs site, in build/site."""
    install_in_main(session)
    build_site(session)


@nox.session
def quick(session: nox.Session) -> None:
    """A broad part of the tests on the CPU, in about two minutes."""
    install_in_main(session)
    pytest(session, *QUICK, *session.posargs)


@nox.session
@nox.parametrize("sm", [75, 80, 89, 90, 100])
def cuda(session: nox.Session, sm: int) -> None:
    """On demand, all the tests for a GPU, on the CUDA rig."""
    install_in_main(session)
    pip_install(session, "--no-deps", *requirements("quantisers"))
    pytest(session, "--rig=cuda", *session.posargs, RIG_SM=str(sm))


@nox.session
def rehearsal(session: nox.Session) -> None:
    """On demand, every stage of tests/on_gpu.py, on the CUDA rig."""
    install_in_main(session)
    session.run("python", "tests/on_gpu.py", "--rehearse", *session.posargs)


@nox.session
def crossing(session: nox.Session) -> None:
    """On demand, every case of tests/crossing, or those of the named families: nox -s crossing -- qwen3_vl"""
    install_in_main(session)
    code = "from accel._models._families import BY_TYPE; print(*BY_TYPE)"
    # Each case patches every family that is imported, so new processes for each family are several times faster.
    for model_type in session.posargs or str(session.run("python", "-c", code, silent=True, stderr=None)).split():
        pytest(session, "crossing", f"--cross={model_type}")


@nox.session(python="3.10")
def oldest(session: nox.Session) -> None:
    """The oldest stack that accel declares, which Ascend users still run. On demand, except on Python 3.10."""
    install(session, "oldest")
    folders = ["api", "registry", "dispatch", "splicing", "guards", "ops", "loss", "flops", "patches", "batching"]
    pytest(session, *folders, "released", "parallel", "compact", "decode", *session.posargs)


@nox.session(reuse_venv=False)
def newest(session: nox.Session) -> None:
    """On demand, `main` with the newest release of everything."""
    session.install("--no-compile", "uv", *map(name_of, requirements("torch")))
    # Named with the rest, these would be swapped for the releases that vLLM or Liger asks for.
    kept = ["torch", "torchvision", "triton"]
    names = [name_of(line) for line in [*PYPROJECT["project"]["dependencies"], *requirements("main")]]
    install_without = ["uv", "pip", "install", "--quiet", "--excludes"]
    session.run_install(*install_without, write(session, "excluded", kept), "--upgrade", *names)
    install_accel(session)
    build_site(session)
    run_main_tests(session)
    # Without --upgrade, which would move tokenizers past what transformers allows.
    session.run_install(*install_without, write(session, "excluded", [*kept, "transformers", *UNUSED_BY_VLLM]), "vllm")
    run_vllm_tests(session)
    run_linters(session)


@nox.session
def older_triton(session: nox.Session) -> None:
    """On demand, the CUDA kernels on Triton 3.6."""
    install(session, "older-triton")
    pytest(session, "backends/test_cuda_compiled.py")
    pytest(session, "--rig=triton", "ops", "backends", "rigs")


@nox.session
def trainers(session: nox.Session) -> None:
    """On demand, a trainer's tests on other releases of it: nox -s trainers -- trl==1.16.0 verl==0.8.0"""
    packages = list(map(name_of, session.posargs))
    if not packages or set(packages) - TRAINERS.keys():
        session.error(f"name releases of {', '.join(TRAINERS)}: nox -s trainers -- trl==1.16.0")
    for package, release in zip(packages, session.posargs, strict=True):
        group, *tests = TRAINERS[package]
        install(session, group)
        # Without FlashAttention, verl before 0.9.1 needs einops to take the padding out.
        pip_install(session, "--no-deps", release, *(["einops"] if package == "verl" else []))
        pytest(session, "--on-demand", *tests)


@nox.session
@nox.parametrize("release", ["0.36.0", "0.35.0", "0.23.0"])
def vllm(session: nox.Session, release: str) -> None:
    """On demand, vLLM with its slow tests: pipeline stages, the compile cache and the benchmark."""
    major, minor, _ = release.split(".")
    install(session, f"vllm-{major}-{minor}")
    run_vllm_tests(session, "--on-demand", *session.posargs)


@nox.session
def verl(session: nox.Session) -> None:
    """On demand, verl's FSDP engine on two CPU ranks and on the CUDA rig, with the transformers that it pins."""
    install(session, "verl")
    pytest(session, "--on-demand", "--numprocesses=0", "trainers", "groups", "-k", "test_verl and not devices")
    pytest(session, "--on-demand", "patches/transformers/test_delta_net.py")  # on an older transformers
    pytest(session, "--on-demand", "--numprocesses=0", "--rig=cuda", "trainers/test_verl_devices.py")


@nox.session
def verl_ascend(session: nox.Session) -> None:
    """On demand, verl's FSDP engine with its defaults on the Ascend rig."""
    install(session, "verl-ascend")
    options = "--on-demand", "--numprocesses=0", "--rig=ascend"
    pytest(session, *options, "trainers/test_verl_devices.py", LD_LIBRARY_PATH=ascend_libraries(session))


@nox.session
def llamafactory(session: nox.Session) -> None:
    """On demand, LLaMA-Factory's SFT and DPO."""
    install(session, "llamafactory")
    pytest(session, "--on-demand", "trainers", "-k", "llamafactory")


@nox.session
def ms_swift(session: nox.Session) -> None:
    """On demand, ms-swift's recipes. It holds transformers, TRL and PEFT back, hence an environment of its own."""
    install(session, "ms-swift")
    pytest(session, "--on-demand", "trainers", "-k", "ms_swift", *session.posargs)


@nox.session
def deepspeed(session: nox.Session) -> None:
    """On demand, ZeRO-2 and ZeRO-3 on two CPU ranks, through Trainer and TRL, and then ms-swift and LLaMA-Factory."""
    install(session, "deepspeed")
    pytest(session, "--on-demand", "--numprocesses=0", "zero", *session.posargs)
    added = ["deepspeed", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"]  # all that the trainers' locks lack
    for group in ("ms-swift", "llamafactory"):
        install(session, group)
        pip_install(session, "--no-deps", f"--constraint={lock_of('deepspeed')}", *added)
        pytest(session, "--on-demand", "--numprocesses=0", f"zero/test_trainers.py::test_{group.replace('-', '_')}")


@nox.session
def dflash(session: nox.Session) -> None:
    """On demand, DFlash drafts beside z-lab's and Model-Optimizer's, and the example that trains one."""
    install(session, "dflash")
    pip_install(session, "--no-deps", *requirements("dflash-source"))
    pytest(session, "--on-demand", "--numprocesses=0", "speculation", "-k", "dflash", *session.posargs)
    session.run("python", "examples/dflash.py", env={"OMP_NUM_THREADS": "1"})


@nox.session
def transformers(session: nox.Session) -> None:
    """On demand, the patches on other releases: nox -s transformers -- 5.0.0 5.17.0"""
    if not session.posargs:
        session.error("name the releases: nox -s transformers -- 5.0.0 5.17.0")
    for release in session.posargs:
        install(session, "releases")
        # Early releases of 5 cannot be imported beside the `kernels` that the locked one requires.
        session.run_install("uv", "pip", "uninstall", "--quiet", "kernels")
        pip_install(session, f"transformers=={release}")
        pytest(session, "splicing", "guards", "patches")


@nox.session
def releases(session: nox.Session) -> None:
    """On demand, every patch against the source of each transformers release, or of the named ones."""
    install(session, "releases")
    session.run("python", "tools/match_releases.py", *session.posargs)


@nox.session
def fingerprints(session: nox.Session) -> None:
    """On demand, regenerate patches/fingerprints.py. New code is shown, and taken only with `-- --accept`."""
    install(session, "releases")
    session.run("python", "tools/make_fingerprints.py", *session.posargs)


@nox.session(name="install", reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"])
def install_as_a_user(session: nox.Session, source: str) -> None:
    """On demand, the demo and a benchmark away from the checkout. The git URL has what is committed."""
    with tempfile.TemporaryDirectory() as folder:
        origin = f"git+{Path.cwd().as_uri()}".replace("///", "//localhost/")  # older pips want a host
        if source == "wheel":
            session.run("pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", origin)
            origin = next(Path(folder).glob("*.whl")).as_uri()
        session.install("--no-compile", f"--constraint={lock_of('venv')}", f"accel-kernels[demo,bench] @ {origin}")
        with session.chdir(folder):
            code = "import importlib.metadata as m; print(*{f.parts[0] for f in m.files('accel-kernels')} - {'..'})"
            names = str(session.run("python", "-c", code, silent=True)).split()
            if [name for name in names if not name.endswith(".dist-info")] != ["accel"]:
                session.error(f"site-packages got {names}")
            session.run("accel", "demo")
            session.run("accel", "bench", "loss", "--baselines=accel", "--rounds=1")


@nox.session
def lock(session: nox.Session) -> None:
    """On demand, bring locks/ in line with pyproject.toml. `-- --upgrade` also moves what no group pins."""
    session.install(f"--constraint={lock_of('lint')}", "uv")
    for group in [*FROM_PYTHON_3_10, *FROM_PYTHON_3_11]:
        write_lock(session, group)


def write_lock(session: nox.Session, group: str) -> None:
    project = PYPROJECT["project"]
    wanted = [*project["dependencies"], *requirements(group)]
    if group == "venv":
        wanted += project["optional-dependencies"]["demo"] + project["optional-dependencies"]["bench"]
    names = set(map(name_of, wanted))
    excluded = set(UNUSED_BY_VLLM if "vllm" in names else [])
    if cpu_torch_of(group) or group == "lint":  # mypy only reads torch
        excluded.update(CUDA_FOR_TORCH)
    # PyPI has no CPU build, but it meets the pin of its release.
    wanted = [line.removesuffix("+cpu") for line in wanted]
    overrides = [line for line in wanted if name_of(line) in OVERRIDING and "==" in line]
    session.run(
        *["uv", "pip", "compile", "--quiet", "--universal", "--no-annotate", "--no-header"],
        f"--python-version={'3.10' if group in FROM_PYTHON_3_10 else '3.11'}",
        f"--overrides={write(session, 'overrides', overrides)}",
        f"--excludes={write(session, 'excluded', sorted(excluded - names))}",
        f"--output-file={lock_of(group)}",
        write(session, "wanted", wanted),
        *session.posargs,
    )


def lock_of(group: str) -> Path:
    return LOCKS / f"{group}.txt"


def requirements(group: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PYPROJECT, group)


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def cpu_torch_of(group: str) -> str | None:
    return next((line for line in requirements(group) if line.endswith("+cpu")), None)


def write(session: nox.Session, name: str, lines: list[str]) -> str:
    file = Path(session.create_tmp(), f"{name}.txt")
    file.write_text("\n".join(lines))
    return str(file)


def install(session: nox.Session, group: str) -> None:
    install_locked(session, group)
    install_accel(session)
    collect_less_often(session)


def collect_less_often(session: nox.Session) -> None:
    """As tests/conftest.py does, for the processes that tests start. They import PyTorch about a tenth sooner."""
    for folder in Path(session.virtualenv.location).glob("lib/python*/site-packages"):
        (folder / "gc_threshold.pth").write_text("import gc; gc.set_threshold(50_000)\n")


def install_in_main(session: nox.Session) -> None:
    """Moves the session into the environment of `main`, so that its gigabytes are installed once."""
    environment = session.virtualenv
    folder = str(Path(environment.location).with_name("main"))
    environment.location = environment.location_name = session.env["VIRTUAL_ENV"] = folder
    environment.create()
    install(session, "main")


def install_locked(session: nox.Session, group: str) -> None:
    """Leaves the environment with the packages of the lock, and no others."""
    if sys.version_info < (3, 11) and group not in FROM_PYTHON_3_10:
        session.error(f"the packages of {group} need Python 3.11 or later")
    if cpu_torch := cpu_torch_of(group):
        try:
            session.install("--no-compile", "--no-deps", cpu_torch)
        except CommandFailed:  # it is not on PyPI
            session.install("--no-compile", "--no-deps", cpu_torch, "--index-url=https://download.pytorch.org/whl/cpu")
    # pip finds local builds of torch. Most of the files are never imported, so they are not compiled.
    lock = lock_of(group)
    by_pip = re.findall(r"^(?:uv|torch|torchvision|triton|nvidia-.*?)==.*", lock.read_text(), re.MULTILINE)
    session.install("--no-compile", "--no-deps", f"--requirement={write(session, 'by-pip', by_pip)}")
    try:
        session.run_install("uv", "pip", "sync", "--quiet", f"--build-constraints={lock}", str(lock))
    except CommandFailed:  # uv does not read pip's settings for a mirror
        # An earlier run's, which `accel doctor` would import in the middle of other tests.
        session.run_install("pip", "uninstall", "--quiet", "--yes", "vllm", "vllm-ascend")
        session.install("--no-deps", f"--requirement={lock}")


def pip_install(session: nox.Session, *arguments: str) -> None:
    """By uv, which is faster; or else by pip, since uv does not read its settings for a mirror."""
    try:
        session.run_install("uv", "pip", "install", "--quiet", *arguments)
    except CommandFailed:
        session.install(*arguments)


def install_accel(session: nox.Session) -> None:
    """From a wheel, built by the environment's setuptools in a clean copy so that no stale file gets in."""
    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
        source = shutil.copytree(".", Path(folder, "source"), symlinks=True, ignore=ignored)
        pip_install(session, "--no-deps", "--no-build-isolation", str(source))


def ascend_libraries(session: nox.Session) -> str:
    """Builds the stand-ins for CANN's, and returns their folder."""
    folder = str(Path(session.create_tmp(), "cann").absolute())
    session.run("python", "tests/rigs/ascend_runtime.py", folder)
    return folder


def run_linters(session: nox.Session) -> None:
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


def build_site(session: nox.Session) -> None:
    options = "--quiet", "--fail-on-warning", "--fresh-env", "--conf-dir=docs", "--doctree-dir=build/doctrees"
    session.run("sphinx-build", *options, ".", "build/site")


def run_main_tests(session: nox.Session) -> None:
    pytest(session, "--ignore=quantised", *session.posargs)
    # test_check_passes repeats the numerical tests, slowly.
    pytest(session, "--rig=triton", "-k", "not test_check_passes", *session.posargs)
    pip_install(session, "--no-deps", *requirements("quantisers"))
    pytest(session, "quantised", *session.posargs)
    pytest(session, "--rig=cuda", "-m", "rig or cuda_ci")  # one job of each kind


def run_vllm_tests(session: nox.Session, *arguments: str) -> None:
    # An engine is too slow to start in every worker. The files with few tests take longest, and must not come last.
    pytest(session, "--rig=vllm", "--dist=loadfile", "--no-loadscope-reorder", *arguments)


def pytest(session: nox.Session, *arguments: str, **variables: str) -> None:
    # Away from the checkout's root, so that `import accel` finds the wheel.
    with session.chdir("tests"):
        workers = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
        common = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
        session.run("pytest", "--quiet", *workers, *arguments, env=common | variables)
