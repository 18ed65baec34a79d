"""A model that has the device to itself during its turn, and leaves it empty for the next contender."""

import contextlib
from collections.abc import Iterator

import torch

from accel.benchmarks.memory import host_bytes
from accel.benchmarks.subject import Subject, fill


class Resident:
    """One contender's model, in its worker."""

    def __init__(self, subject: Subject, contender: str, device: torch.device) -> None:
        self.contender, self.device = contender, device
        torch.get_device_module(device).set_device(device)
        self.model = subject.build(contender, device)
        self.idle_bytes = host_bytes("VmRSS")  # the weights are not resident yet
        self._filled = False

    @contextlib.contextmanager
    def resident(self) -> Iterator[None]:
        try:
            if not self._filled:
                for parameter in self.model.parameters():
                    if not parameter.untyped_storage().nbytes():
                        parameter.untyped_storage().resize_(parameter.nbytes)
                fill(self.model)
                self._filled = True
            yield
        finally:
            self.model.zero_grad()
            if self.device.type != "cpu":
                for parameter in self.model.parameters():
                    parameter.untyped_storage().resize_(0)
                self._filled = False
                torch.get_device_module(self.device).empty_cache()
