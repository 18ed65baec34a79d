"""What one Python process under `accel run` does and says. It imports accel only once a model's package is imported."""

import atexit
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

_NO_MODEL = "no model was patched, since the program ran no supported model. `accel doctor` lists the supported ones"


class Process:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        # The processes of a run tell each other through a file what has been said, and whether a model has run.
        self.notes = Path(request["notes"])
        self.is_first = os.getpid() == request["pid"]
        self.is_fork = False
        self.is_patched = False
        self.has_reported = False
        self.reporting = threading.RLock()

    @property
    def is_worker(self) -> bool:
        """A fork, or one of multiprocessing's own processes, which it starts by `python -c`."""
        return self.is_fork or any(word.startswith("from multiprocessing.") for word in sys.orig_argv)

    def start(self) -> None:
        from wrapt import register_post_import_hook

        # If the script imports accel first, this still comes before its own calls, which therefore hold.
        register_post_import_hook(self._patch, "accel")
        for package in self.request["packages"]:
            register_post_import_hook(_import_accel, package)
        if self.is_first:
            self._note("the first process is Python")
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)

    def _patch(self, accel: Any) -> None:
        status = accel.patch_all(**self.request["options"])
        self.record = importlib.import_module("accel._api._process")
        self.sigterm = importlib.import_module("_accel_sigterm").Watch(self._report)
        self.is_patched = True
        self._report_at_os_exit()
        if self._rank() == 0 and self._is_first_to("announce"):
            named = [f"{name}={value}" for name, value in self.request["options"].items() if value]
            if all(patch.state == "skipped" for patch in status.patches):
                self._note("accel is off")
                self._say(f"nothing is patched, since {status.patches[0].reason} (version {accel.__version__})")
            else:
                self._say(f"running with patch_all({', '.join(named)}), version {accel.__version__}")

    def _after_fork(self) -> None:
        self.is_first = False
        self.is_fork = True
        self.has_reported = False
        self.reporting = threading.RLock()
        if self.is_patched:
            self.record.forget_the_parent()

    def _report_at_os_exit(self) -> None:
        """That is how forks end, and it runs no exit handler."""
        stock_exit = os._exit

        @functools.wraps(stock_exit)
        def report_and_exit(status: int) -> None:
            try:
                self._report()
                self.sigterm.stop()
            finally:
                stock_exit(status)

        for module in ("os", os.name):  # pickle looks it up in the second
            vars(sys.modules[module])["_exit"] = report_and_exit

    def _at_exit(self) -> None:
        # A launcher ends last, and speaks for its ranks. Under a shell script, no process knows that it is the last.
        has_last_word = self.is_first or (self.is_patched and not self._noted("the first process is Python"))
        has_run = self._noted("a model has run") or (self.is_patched and self.record.has_run(self.is_fork))
        is_explained = has_run or self._noted("accel is off")
        if has_last_word and not self.is_worker and not is_explained and self._rank() == 0:
            self._say(_NO_MODEL)
        self._report(may_wait=True)
        if self.is_patched:
            self.sigterm.stop()

    def _report(self, *, may_wait: bool = False) -> None:
        """Once, though a pool's worker is often terminated while it exits. Only an orderly exit waits for a device."""
        with self.reporting:
            if self.is_patched and not self.has_reported:
                self.has_reported = True
                self._write_status(may_wait)
            if self.is_first:
                self.notes.unlink(missing_ok=True)

    def _write_status(self, may_wait: bool) -> None:
        has_run, rank = self.record.has_run(self.is_fork), self._rank()
        if self.is_worker and not has_run:
            return
        fields, summary = self.record.last_status(may_wait)
        if self.request["report"]:
            _append(self.request["report"], json.dumps({"pid": os.getpid(), "rank": rank, **fields}))
        if has_run:
            self._note("a model has run")
            if rank == 0 and (not self.is_worker or self._is_first_to("speak for the workers")):
                self._say(*summary)

    def _rank(self) -> int:
        if self.is_patched:
            return int(self.record.last_rank())
        return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0

    def _say(self, *lines: str) -> None:
        if not self.request["quiet"]:
            print("".join(f"accel: {line}\n" for line in lines), end="", file=sys.stderr, flush=True)

    def _note(self, fact: str) -> None:
        with contextlib.suppress(OSError):  # another machine may lack the folder
            _append(self.notes, f"{fact}: {os.getpid()}")

    def _noted(self, fact: str) -> list[int]:
        """The processes that have noted it, in order."""
        try:
            lines = self.notes.read_text("utf-8").splitlines()
        except OSError:
            return []
        return [int(pid) for noted, _, pid in (line.partition(": ") for line in lines) if noted == fact and pid]

    def _is_first_to(self, act: str) -> bool:
        self._note(act)
        return self._noted(act)[:1] in ([], [os.getpid()])


def _append(file: Path | str, line: str) -> None:
    with Path(file).open("ab", buffering=0) as stream:  # in one write, since other processes append too
        stream.write(f"{line}\n".encode())


def _import_accel(package: ModuleType) -> None:
    if "accel" in sys.modules or importlib.util.find_spec("accel"):
        importlib.import_module("accel")
    else:
        message = f"{package.__name__} is not patched, since accel is not installed for {sys.executable}"
        print(f"accel: {message}", file=sys.stderr)
