"""Run a script or a launcher with accel, without changing its code."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NoReturn

from accel._cli import scripts
from accel._registry._discovery import registry
from accel._registry._options import resolve, switches, switches_in_environment
from accel._support._log import Unavailable

DESCRIPTION = """Run a script, a module or a launcher such as torchrun with accel, without changing its code.

The command calls accel.patch_all() in the program, and in every Python process that the program starts. It prints one
line when it patches, and a summary of what was fused when the program ends. The exit status is that of the program.

Put accel's options before the program. Everything after the program's name is passed to the program, as in
`accel run --fused-loss train.py --epochs 3`."""

_SWITCHES = {
    "compact": "Skip padding, and compute a prompt or an image only once if several sequences of a batch share it. "
    "The outputs at padded positions differ from stock's",
    "fused_loss": "Compute the training loss without building the full logits, which saves memory. "
    "A training forward pass with labels then returns no logits",
    "keep_groups": "Make TRL and verl keep all the answers to a prompt in one optimiser step. "
    "This changes the course of the training run",
    "mixed_batches": "Keep the ranks of distributed training in step when their batches mix text, images and video",
    "reuse": "Keep processed images, image features and the KV cache between calls, so that repeats are not recomputed",
    "uint8_pixels": "Make the processor return pixels as uint8, which the model normalises on its device",
    "strict": "Raise an error, instead of logging a warning, if a patch does not fit the installed code",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    lists = {
        "only": "Use only the patches, ops and backends with these names (default: use all of them).",
        "skip": "Switch off the patches, ops and backends with these names (default: none).",
    }
    for option, effect in lists.items():
        add(f"--{option}", action="append", default=[], metavar="A,B", help=effect)
    for option in switches():
        effect = _SWITCHES.get(option, f"Turn on the patch {option}, which a plugin provides")
        add(f"--{option.replace('_', '-')}", action="store_true", help=f"{effect} (default: off).")
    add(
        "--quiet",
        action="store_true",
        help="Do not print the line at the start or the summary at the end. Warnings still appear (default: off).",
    )
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help="Write the full status of each process to FILE when it exits, as one line of JSON. "
        "The file is emptied first (default: write no file).",
    )
    add(
        "-m",
        action="store_true",
        dest="is_module",
        help="Run the program as a module, as `python -m` does (default: off).",
    )
    add("program", nargs=argparse.REMAINDER, help="Name the script, module or command to run, and then its arguments.")


def run(options: argparse.Namespace) -> NoReturn:
    """This process becomes the program, so that its arguments, signals, tracebacks and exit status are Python's own."""
    command = _command(options.program[options.program[:1] == ["--"] :], options.is_module)
    try:
        resolve(options.only, options.skip)
        from_environment = switches_in_environment()
    except ValueError as error:
        raise Unavailable(str(error)) from error
    request = {
        "options": {name: getattr(options, name) for name in ("only", "skip", *switches())} | from_environment,
        "packages": sorted({patch.module.partition(".")[0] for patch in registry().patches}),
        "quiet": options.quiet,
        "report": options.report and _emptied(options.report),
        "pid": os.getpid(),
        "notes": str(Path(tempfile.gettempdir(), f"accel-run-{uuid.uuid4().hex}")),
    }
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]))
    try:
        os.execve(command[0], command, os.environ | {"PYTHONPATH": path, "_ACCEL_RUN": json.dumps(request)})
    except OSError as error:
        raise Unavailable(f"cannot run {command[0]}: {error.strerror}") from error


def _emptied(report: Path) -> str:
    """Now, so that a mistake in its path does not show only after the training."""
    try:
        report.write_bytes(b"")
    except OSError as error:
        raise Unavailable(f"cannot write the report to {report}: {error.strerror}") from error
    return str(report.absolute())


def _command(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise Unavailable("name what to run, as in `accel run script.py` or `accel run -m module`")
    python = [sys.executable]
    if getattr(sys.stdout, "write_through", False):  # as torchrun starts its ranks
        python.append("-u")
    if is_module:
        return [*python, "-m", *words]
    script, program = Path(words[0]), shutil.which(words[0]) or shutil.which(Path(words[0]).absolute())
    if script.suffix != ".py" and (command := scripts.command(program or words[0], is_executable=bool(program))):
        return [*command, *words[1:]]
    if not script.exists():
        raise Unavailable(f"{script} is neither a file nor a command on the PATH")
    return [*python, *words]
