"""Compile launches for a GPU that is not there, specialised exactly as a real launch would be."""

import contextlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


@dataclass
class Binary:
    spilled_bytes: int
    load_bits: set  # the widths of its accesses to global memory
    store_bits: set


@contextlib.contextmanager
def compiling_for(arch):
    """Yields a list, which gets the compiled kernel of each launch. Nothing runs."""
    absent_card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: f"sm_{arch}",  # Triton keys its kernels by this
        get_current_stream=lambda device: 0,
    )
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(run(kernel, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(driver, "_active", absent_card),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield compiled


def inspect(kernel):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}  # for nvdisasm
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        text = subprocess.check_output(
            [tool, "-res-usage", "-sass", cubin.name], text=True, env=environment, stderr=subprocess.STDOUT
        )

    def bits(instruction):
        accesses = re.findall(rf"\b{instruction}\.[.\w]*", text)
        widths = (re.search(r"\.[US]?(8|16|64|128|256)\b", access) for access in accesses)
        return {int(width[1]) if width else 32 for width in widths}

    return Binary(
        spilled_bytes=int(re.search(r"STACK:(\d+)", text)[1]),
        load_bits=bits("LDG"),
        store_bits=bits("STG"),
    )
