"""What one Python process under `accel run` does and says. It imports accel only once a model's package is imported."""

import atexit
import contextlib
import dataclasses
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_NO_MODEL = "no model was patched: none of a family that accel covers has run. `accel doctor` lists them"


class Process:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.pid, self.is_patched = request, os.getpid(), False
        # The processes of a run tell each other through a file what has been said, and whether a model has run.
        self.notes = Path(request["notes"])
        self.is_first = self.pid == request["pid"]

    def start(self) -> None:
        from wrapt import register_post_import_hook

        # If the script imports accel first, this still comes before its own calls, which therefore hold.
        register_post_import_hook(self._patch, "accel")
        for package in self.request["packages"]:
            register_post_import_hook(_import_accel, package)
        if self.is_first:
            self._note("the first process is Python")
        atexit.register(self._finish)

    def _patch(self, accel: Any) -> None:
        status, self.is_patched = accel.patch_all(**self.request["options"]), True
        if not self._is_noted("announced") and self._rank() == 0:
            self._note("announced")
            named = [f"{name}={value}" for name, value in self.request["options"].items() if value]
            is_off = all(patch.state == "skipped" for patch in status.patches)
            line = f"nothing is patched: {status.patches[0].reason}" if is_off else f"patch_all({', '.join(named)})"
            self._say(f"{line}, version {accel.__version__}")

    def _finish(self) -> None:
        if os.getpid() != self.pid:  # a fork
            return
        rank, has_run = self._rank(), False
        if self.is_patched:
            from accel._api._patch_all import with_advice
            from accel._api._summary import summary

            status = with_advice()
            uses_vllm = any(patch.state == "applied" and patch.module.startswith("vllm") for patch in status.patches)
            if has_run := bool(status.models or uses_vllm or any(kernel.calls for kernel in status.kernels)):
                self._note("a model has run")
                self._say(*summary(status) if rank == 0 else ())
            if self.request["report"]:
                _append(
                    self.request["report"], json.dumps({"pid": self.pid, "rank": rank, **dataclasses.asdict(status)})
                )
        # A launcher ends last, and speaks for its ranks. Under a shell script, no process knows that it is the last.
        has_last_word = self.is_first or (self.is_patched and not self._is_noted("the first process is Python"))
        if has_last_word and rank == 0 and not (has_run or self._is_noted("a model has run")):
            self._say(_NO_MODEL)
        if self.is_first:
            self.notes.unlink(missing_ok=True)

    def _rank(self) -> int:
        if not self.is_patched:
            return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0
        from accel._report._record import record
        from accel._support._log import rank as current_rank

        return next(iter(record.models.values()), None) or current_rank()  # by now the process group may be gone

    def _say(self, *lines: str) -> None:
        if not self.request["quiet"]:
            sys.stderr.write("".join(f"accel: {line}\n" for line in lines))

    def _note(self, fact: str) -> None:
        with contextlib.suppress(OSError):  # another machine may lack the folder
            _append(self.notes, fact)

    def _is_noted(self, fact: str) -> bool:
        return self.notes.exists() and fact in self.notes.read_text("utf-8")


def _append(file: Path | str, line: str) -> None:
    with Path(file).open("ab", buffering=0) as stream:  # in one write, since other processes append too
        stream.write(f"{line}\n".encode())


def _import_accel(package: ModuleType) -> None:
    if "accel" in sys.modules or importlib.util.find_spec("accel"):
        importlib.import_module("accel")
    else:
        print(f"accel: {package.__name__} is not patched: accel is not installed for {sys.executable}", file=sys.stderr)
