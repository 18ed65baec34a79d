"""Report whether accel works on this machine, and how to fix any problem."""

import argparse
import dataclasses
import json
import os
import sys
import textwrap
from collections.abc import Iterator

import torch

import accel
from accel._api import _machine as machine
from accel._api._status import Status
from accel._cli import diagnosis, host_settings
from accel._dispatch._accuracy import maker
from accel._dispatch._select import is_offered, select, why_no_gain
from accel._models._families import FAMILIES
from accel._registry._op import OPS, Op
from accel._splicing import _patching
from accel._support._log import describe
from accel._support._text import table

DESCRIPTION = """Report whether accel works on this machine.

The command names the device, tests each kernel on one small input, and lists the libraries that accel patches. It then
describes each problem that it found, and how to fix it. `accel check` tests the kernels more thoroughly.

It exits with status 0 even if it finds a problem. In a script, read the "problems" list that --json prints."""

_DISTRIBUTIONS = {"liger_kernel": "liger-kernel", "swift": "ms-swift", "vllm_ascend": "vllm-ascend"}
_OPS_LEGEND = """

  The last column says what runs for a typical input. "Reference" is accel's plain PyTorch version of the op.
  "Stock" is the code that runs without accel. "Through" names the smaller ops that the op is built from."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = {
        "--details": "Also list the package versions, what runs each op, the state of each patch, "
        "and advice on environment variables",
        "--diff": "Also print each patched function as a diff against its original code",
        "--json": "Print the whole report as JSON, including the details",
    }
    for flag, effect in flags.items():
        parser.add_argument(flag, action="store_true", help=f"{effect} (default: off).")


def run(options: argparse.Namespace) -> int:
    problems = list(diagnosis.import_patched_modules())
    devices = machine.devices()
    # One device of each kind, since trying a device takes memory on it.
    tried = list({device.type: device for device in reversed(devices)}.values())
    in_use = tried[1:] or tried  # the CPU counts only where there is no accelerator
    ops: dict[str, dict[str, str]] = {name: {} for name in OPS}
    for device in tried if options.details or options.json else in_use:
        for op in OPS.values():
            try:
                ops[op.name][str(device)] = _served_by(op, device)
            except RuntimeError as error:
                ops[op.name][str(device)] = f"the device failed: {describe(error)}"
                problems.append(f"The device {device} failed ({describe(error)}). Check its driver and free memory.")

    status = accel.status()
    notes = host_settings.review(os.environ, {device.type for device in devices})
    problems += diagnosis.in_status(status, in_use)
    problems += [f"Change or unset {note.variable}, since {note.text}." for note in notes if note.kind != "advice"]
    problems = list(dict.fromkeys(problems))
    diffs = _patching.diffs() if options.diff else []

    if options.json:
        found = {"versions": machine.versions(), "devices": {str(d): machine.device_name(d) for d in devices}}
        facts = {**found, "ops": ops, **dataclasses.asdict(status), "problems": problems, "missing": _missing_extras()}
        facts["host_settings"] = [note._asdict() for note in notes]
        print(json.dumps(facts | ({"diffs": diffs} if options.diff else {}), indent=2))
        return 0

    sections = [_verdict(status, in_use)]
    sections.append("\n".join(["Problems", *(_wrap("  - ", p) for p in problems)]) if problems else "No problem found.")
    if options.details:
        sections += _details(status, devices, ops, notes)
    else:
        sections.append("Run `accel doctor --details` for versions, ops, patches and advice on environment variables.")
    print(*sections, *diffs, sep="\n\n")
    return 0


def _verdict(status: Status, devices: list[torch.device]) -> str:
    lines = []
    for device in devices:
        backends = [b.name for b in status.backends if b.device_type == device.type and b.state == "available"]
        served = f"the {' and the '.join(backends)} backend" if backends else "no backend"
        passed = sum(kernel.state == "active" for kernel in status.kernels if kernel.device == str(device))
        failed = sum(map(len, diagnosis.failed_kernels(status, device).values()))
        checks = f"{passed} passed a quick accuracy test" + (f", and {failed} failed" if failed else "")
        lines.append(_wrap("Device   ", f"{device} ({machine.device_name(device)}), with {served}"))
        lines.append(_wrap("Kernels  ", checks if passed or failed else "no kernel is in use"))
    for index, library in enumerate(list(_patched_libraries(status)) or ["nothing"]):
        lines.append(_wrap(" " * 9 if index else "Patched  ", library))
    if settings := [f"{name}={value}" for name in ("ACCEL_DISABLE", "ACCEL_SKIP") if (value := os.environ.get(name))]:
        lines.append(_wrap("Settings ", " ".join(settings)))
    return "\n".join(lines)


def _wrap(start: str, text: str) -> str:
    return textwrap.fill(text, 120, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False)


def _patched_libraries(status: Status) -> Iterator[str]:
    modules = dict.fromkeys(patch.module for patch in status.patches if patch.state == "applied")
    versions = machine.versions()
    for library in dict.fromkeys(map(diagnosis.package_of, modules)):
        name = f"{library} {versions.get(_DISTRIBUTIONS.get(library, library), '')}".strip()
        families = [f.model_type for f in FAMILIES if f.module in modules and diagnosis.package_of(f.module) == library]
        yield f"{name}: {', '.join(families)}" if families else name


def _details(
    status: Status, devices: list[torch.device], ops: dict[str, dict[str, str]], notes: list[host_settings.Note]
) -> Iterator[str]:
    """Without what does not apply here: absent devices and modules, and the patches that need an option."""
    patches = tuple(patch for patch in status.patches if patch.state != "pending" and patch.cause != "not asked for")
    backends = tuple(backend for backend in status.backends if diagnosis.has_its_device(backend, devices))
    yield machine.report(devices)
    yield table("Ops", [(op, f"on {device}", kernel) for op in ops for device, kernel in ops[op].items()]) + _OPS_LEGEND
    yield dataclasses.replace(status, patches=patches, backends=backends, kernels=()).details()
    if notes:
        yield table("Environment variables (accel does not change any of them)", notes)
    if devices[0].type != "cpu" and (missing := _missing_extras()):
        yield table("Optional packages that would help", list(missing.items()))


def _missing_extras() -> dict[str, str]:
    """By package, what is lost without it."""
    has_delta_nets = any(family.recurrent and family.module in sys.modules for family in FAMILIES)
    if not has_delta_nets or _patching.is_installed("fla"):
        return {}
    loss = "Qwen3.5 and Qwen4 are much slower on a GPU or NPU without it. The linear-attention extra installs it."
    return {"flash-linear-attention": loss}


def _served_by(op: Op, device: torch.device) -> str:
    """What runs for an ordinary input, after the first-use check. The optional ops are for bf16."""
    if op.optional and not is_offered(op.name, device):
        return "stock"
    sample = next(iter(op.samples(maker("cpu", torch.bfloat16 if op.optional else torch.float32)).values()))
    args = tuple(a.to(device) if isinstance(a, torch.Tensor) else a for a in sample)
    choice = select(op, args)
    if choice.candidate:
        return f"{choice.candidate.backend} kernel"
    if choice.composed:
        return f"through {' and '.join(op.built_from)}"
    reason = why_no_gain(op, device, args)
    return f"stock, or a kernel where that is faster ({reason})" if reason else "reference"
