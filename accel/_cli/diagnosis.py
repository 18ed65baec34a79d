"""The problems that `accel doctor` reports, each with its remedy. What is absent or not asked for is none."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

import accel
from accel._api._status import BackendStatus, Status
from accel._dispatch._select import switched_off
from accel._models._released import MODEL_TYPES
from accel._report._refusal import HARMLESS
from accel._splicing import _patching
from accel._support._log import describe
from accel._support._runtime import root_cause

_DEVICE_FILES = {"cuda": "nvidia[0-9]*", "npu": "davinci[0-9]*"}


def import_patched_modules() -> Iterator[str]:
    """Patch all that is installed, and yield the problems on the way."""
    patches = [patch for patch in accel.patch_all().patches if _patching.is_installed(patch.module)]
    if not patches:
        yield "No library that accel can patch is installed. Install transformers or vLLM."
    for module in dict.fromkeys(patch.module for patch in patches if patch.state == "pending"):
        try:
            importlib.import_module(module)
        except Exception as error:
            cause = root_cause(error)
            if not _is_merely_absent(module, cause):
                remedy = "Upgrade or reinstall that package and its dependencies."
                yield f"The package {package_of(module)} cannot be imported ({describe(cause)}). {remedy}"


def package_of(module: str) -> str:
    return module.partition(".")[0]


def _is_merely_absent(module: str, error: BaseException) -> bool:
    """Whether a sound library lacks only an optional package, or predates a sibling of Qwen3-VL."""
    if not (isinstance(error, ModuleNotFoundError) and error.name and package_of(module) in sys.modules):
        return False
    folder, _, model_type = error.name.rpartition(".")
    if folder == "transformers.models":
        return model_type not in MODEL_TYPES
    missing = package_of(error.name)
    importers = {package_of(frame.f_globals.get("__name__", "")) for frame, _ in traceback.walk_tb(error.__traceback__)}
    return importlib.util.find_spec(missing) is None and not any(_requires(each, missing) for each in importers)


def _requires(package: str, other: str) -> bool:
    try:
        requirements = importlib.metadata.requires(package) or []
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return False
    names = [re.split(r"[^\w.-]", line)[0] for line in requirements if "extra" not in line.partition(";")[2]]
    return other.lower() in [name.lower().replace("-", "_") for name in names]


def in_status(status: Status, devices: list[torch.device]) -> Iterator[str]:
    for plugin in status.broken_plugins:
        yield f"The plugin {plugin.name} is broken ({plugin.reason}). Upgrade or uninstall that plugin."
    for backend in status.backends:
        if backend.state == "unavailable" and has_its_device(backend, devices):
            remedy = "Install what the backend needs, which accel's installation guide lists."
            yield f"The {backend.name} backend cannot load ({backend.reason}). {remedy}"
    for device in devices:
        for reason, ops in failed_kernels(status, device).items():
            remedy = "Fix that cause if you can. Otherwise report a bug, with the output of `accel check`."
            yield f"On {device}, accel cannot use its kernel for {', '.join(ops)} ({reason}). {remedy}"
    unfit = [patch for patch in status.patches if patch.cause and patch.cause not in HARMLESS]
    for reason, names in _by_reason((patch.reason, patch.name) for patch in unfit).items():
        remedy = "Upgrade accel, or install one of the tested releases that accel's manual lists."
        yield f"accel cannot apply the patch {', '.join(names)} ({reason}), so the original code runs. {remedy}"


def has_its_device(backend: BackendStatus, devices: list[torch.device]) -> bool:
    """Also where PyTorch cannot see the device, as in a build for the CPU, or if its extension fails to load."""
    kind = backend.device_type
    has_files = kind in _DEVICE_FILES and any(Path("/dev").glob(_DEVICE_FILES[kind]))
    has_broken_extension = _patching.is_installed(f"torch_{kind}") and f"torch_{kind}" not in sys.modules
    return any(device.type == kind for device in devices) or has_files or has_broken_extension


def failed_kernels(status: Status, device: torch.device) -> dict[str, list[str]]:
    off = switched_off()
    wanted = [kernel for kernel in status.kernels if kernel.op not in off.ops and kernel.backend not in off.backends]
    return _by_reason((k.reason, k.op) for k in wanted if k.state == "off" and k.device == str(device))


def _by_reason(failures: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for reason, name in dict.fromkeys(failures):
        names.setdefault(reason, []).append(name)
    return names
