"""The devices and packages that are here."""

import importlib
import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from accel._api._patch_all import status
from accel._registry._discovery import registry
from accel._support._log import Unavailable
from accel._support._text import table
from accel._version import VERSION

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STAND_IN = "stand-in"  # in the name of a device
_PACKAGES = ["torch_npu", "triton", "transformers", "vllm", "vllm-ascend", "peft", "liger-kernel"]
_TRAINERS = ["trl", "ms-swift", "llamafactory", "verl"]


def versions() -> dict[str, str]:
    found = {"accel": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES + _TRAINERS:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found | {"system": platform.platform()}


def devices() -> list[torch.device]:
    """Accelerators first, the CPU last."""
    status()  # loading a backend can be what makes its device type known to torch
    found: list[torch.device] = []
    for kind in dict.fromkeys(backend.device_type for backend in registry().backends):
        module = getattr(torch, kind, None)
        if kind != "cpu" and module and module.is_available():
            found += [torch.device(kind, index) for index in range(module.device_count())]
    return [*found, torch.device("cpu")]


def choose_device(name: str | None) -> torch.device:
    present = devices()
    if name is None:
        return present[0]
    for device in present:
        if name.strip().lower() in (str(device), device.type):
            return device
    raise Unavailable(f"there is no device {name!r} here. Choose from {', '.join(map(str, present))}")


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        get_name = getattr(getattr(torch, device.type), "get_device_name", str)
        return str(get_name(device))
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def is_stand_in(device: torch.device) -> bool:
    """Whether it is one of the rigs that accel is tested on. Their times say nothing about a card."""
    return STAND_IN in device_name(device)


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def report(shown: list[torch.device]) -> str:
    names = [(str(device), device_name(device)) for device in shown]
    return f"{table('Versions', list(versions().items()))}\n\n{table('Devices', names)}"
