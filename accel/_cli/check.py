"""Test every kernel against float64, forward and backward, and a tiny model against stock."""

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

Row = tuple[str, str, str]  # verdict, subject, detail


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="npu, cuda:1, cpu and so on (default: the first accelerator, or the CPU)")


def run(options: argparse.Namespace) -> int:
    device = machine.choose_device(options.device)
    print(machine.report([device]), "\nChecks (errors are relative L2)", sep="\n", flush=True)
    verdicts = []
    for verdict, subject, detail in _rows(device):
        print(f"  {verdict:7}  {subject:32}  {detail}", flush=True)
        verdicts.append(verdict)
    print(f"\n{dataclasses.replace(accel.status(), kernels=()).details()}\n")
    print(f"{verdicts.count('ok')} ok, {verdicts.count('FAILED')} failed, {verdicts.count('skipped')} skipped")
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
        yield "FAILED", "kernels", f"none can run on {device}; the reasons follow"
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
        return "skipped", subject, f"the device cannot make the inputs: {describe(error)}"
    try:
        for name, args in samples.items():  # noqa: B007  (the handler names the sample)
            backward = bool(op.differentiable) and not candidate.objection(op.needing_gradients(args), backward=True)
            if not backward and (reason := candidate.objection(args, backward=False)):
                if candidate.failure:
                    return "FAILED", subject, f"switched off: {reason}"
                refusals.append(reason)
                continue
            errors += compare(op, functools.partial(candidate.run, backward=backward), args, backward=backward)
            directions.add("forward and backward" if backward else "forward")
    except Exception as error:
        return "FAILED", subject, f"{name}: {describe(error)}"
    if not errors:
        return "skipped", subject, refusals[0]
    worst = max(errors, key=lambda error: error.ours / error.allowed)
    served = f"{len(samples) - len(refusals)} of {len(samples)} inputs, {min(directions)}"
    return "ok", subject, f"{served}; error {worst.ours:.2e}, {worst.beside}"


def _check_model(subject: str, model_type: str, device: torch.device) -> Row:
    model, batch = tiny_model.build(model_type).to(device), tiny_model.batch(device)
    restore_stock()
    with full_fp32(device):
        try:
            stock = tiny_model.train_and_generate(model, batch)
        except Exception as error:
            raise Unavailable(f"the stock model cannot run here: {describe(error)}") from error
        calls = sum(kernel.calls for kernel in accel.patch_all(strict=True).kernels)
        patched = tiny_model.train_and_generate(model, batch)
    calls = sum(kernel.calls for kernel in accel.status().kernels) - calls
    if not calls:
        raise Unavailable("it ran on no kernel")
    differences = {name: relative_error(patched[name], value) for name, value in stock.items()}
    for name, difference in differences.items():
        if not difference <= 1e-4:
            raise Disagreement(f"{name} differs from stock's by {difference:.1e}")
    detail = f"fp32 loss, gradients and generation within {max(differences.values()):.1e} of stock"
    return "ok", subject, f"{detail}; {calls} kernel calls"
