"""Controls the memory that `accel.patch_all(reuse=True)` keeps between calls.

That memory holds processed images, image features and the KV cache of earlier prompts.
"""

from accel import _store

__all__ = ["clear", "set_budget"]


def set_budget(*, host_gib: float | None = None, device_gib: float | None = None) -> None:
    """Limits the memory that this process keeps for reuse.

    Both limits start at 4 GiB. Entries over a new limit are evicted at once, the least recently used first. Whatever
    the limit is, accel never keeps more memory than it leaves free.

    Args:
        host_gib: The limit on host memory, in GiB. It covers processed images, and everything that is kept for a model
            on the CPU. None leaves the limit unchanged.
        device_gib: The limit on each GPU or NPU, in GiB. It covers image features and the KV cache. None leaves the
            limit unchanged.

    Raises:
        ValueError: If a limit is negative, infinite or not a number.
    """
    given = {"host": host_gib, "device": device_gib}
    _store.set_budget({place: _store.in_bytes(f"{place}_gib", gib) for place, gib in given.items() if gib is not None})


def clear() -> None:
    """Frees everything that this process has kept for reuse. Reuse stays on, so later calls keep new entries."""
    _store.clear()
