"""Run a script, a module or a launcher with patch_all() in effect, also in the Python processes that it starts."""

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for option in ("only", "skip"):
        add(f"--{option}", action="append", default=[], metavar="A,B", help=f"as patch_all({option}=...)")
    for option in switches():
        add(f"--{option.replace('_', '-')}", action="store_true", help=f"as patch_all({option}=True)")
    add("--quiet", action="store_true", help="print neither the line at patching nor the summary at exit")
    add("--report", type=Path, metavar="FILE", help="write each process's status there at exit, as a line of JSON")
    add("-m", action="store_true", dest="is_module", help="what follows is a module, as for python -m")
    add("program", nargs=argparse.REMAINDER, help="a script, or a command such as torchrun, and then its arguments")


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
        raise Unavailable("name what to run: accel run script.py, or accel run -m module")
    python = [sys.executable]
    if getattr(sys.stdout, "write_through", False):  # as torchrun starts its ranks
        python.append("-u")
    if is_module:
        return [*python, "-m", *words]
    script, program = Path(words[0]), shutil.which(words[0]) or shutil.which(Path(words[0]).absolute())
    if script.suffix != ".py" and (command := scripts.command(program or words[0], is_executable=bool(program))):
        return [*command, *words[1:]]
    if not script.exists():
        raise Unavailable(f"{script} is no file and no command")
    return [*python, *words]
