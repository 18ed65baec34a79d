"""Values for the replays of the real `torch.npu.NPUGraph`, whose streams and memory pool are torch_npu's own.

During a capture, operators go through the vendor's C++, which allocates their outputs and computes nothing. The host's
version of each is kept, with the numbers and the addresses that it was given, and a replay runs those. A
host-device sync, or a copy to or from the host, fails the capture (see `ascend_runtime`).
"""

import collections
import ctypes
import functools
import traceback

import torch
from torch.utils._python_dispatch import _disable_current_modes

_launches = collections.defaultdict(list)  # by graph


@functools.cache
def runtime():
    return ctypes.CDLL("libascendcl.so")


def install():
    ctypes.c_void_p.in_dll(runtime(), "replay").value = ctypes.cast(_replay, ctypes.c_void_p).value


def is_capturing():
    """Asking torch_npu alone would initialise the device."""
    return bool(ctypes.c_void_p.in_dll(runtime(), "capturing_stream")) and torch.npu.is_current_stream_capturing()


def record(launch):
    _launches[ctypes.c_long.in_dll(runtime(), "captures").value].append(launch)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def _replay(graph):
    try:
        with _disable_current_modes(), torch.inference_mode(), torch._C._DisableAutocast():
            for launch in _launches[graph]:
                launch()
    except Exception:
        traceback.print_exc()
        return 1  # which torch_npu raises
    return 0
