"""Compile a kernel's C++ for given dtypes, keep it in the user's cache, and load it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from accel.plugin import Unavailable

# Read with the Python that packs their structs. A kernel may be built hours later, when an upgrade has changed both.
SOURCES = {
    file.name: file.read_bytes() for kind in ("cpp", "h") for file in Path(__file__).parent.glob(f"[!.]*.{kind}")
}
_VALUES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16", False: "0", True: "1"}
_FLAGS = ["-std=c++17", "-O2", "-march=native", "-fopenmp", "-fPIC", "-fno-math-errno"]
# Fusing a multiplication into an addition would skip one of stock's roundings.
_FLAGS += ["-ffp-contract=off"]
# By PyTorch's name for what it uses of an x86 processor, which ATEN_CPU_CAPABILITY can lower.
_CEILINGS = {"AVX2": ["-mno-avx512f"], "DEFAULT": ["-mno-avx"], "NO AVX": ["-mno-avx"]}
# The values of ONEDNN_MAX_CPU_ISA under which oneDNN still takes bf16, but emulates it.
_EMULATING = ("AVX512_CORE", "AVX512_CORE_VNNI")
_DIGEST_SIZE = hashlib.sha256().digest_size


@functools.cache
def compiler() -> tuple[tuple[str, ...], bytes]:
    """The compiler's command, and its predefined macros, which name its version and this processor's features."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    choices = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    found = next((choice for choice in choices if shutil.which(choice[0])), None)
    if found is None:
        tried = f"CXX names {chosen[0]}, which was not found" if chosen else "install g++, or set CXX"
        raise Unavailable(f"there is no C++ compiler ({tried})")
    command = (*found, *_FLAGS, *_ceiling())
    return command, _run([*command, "-x", "c++", "-dM", "-E", os.devnull])


def _ceiling() -> list[str]:
    lowered = os.environ.get("ATEN_CPU_CAPABILITY") and platform.machine().lower() in ("x86_64", "amd64")
    return _CEILINGS.get(torch.backends.cpu.get_cpu_capability(), []) if lowered else []


def has_fma() -> bool:
    return b"__FMA__" in compiler()[1]


def has_native_bf16() -> bool:
    """Whether the processor has bf16 instructions, and nothing keeps PyTorch's matmul from them."""
    predefined = compiler()[1]  # first, so that a missing compiler is reported alike on every processor
    onednn = torch.backends.mkldnn
    if _ceiling() or not (onednn.is_available() and onednn.enabled and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    if (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper() in _EMULATING:
        return False
    return any(macro in predefined for macro in (b"__AVX512BF16__", b"__AMX_BF16__", b"__ARM_FEATURE_BF16"))


@functools.cache
def library(name: str, **macros: torch.dtype | bool) -> ctypes.CDLL:
    """`name`.cpp, in which each of `macros` is a storage type, or 0 or 1."""
    command, predefined = compiler()
    files = [f"{name}.cpp", *sorted(file for file in SOURCES if file.endswith(".h"))]
    defines = [f"-D{macro}={_VALUES[value]}" for macro, value in macros.items()]
    defines += ["-DONLY_BFLOAT16"] * (set(macros.values()) - {False, True} == {torch.bfloat16})
    recipe = [SOURCES[file] for file in files], sorted(predefined.splitlines())
    key = hashlib.sha256(repr([command, defines, platform.libc_ver(), *recipe]).encode()).hexdigest()
    entry = f"{name}-{key[:32]}.bin"

    # Loading a private copy means that no other rank or host can truncate or replace it under us.
    with tempfile.TemporaryDirectory(prefix="accel-", ignore_cleanup_errors=True) as folder:
        private = Path(folder, f"{name}.so")
        if binary := _read(entry):
            private.write_bytes(binary)
        else:
            for file in files:
                Path(folder, file).write_bytes(SOURCES[file])
            _run([*command, *defines, "-shared", str(Path(folder, files[0])), "-o", str(private)])
            _write(entry, private.read_bytes())
        return ctypes.CDLL(str(private))


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), lines[-1] if lines else "no message")
        raise Unavailable(f"{command[0]} failed with status {done.returncode}: {cause}")
    return done.stdout


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accel")


def _read(entry: str) -> bytes | None:
    """An entry is the binary and then its digest. One that is missing or damaged is built again."""
    try:
        content = (_cache() / entry).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
        return None
    binary, digest = content[:-_DIGEST_SIZE], content[-_DIGEST_SIZE:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write(entry: str, binary: bytes) -> None:
    """Atomically, so that ranks need no lock. A cache that cannot be written only costs the next start."""
    with contextlib.suppress(OSError, RuntimeError):
        _cache().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            draft = Path(folder, entry)
            draft.write_bytes(binary + hashlib.sha256(binary).digest())
            draft.replace(_cache() / entry)
