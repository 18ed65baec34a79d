"""What an implementation's turn gives, and the clock that times it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from accel._support._runtime import synchronize

T = TypeVar("T")


@dataclass
class Turn:
    seconds: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    note: str = ""
    answers: list[list[float]] = field(default_factory=list)  # of a warm-up: samples to check against stock's


def timed(step: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """The seconds until the device has finished the step, and its result."""
    synchronize(device)
    start = time.perf_counter()
    result = step()
    synchronize(device)
    return time.perf_counter() - start, result


def sample(*results: Tensor) -> list[list[float]]:
    """A few thousand values from all over each tensor."""
    samples = []
    for result in results:
        stride = result.numel() // 4096 | 1  # odd, so that it reaches every column
        samples.append(result.detach().flatten()[::stride].float().cpu().tolist())
    return samples
