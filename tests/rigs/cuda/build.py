"""Compile the rig's libraries, once for each state of their source and of the environment. It needs no CUDA toolkit."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = HERE.parents[2] / "build" / "cuda-rig"
DRIVER_SOURCES = ["device.cpp", "memory.cpp", "streams.cpp", "kernels.cpp", "libraries.cpp", "absent.cpp"]


def package(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def compile_library(name, sources, *options):
    """Each stands in a folder of its own, since the driver has to be named as NVIDIA's is."""
    # Only Triton's wheel has the headers under crt/.
    headers = [f"-I{cuda() / 'include'}", "-idirafter", package("triton") / "backends/nvidia/include"]
    command = ["c++", "-std=c++20", "-fPIC", "-shared", f"-Wl,-soname,{name}", *headers, *sources, *options]
    contents = [(HERE / source).read_bytes() for source in ["driver.h", *sources]]
    key = hashlib.sha256(repr([command, contents, importlib.metadata.version("torch")]).encode()).hexdigest()
    library = FOLDER / key[:16] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_name(str(os.getpid()))
        subprocess.run([*command, "-o", draft], cwd=HERE, check=True)
        draft.replace(library)
    return library


def cuda():
    folder = package("torch").parent / "nvidia" / "cu13"
    if not folder.exists():
        raise SystemExit("The CUDA rig needs a build of PyTorch for CUDA 13, such as PyPI's torch 2.14 for Linux.")
    return folder


def linked_from(folder, *names):
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", *(f"-l:{name}" for name in names)]


def build_driver():
    runtime = linked_from(cuda() / "lib", "libcudart.so.13")  # for the texts of errors
    return compile_library("libcuda.so.1", DRIVER_SOURCES, "-O1", *runtime)


def build_operators():
    torch = package("torch")
    libraries = linked_from(torch / "lib", "libc10.so", "libc10_cuda.so", "libtorch_cpu.so", "libtorch_cuda.so")
    return compile_library("operators.so", ["operators.cpp"], f"-I{torch / 'include'}", *libraries)


@functools.cache
def libraries():
    """The driver, NVML, and the wrapper of ATen's kernels."""
    with ThreadPoolExecutor() as pool:
        driver, operators = pool.submit(build_driver), pool.submit(build_operators)
    # PyTorch opens NVML by its name, and then finds its functions in the driver.
    nvml = compile_library(
        "libnvidia-ml.so.1", [], "-Wl,--no-as-needed", *linked_from(driver.result().parent, "libcuda.so.1")
    )
    return driver.result(), nvml, operators.result()
