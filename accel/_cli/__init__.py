"""The `accel` command."""

import argparse
import shlex
import sys
import textwrap
from collections.abc import Sequence

from accel._api import _vllm
from accel._cli import bench, check, convert_experts, demo, doctor, run
from accel._registry._options import resolve
from accel._support._log import Unavailable
from accel._support._text import printable
from accel._version import VERSION

_DESCRIPTION = """accel speeds up Qwen3-VL and related models with fused kernels, on CPUs, CUDA GPUs and Ascend NPUs.

Start with `accel demo`. In the output of these commands, "stock" means the code that runs without accel."""
_EPILOG = """`accel COMMAND --help` describes a command and its options. Every command exits with status 2 if an
argument or an ACCEL_* environment variable is invalid."""


def new_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "accel", description=_wrapped(_DESCRIPTION), epilog=_wrapped(_EPILOG), formatter_class=layout
    )
    parser.add_argument("--version", action="version", version=f"accel {VERSION}", help="Print the version and exit.")
    commands = parser.add_subparsers(required=True, title="commands", dest="command")
    for module in (demo, doctor, check, bench, run, convert_experts):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        description = _wrapped(module.DESCRIPTION)
        command = commands.add_parser(
            name, help=module.__doc__, description=description, formatter_class=layout, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _wrapped(text: str) -> str:
    """argparse's own wrapping would join the paragraphs."""
    return "\n\n".join(textwrap.fill(paragraph, 78, break_on_hyphens=False) for paragraph in text.split("\n\n"))


def main(arguments: Sequence[str] | None = None) -> int:
    options = new_parser().parse_args(arguments)
    options.command_line = shlex.join(["accel", *(sys.argv[1:] if arguments is None else arguments)])

    try:
        resolve()  # a mistake in the environment is better found before any work
        _vllm.mode()
    except ValueError as error:
        return _fail(error)
    try:
        return int(options.run(options))
    except Unavailable as error:
        return _fail(error)


def _fail(error: Exception) -> int:
    print(f"accel: error: {printable(str(error))}", file=sys.stderr)
    return 2
