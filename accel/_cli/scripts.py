"""What runs a file, going by its #! line and its name. A script need not have the execute bit."""

import codecs
import os
import re
import shutil
from pathlib import Path

from accel._support._log import Unavailable

_SHELLS = {".sh": "bash", ".bash": "bash", ".zsh": "zsh"}  # for a script with no #! line


def command(file: str, *, is_executable: bool) -> list[str] | None:
    """None if the file is for this Python to run."""
    line = _first_line(Path(file))
    is_from_windows = line.startswith(codecs.BOM_UTF8) or line.endswith(b"\r\n")
    text = os.fsdecode(line.removeprefix(codecs.BOM_UTF8))
    # As the kernel reads it: a program, and at most one argument.
    named = text[2:].strip().split(maxsplit=1) if text.startswith("#!") else []
    interpreter = named or _SHELLS.get(Path(file).suffix.lower(), "").split()
    if not interpreter:
        return [file] if is_executable else None
    if not is_executable and _mentions(interpreter, r"python[\d.]*"):
        return None
    if is_from_windows and _mentions(interpreter, r"(ba|da|k|z)?sh"):
        raise Unavailable(
            f"{file} has Windows line endings or a byte-order mark, which a shell misreads. Convert it with dos2unix"
        )
    if not (program := shutil.which(interpreter[0])):
        raise Unavailable(f"{file} needs {interpreter[0]}, which is not installed")
    if is_executable and named and not is_from_windows:
        return [file]  # so that the process has the script's name
    return [program, *interpreter[1:], file]


def _first_line(file: Path) -> bytes:
    if not (file.is_file() and os.access(file, os.R_OK)):  # reading a pipe would use it up
        return b""
    with file.open("rb") as opened:
        return opened.readline(4096)


def _mentions(interpreter: list[str], pattern: str) -> bool:
    """Any word may be the one, as in `/usr/bin/env -S bash -e`."""
    return any(re.fullmatch(pattern, Path(word).name) for part in interpreter for word in part.split())
