"""Last words before SIGTERM ends the process.

A handler from `signal.signal` would not do: the program would see it, and it runs only once the main thread is back in
Python. faulthandler's is in C and unknown to `signal.getsignal`, and what it writes to a pipe can wake a thread.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from signal import SIGTERM

_GRACE_SECONDS = 2
_handler_in_c = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))  # None by default


class Watch:
    """In this process and its forks, unless the program handles or ignores the signal."""

    def __init__(self, last_words: Callable[[], None]) -> None:
        self.last_words = last_words
        self.handler: int | None = None
        self.identity: os.stat_result | None = None  # of this process's pipe
        self.masks = threading.local()
        # Until a fork has a pipe of its own, a signal for it would wake its parent.
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._start)
        self._block()
        self._start()

    def _block(self) -> None:
        self.masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self.masks.before)

    def _start(self) -> None:
        """With all signals blocked. The thread inherits that, so it takes none of the program's."""
        self._restore_the_default()
        self.identity = None
        if _handler_in_c(SIGTERM) is None:
            self.pipe, other_end = os.pipe()
            self.identity = os.fstat(self.pipe)
            os.set_blocking(other_end, False)  # the tracebacks of many threads would fill it
            faulthandler.unregister(SIGTERM)  # it does not know if the program has put the default back
            faulthandler.register(SIGTERM, other_end)
            self.handler = _handler_in_c(SIGTERM)
            threading.Thread(target=self._wait, name="accel SIGTERM", daemon=True).start()
        self._unblock()

    def _restore_the_default(self) -> None:
        if self.handler and self.handler == _handler_in_c(SIGTERM):
            faulthandler.unregister(SIGTERM)
        self.handler = None

    def _has_arrived(self, timeout: float | None) -> bool:
        with contextlib.suppress(OSError):  # a daemon closes all its files, and may then open others
            if self.identity and wait([self.pipe], timeout):
                return os.path.samestat(os.fstat(self.pipe), self.identity)
        return False

    def _wait(self) -> None:
        if self._has_arrived(timeout=None):
            speaker = threading.Thread(target=self.last_words, daemon=True)
            speaker.start()
            speaker.join(_GRACE_SECONDS)
        self.stop()

    def stop(self) -> None:
        """Puts the default back, and dies if the signal has come."""
        self._restore_the_default()
        if self._has_arrived(timeout=0):
            os.kill(os.getpid(), SIGTERM)
