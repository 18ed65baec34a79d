"""How much memory a device has left."""

import contextlib
import re
from pathlib import Path

import torch

# Where Linux has a container's limit and use, in either version of control groups.
_GROUPS = {
    "/sys/fs/cgroup": ("memory.max", "memory.current"),
    "/sys/fs/cgroup/memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def free_memory(device: torch.device) -> int:
    """In bytes, with what PyTorch's allocator or the system has only cached. Zero if there is no telling."""
    if device.type != "cpu":
        api = getattr(torch, device.type)
        return int(api.mem_get_info(device)[0] + api.memory_reserved(device) - api.memory_allocated(device))
    try:
        free = 1024 * _total("MemAvailable:", Path("/proc/meminfo"))
    except OSError:
        return 0
    for folder, names in _GROUPS.items():  # a container is ended at its limit, with no error to catch
        with contextlib.suppress(OSError, ValueError):
            limit, used = (int(Path(folder, name).read_text()) for name in names)
            free = min(free, limit - used + _total("(?:in)?active_file", Path(folder, "memory.stat")))
    return free


def _total(key: str, file: Path) -> int:
    return sum(map(int, re.findall(rf"^{key} +(\d+)", file.read_text(), re.MULTILINE)))
