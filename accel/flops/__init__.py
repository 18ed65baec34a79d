"""Counts the floating-point operations (FLOPs) of a step, and computes model FLOPs utilisation (MFU).

MFU is the fraction of a device's peak throughput that a run achieves. Nothing here needs `accel.patch_all()`.
"""

from typing import TYPE_CHECKING, Any

from accel.flops._count import Flops, count
from accel.flops._peaks import mfu, peak_tflops

if TYPE_CHECKING:
    from accel.flops._callback import MFUCallback

__all__ = ["Flops", "MFUCallback", "count", "mfu", "peak_tflops"]


def __getattr__(name: str) -> Any:
    if name == "MFUCallback":  # its base class is in transformers, which `import accel` must not load
        from accel.flops._callback import MFUCallback

        return MFUCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
