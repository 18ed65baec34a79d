"""Whether all rows have finished, asked while the device is already busy with the next step.

Stock waits for the answer before it launches that step. Here the step is launched first, and taken back if it was one
too many. The answer still comes before the step's logits are used, so nothing more is processed, drawn or streamed.
This can go once transformers defers its check for any model that is replayed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Decide = Callable[..., Any]


class Stopping:
    """Of one call. `decide` is always stock's own check, and takes the flags of the unfinished rows first."""

    def __init__(self) -> None:
        self.has_stopped = False
        """Whether a deferred check has said so."""
        self.unfinished: list[bool] | None = None
        """For each row, at the latest check that has been read."""
        self._pending: tuple[Any, Decide, list[Tensor]] | None = None

    def check(self, decide: Decide, unfinished: Tensor, *tensors: Tensor) -> Any:
        unfinished = unfinished.cpu()  # in the place of stock's sync
        self.unfinished = unfinished.bool().tolist()
        return decide(unfinished, *tensors)

    def defer(self, decide: Decide, *tensors: Tensor) -> None:
        device = tensors[0].device
        copies = [torch.empty_like(t, device="cpu").pin_memory().copy_(t, non_blocking=True) for t in tensors]
        api = getattr(torch, device.type)
        copied = api.Event()
        copied.record(api.current_stream(device))
        self._pending = copied, decide, copies

    @property
    def is_deferred(self) -> bool:
        return self._pending is not None

    def settle(self) -> bool:
        """Makes the check that was deferred, if any, and tells whether the loop is to stop."""
        if self._pending:
            (copied, decide, copies), self._pending = self._pending, None
            copied.synchronize()
            self.has_stopped = bool(self.check(decide, *copies))
        return self.has_stopped


def can_defer_on(device: torch.device) -> bool:
    """It takes pinned memory, and events as CUDA has them, which a plugin's device may lack."""
    is_the_accelerator = torch.accelerator.current_accelerator() == torch.device(device.type)
    return device.type != "cpu" and is_the_accelerator and hasattr(getattr(torch, device.type), "Event")
