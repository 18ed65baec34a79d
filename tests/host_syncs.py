"""Where in a model the host waits for a device that is not the CPU."""

import contextlib
import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READING = {"_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select", "item"}


def _running_layer():
    frame = sys._getframe()
    while frame := frame.f_back:
        name = type(frame.f_locals.get("self")).__name__ if frame.f_code.co_name == "forward" else ""
        if name.endswith(("DecoderLayer", "VisionBlock")):
            return name


class _Syncs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # which comes back with the plain tensors inside
        result = func(*args, **kwargs or {})
        if any(torch.is_tensor(t) and not t.is_cpu for t in tree_leaves(args)):
            name = func.overloadpacket.__name__
            if (name in _READING or (torch.is_tensor(result) and result.is_cpu)) and (layer := _running_layer()):
                self.counts[layer] += 1
        return result


@contextlib.contextmanager
def syncs_in_the_layers():
    """Yields their count, by the class of the text layer or vision block."""
    with _Syncs() as mode:
        yield mode.counts
