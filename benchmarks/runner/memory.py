"""The most memory that a step holds."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch


@contextlib.contextmanager
def peak_memory(device: torch.device, idle_bytes: int) -> Iterator[dict[str, float]]:
    """Yields metrics, which on exit hold the peak, weights included."""
    metrics: dict[str, float] = {}
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        yield metrics
        metrics["peak_bytes"] = module.max_memory_allocated(device)
        module.empty_cache()  # for the implementation whose turn is next
        return
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        yield metrics
    else:
        yield metrics
        metrics["peak_bytes"] = host_bytes("VmHWM") - idle_bytes


def host_bytes(field: str) -> int:
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0
