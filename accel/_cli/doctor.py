"""Show the devices, the versions, the kernel for each op, the state of each patch, and advice on host settings."""

import argparse
import dataclasses
import json
import os
import sys

import torch

import accel
from accel._api import _machine as machine
from accel._api._status import table
from accel._cli import host_settings
from accel._dispatch._accuracy import maker
from accel._dispatch._select import is_offered, select, why_no_gain
from accel._models._families import FAMILIES
from accel._models._released import MODEL_TYPES
from accel._registry._op import OPS, Op
from accel._splicing import _patching
from accel._support._log import Unavailable
from accel._support._runtime import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--diff", action="store_true", help="show the code that runs, against the stock code")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _is_later_family(error: BaseException | None) -> bool:
    """Whether transformers merely predates a sibling of Qwen3-VL."""
    folder, _, model_type = str(error.name if isinstance(error, ModuleNotFoundError) else "").rpartition(".")
    return folder == "transformers.models" and model_type not in MODEL_TYPES


def _missing_extras() -> dict[str, str]:
    """By package, what is lost without it."""
    has_delta_nets = any(family.recurrent and family.module in sys.modules for family in FAMILIES)
    if not has_delta_nets or _patching.is_installed("fla"):
        return {}
    loss = "on a GPU or NPU, Qwen3.5 and Qwen4 are much slower without it. It comes with the linear-attention extra"
    return {"flash-linear-attention": loss}


def run(options: argparse.Namespace) -> int:
    patches = [p for p in accel.patch_all().patches if _patching.is_installed(p.module)]
    problems = [] if patches else ["there is nothing to patch: neither transformers nor vllm is installed"]
    for module in dict.fromkeys(p.module for p in patches if p.state == "pending"):
        try:
            require(module)
        except Unavailable as error:
            problems += [] if _is_later_family(error.__cause__) else [str(error)]

    devices = machine.devices()
    # One device of each kind, since trying a device takes memory on it.
    tried = {device.type: device for device in reversed(devices)}.values()
    ops = {op.name: {str(device): _served_by(op, device) for device in tried} for op in OPS.values()}
    status, diffs = accel.status(), _patching.diffs() if options.diff else []

    advice = host_settings.review(os.environ, {device.type for device in devices})
    missing = _missing_extras()

    if options.json:
        found = {"versions": machine.versions(), "devices": {str(d): machine.device_name(d) for d in devices}}
        facts = {**found, "ops": ops, **dataclasses.asdict(status), "problems": problems, "missing": missing}
        facts["host_settings"] = [note._asdict() for note in advice]
        print(json.dumps(facts | ({"diffs": diffs} if options.diff else {}), indent=2))
    else:
        rows = [(op, f"on {device}", kernel) for op, kernels in ops.items() for device, kernel in kernels.items()]
        sections = [machine.report(devices), table("Ops", rows), dataclasses.replace(status, kernels=()).details()]
        sections += [table("Host settings (accel changes none)", advice)] if advice else []
        sections += [table("Not installed", list(missing.items()))] if missing else []
        sections += [table("Problems", [[problem] for problem in problems])] if problems else []
        print(*sections, *diffs, sep="\n\n")
    return 0


def _served_by(op: Op, device: torch.device) -> str:
    """What runs for an ordinary input, after the first-use check. The optional ops are for bf16."""
    if op.optional and not is_offered(op.name, device):
        return "stock"
    sample = next(iter(op.samples(maker("cpu", torch.bfloat16 if op.optional else torch.float32)).values()))
    try:
        args = tuple(a.to(device) if isinstance(a, torch.Tensor) else a for a in sample)
        choice = select(op, args)
    except RuntimeError as error:
        return f"the device failed: {str(error).splitlines()[0]}"
    if choice.candidate:
        return f"{choice.candidate.backend} kernel"
    if choice.composed:
        return f"through {' and '.join(op.built_from)}"
    reason = why_no_gain(op, device, args)
    return f"stock, or a kernel where it gains: {reason}" if reason else "reference"
