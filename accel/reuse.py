"""The memory that `patch_all(reuse=True)` keeps between calls."""

from accel import _store

__all__ = ["clear", "set_budget"]


def set_budget(*, host_gib: float | None = None, device_gib: float | None = None) -> None:
    """Limits what this process keeps in host memory, and on each GPU or NPU. What is over the limit is evicted now.

    Args:
        host_gib: For processed images, and for all entries of a model on the CPU. None leaves the limit as it is.
        device_gib: For image features, keys and values on each device. Likewise.
    """
    given = {"host": host_gib, "device": device_gib}
    _store.set_budget({place: _store.in_bytes(f"{place}_gib", gib) for place, gib in given.items() if gib is not None})


def clear() -> None:
    """Frees all that this process has kept. Later calls keep their results as before."""
    _store.clear()
