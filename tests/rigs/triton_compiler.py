"""A driver for a GPU that is not there. Triton compiles and launches as ever, and the launches are recorded."""

import contextlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver


@dataclass
class Binary:
    spilled_bytes: int
    load_bits: set  # the widths of its accesses to global memory
    store_bits: set
    prefetch_bits: set  # of its asynchronous copies to shared memory


@dataclass(frozen=True)
class Launch:
    """Two are equal if they are of one binary."""

    cubin: bytes = field(repr=False)
    call: tuple = field(compare=False)  # grid, stream, metadata and arguments, with tensors as their addresses
    shared_bytes: int = field(compare=False)
    arch: int


class AbsentGPU:
    def __init__(self, arch):
        self.arch, self.index, self.stream, self.launches = arch, 0, 0, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 163 << 10},  # an A100's
            # With no module to unload, and the binary for a function.
            load_binary=lambda name, cubin, shared, device: (None, cubin, 0, 0, 1024),
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch, self.index  # Triton keys its kernels by this

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, cubin, packed, launch_metadata, enter_hook, exit_hook, *args):
            assert len(args) == len(source.signature), "Triton's launcher takes constants too"
            values = [a.data_ptr() if hasattr(a, "data_ptr") else a for a in args]
            call = (x, y, z), stream, packed, [(type(v), v) for v in values]
            driver.active.launches.append(Launch(cubin, call, metadata.shared, self.arch))

        return launch


@contextlib.contextmanager
def compiling_for(arch):
    """Yields a list, which gets each launch. Nothing runs."""
    # A plan is for one device, and here all tensors are on the same.
    forgetting = mock.patch("accel._dispatch._plan.remember", lambda table, key, value: value)
    with mock.patch.object(driver, "_active", AbsentGPU(arch)), forgetting:
        yield driver.active.launches


def lend_a_generator(monkeypatch):
    """Returns what the dropout kernel then takes its `seed` and `offset` from, for tensors on the CPU."""
    from accel.backends.cuda import dropout_mask

    state = SimpleNamespace(seed=2**63, offset=0)
    generator = SimpleNamespace(philox_state=lambda count: (state.seed, state.offset, 0))
    monkeypatch.setattr(dropout_mask, "philox_of", lambda device: dropout_mask.Philox(generator, threads=132 * 2048))
    return state


def inspect(launch):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}  # for nvdisasm
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(launch.cubin)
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
        prefetch_bits=bits("LDGSTS"),
    )
