"""Launching, and the sizes of tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Four warps in which each thread holds 8 elements: one 128-bit access in bf16. Triton narrows the
# accesses of a smaller tile without a word.
WARPS = 4
TILE = WARPS * 32 * 8


def launcher(kernel: Any, programs: int, *sizes: int, **constants: object) -> Callable[..., None]:
    """Launches `kernel(*arguments, *sizes, **constants)` on its first argument's device and current stream."""
    run = kernel[(programs,)]

    def launch(first: Tensor, *arguments: object) -> None:
        # Triton takes the current device, whatever the tensors' is.
        with torch.cuda.device(first.get_device()):
            run(first, *arguments, *sizes, **constants)

    return launch


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def tiles(count: int, per_tile: int) -> int:
    return -(-count // per_tile)
