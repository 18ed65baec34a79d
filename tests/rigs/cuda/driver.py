"""The stand-in driver, and what tests can ask of it. Importing this loads it, so it has to come before PyTorch."""

import contextlib
import ctypes
import os
import sys

from rigs.cuda import build

assert "torch" not in sys.modules, "the CUDA rig has to be installed before PyTorch is imported"
PATH, _NVML, OPERATORS = build.libraries()
# Among the global symbols, its functions are found before those of cudart, cuBLAS and cuDNN.
library = ctypes.CDLL(PATH, ctypes.RTLD_GLOBAL)
library.rig_count.restype = ctypes.c_long
ctypes.CDLL(_NVML)

TO_HOST = 1 << 44  # as in driver.h
DRY = os.environ.get("RIG_DRY") == "1"
_LAGGING = [None, "default", "side"]


def count(event):
    """How often it has happened in this process.

    The events are a Triton kernel's name, "launches", "captured launches", "captures", "replays", "syncs",
    "copies to host", "copies to device" and "copies on device".
    """
    return library.rig_count(event.encode())


@contextlib.contextmanager
def counting(*events):
    """Yields a dict, which on exit has how often each event happened inside."""
    counts, before = {}, {event: count(event) for event in events}
    yield counts
    counts.update({event: count(event) - before[event] for event in events})


@contextlib.contextmanager
def lagging(streams):
    """The "default" stream, or the "side" streams, do their work only when something waits for it."""
    library.rig_lag(_LAGGING.index(streams))
    try:
        yield
    finally:
        library.rig_lag(_LAGGING.index(None))
