"""A worker lives as long as the process that started it."""

import contextlib
import os
import signal
import threading

from accel.benchmarks.runner.worker import Worker
from helpers import start_python


def test_a_killed_parent_takes_along_a_stuck_worker_and_its_children():
    # SIGTERM and SIGHUP end the parent in the same way, with no chance to tidy up.
    parent = start_python("""
        from accel.benchmarks.runner.worker import Worker

        stuck = "import ctypes, os; ctypes.PyDLL(None).system(b'echo %d; sleep 600' % os.getpid())"  # with the GIL
        Worker().call(exec, stuck, seconds=600)
    """)
    worker = int(parent.stdout.readline())
    try:
        parent.kill()
        # They all hold the parent's output open, so it ends only when the last of them has.
        assert parent.communicate(timeout=60)[0] == ""
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)


def test_a_worker_outlives_the_thread_that_started_it():
    worker = Worker()
    starter = threading.Thread(target=worker.start)
    starter.start()
    starter.join()
    try:
        assert worker.call(os.getppid, seconds=60) == os.getpid()
    finally:
        worker.stop(patience=0)
