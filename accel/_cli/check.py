"""Test that the kernels give correct results on this device."""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Iterator

import torch

import accel
from accel._api import _machine as machine
from accel._api._patch_all import restore_stock
from accel._context import entered
from accel._dispatch._accuracy import Disagreement, compare, full_fp32, maker, relative_error
from accel._dispatch._conditions import Check
from accel._dispatch._select import candidates_for, switched_off
from accel._dispatch._verify import Candidate
from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from accel._registry._op import FLOATS, OPS
from accel._support._log import Unavailable, describe

DESCRIPTION = """Test that accel's kernels give correct results on this device.

The command runs every kernel in fp32, bf16 and fp16, forward and backward, and compares the results with a reference
computed in float64. It then trains and generates with tiny models, with and without accel, and compares those results.

It exits with status 1 if a test fails, or if no kernel can run. Include its output when you report a bug."""

_TITLE = """Checks
  Each kernel is listed by backend, op and dtype. Its error is the relative L2 distance from a float64 reference.
  To pass, that error must be close to the error shown after it. "Stock" is the code that runs without accel.
"""

Row = tuple[str, str, str]  # verdict, subject, detail


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="Test this device, such as cpu, cuda:1 or npu (default: the first GPU or NPU, or else the CPU).",
    )


def run(options: argparse.Namespace) -> int:
    device = machine.choose_device(options.device)
    print(machine.report([device]), _TITLE, sep="\n\n", flush=True)
    verdicts = []
    for verdict, subject, detail in _rows(device):
        print(f"  {verdict:7}  {subject:36}  {detail}", flush=True)
        verdicts.append(verdict)
    print(f"\n{dataclasses.replace(accel.status(), kernels=()).details()}\n")
    passed, failed, skipped = map(verdicts.count, ("ok", "FAILED", "skipped"))
    print(f"Checks: {passed} passed, {failed} failed, {skipped} skipped.")
    return int("FAILED" in verdicts)


def _rows(device: torch.device) -> Iterator[Row]:
    ops = [op for op in OPS.values() if op.name not in switched_off().ops]
    candidates = [candidate for op in ops for candidate in candidates_for(op, device)]
    kernels_per_op = collections.Counter((candidate.backend, candidate.op.name) for candidate in candidates)
    for candidate in candidates:
        is_alone = kernels_per_op[candidate.backend, candidate.op.name] == 1
        name = candidate.op.name if is_alone else candidate.kernel.name
        for dtype in FLOATS:
            with entered(Check()):
                row = _check_kernel(f"{candidate.backend} {name} {machine.dtype_name(dtype)}", candidate, dtype)
            yield row
    if not any(candidate.passed or candidate.failure for candidate in candidates):
        yield "FAILED", "kernels", f"no kernel can run on {device}; the tables below give the reasons"
        return
    for model_type in MODEL_TYPES:
        subject = f"tiny {model_type}"
        try:
            yield _check_model(subject, model_type, device)
        except Unavailable as error:
            yield "skipped", subject, str(error)
        except Exception as error:
            yield "FAILED", subject, describe(error)


def _check_kernel(subject: str, candidate: Candidate, dtype: torch.dtype) -> Row:
    op = candidate.op
    errors, refusals, directions = [], [], set()
    try:
        samples = op.samples(maker(candidate.device, dtype))
    except RuntimeError as error:
        return "skipped", subject, f"the test inputs cannot be created on this device: {describe(error)}"
    try:
        for name, args in samples.items():  # noqa: B007  (the handler names the sample)
            backward = bool(op.differentiable) and not candidate.objection(op.needing_gradients(args), backward=True)
            if not backward and (reason := candidate.objection(args, backward=False)):
                if candidate.failure:
                    return "FAILED", subject, f"accel switched this kernel off, since {reason}"
                refusals.append(reason)
                continue
            errors += compare(op, functools.partial(candidate.run, backward=backward), args, backward=backward)
            directions.add("forward and backward" if backward else "forward")
    except Exception as error:
        return "FAILED", subject, f"on the test input {name!r}: {describe(error)}"
    if not errors:
        return "skipped", subject, refusals[0]
    worst = max(errors, key=lambda error: error.ours / error.allowed)
    served = f"{len(samples) - len(refusals)} of {len(samples)} inputs, {min(directions)}"
    return "ok", subject, f"{served}; error {worst.ours:.2e}, against {worst.beside}"


def _check_model(subject: str, model_type: str, device: torch.device) -> Row:
    model, batch = tiny_model.build(model_type).to(device), tiny_model.batch(device)
    restore_stock()
    with full_fp32(device):
        try:
            stock = tiny_model.train_and_generate(model, batch)
        except Exception as error:
            raise Unavailable(f"the model cannot run on this device even without accel: {describe(error)}") from error
        calls = sum(kernel.calls for kernel in accel.patch_all(strict=True).kernels)
        patched = tiny_model.train_and_generate(model, batch)
    calls = sum(kernel.calls for kernel in accel.status().kernels) - calls
    if not calls:
        raise Unavailable("the model called none of accel's kernels")
    differences = {name: relative_error(patched[name], value) for name, value in stock.items()}
    for name, difference in differences.items():
        if not difference <= 1e-4:
            raise Disagreement(f"{name} differs from stock by {difference:.1e}")
    detail = f"the loss, gradients and generation in fp32 are within {max(differences.values()):.1e} of stock"
    return "ok", subject, f"{detail} ({calls} kernel calls)"
