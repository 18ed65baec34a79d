"""A process to measure in. It keeps implementations apart, and can be stopped or die without ending the run."""

import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from accel._support._log import Unavailable, describe


class Failed(Exception):
    """The message is the reason to show in place of figures."""


class Worker:
    """Starts at its first call, and again after it has been stopped."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        try:
            self.start()
            self._pipe.send((function, args))
            if not self._pipe.poll(max(seconds, 0)):
                self.stop(patience=0)
                raise TimeoutError
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            status = self._process.exitcode
            self.stop()
            if status == -signal.SIGKILL:
                raise Failed("its process was killed, probably for lack of memory") from None
            raise Failed(f"its process crashed with status {status}") from None
        if error:
            reason, expected = error
            if not expected:  # its allocator may hold the whole device, or its context may be broken for good
                self.stop()
            raise Failed(reason)
        return result

    def start(self) -> None:
        """Apart from `call`, so that importing torch is not held against a row's time limit."""
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
            with contextlib.suppress(EOFError):  # the call will say how it died
                self._pipe.recv()

    def stop(self, patience: float = 5) -> None:
        if self._process:
            self._pipe.close()  # an idle worker then leaves by itself, and tidies up
            self._process.join(patience)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it has started
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Connection) -> None:
    os.setsid()
    _end_with_parent()
    with contextlib.suppress(OSError):  # if memory runs out, this is the process to lose
        Path("/proc/self/oom_score_adj").write_text("1000")
    if (os.cpu_count() or 1) <= 4:  # Inductor's pool starts in the background, and would slow the rows timed meanwhile
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Failures and fallbacks go into the rows; other chatter would only tear the progress bar.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            function, args = pipe.recv()
            pipe.send(_attempt(function, args))


def _end_with_parent() -> None:
    """Kill this process and all that it starts once the parent has gone, even if that had no time to `stop` it.

    The parent holds the other end of the sentinel, a pipe. A process watches it, since a thread would not run while
    a stuck call holds the GIL. Linux's parent-death signal would miss the children, and follows the parent's thread.
    """
    parent = multiprocessing.parent_process()
    assert parent
    subprocess.Popen(["/bin/sh", "-c", "read -r line; kill -s KILL 0"], stdin=parent.sentinel)


def _attempt(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, tuple[str, bool] | None]:
    """The result; or why there is none, and whether that was foreseen."""
    try:
        return function(*args), None
    except Exception as error:
        reason = describe(error)
        if isinstance(error, MemoryError) or "out of memory" in reason or "can't allocate memory" in reason:
            return None, ("out of memory", False)
        return None, (reason, True) if isinstance(error, Unavailable) else (reason[:300], False)
