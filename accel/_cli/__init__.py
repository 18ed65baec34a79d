"""The `accel` command."""

import argparse
import shlex
import sys
from collections.abc import Sequence

from accel._api import _vllm
from accel._cli import bench, check, convert_experts, demo, doctor, run
from accel._registry._options import resolve
from accel._support._log import Unavailable
from accel._support._text import printable
from accel._version import VERSION


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("accel", description="Fused kernels for Qwen3-VL on Ascend NPU, CUDA and CPU.")
    parser.add_argument("--version", action="version", version=f"accel {VERSION}")
    commands = parser.add_subparsers(required=True, title="commands", dest="command")
    for module in (demo, doctor, check, bench, run, convert_experts):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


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
