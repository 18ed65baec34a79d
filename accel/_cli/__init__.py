"""The `accel` command."""

import argparse
import sys
from collections.abc import Sequence

from accel._cli import check, demo, doctor
from accel._log import Unavailable
from accel._options import resolve
from accel._version import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("accel", description="Fused kernels for Qwen3-VL on Ascend NPU, CUDA and CPU.")
    parser.add_argument("--version", action="version", version=f"accel {VERSION}")
    commands = parser.add_subparsers(required=True, title="commands", dest="command")
    for name, module in {"demo": demo, "doctor": doctor, "check": check}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)

    try:
        resolve()  # a mistake in the environment is better found before any work
    except ValueError as error:
        return _fail(error)
    try:
        return int(options.run(options))
    except Unavailable as error:
        return _fail(error)


def _fail(error: Exception) -> int:
    print(f"accel: error: {error}", file=sys.stderr)
    return 2
