"""The yardstick: a large copy, which measures the device's bandwidth in the same rounds as the others."""

from collections.abc import Callable
from typing import Any

import torch

from accel.benchmarks.runner import Implementation, Turn

BEYOND_CACHES = 256 << 20  # bytes


def new_copy(device: torch.device) -> Callable[..., Any]:
    source, target = torch.ones(2, BEYOND_CACHES // 4, dtype=torch.float32, device=device)
    return lambda *inputs: target.copy_(source)


COPY = Implementation(
    "copy",
    order=100,
    is_yardstick=True,
    help="A large tensor copy, which measures the memory bandwidth of the device.",
    warm_up=lambda case: Turn(metrics={"bytes": 2 * BEYOND_CACHES}),
    turn=lambda case: case.time_a_copy(),
)
