"""A model that has the device to itself during its turn, and leaves it empty for the next implementation."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from accel.benchmarks.runner.implementation import Implementation
from accel.benchmarks.runner.memory import host_bytes, peak_memory
from accel.benchmarks.runner.subject import Lora, Subject, fill, float_weights

T = TypeVar("T")
_kept: dict[Hashable, Any] = {}


def kept(build: Callable[..., T], *args: Hashable, **options: Hashable) -> T:
    """What `build` returns. A worker keeps one such thing from turn to turn, until it is asked for another."""
    key = build, args, tuple(options.items())
    if key not in _kept:
        _kept.clear()
        gc.collect()  # before the next one's memory is needed
        _kept[key] = build(*args, **options)
    built: T = _kept[key]
    return built


class ResidentModel:
    """One implementation's model, in its worker."""

    def __init__(
        self,
        subject: Subject,
        implementation: Implementation,
        device: torch.device,
        lora: Lora | None = None,
        prepared: bool = True,
    ) -> None:
        self.implementation = implementation
        self.device = device
        torch.get_device_module(device).set_device(device)
        self.model = subject.build(implementation, device)
        self._idle_bytes = host_bytes("VmRSS")  # the weights are not resident yet
        self._filled = False
        if prepared:
            implementation.prepare(self.model)
        if lora:
            self.model = lora.adapt(self.model)

    @contextlib.contextmanager
    def measuring(self, rehearsal: Callable[[], Any]) -> Iterator[dict[str, float]]:
        """A turn on the device. Yields metrics, which on exit hold its peak memory."""
        with self.on_device():
            if self.device.type != "cpu":
                rehearsal()  # refills the allocator's pool
                self.model.zero_grad()
            with peak_memory(self.device, self._idle_bytes) as metrics:
                yield metrics

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        try:
            if not self._filled:
                for parameter in float_weights(self.model).values():
                    if not parameter.untyped_storage().nbytes():
                        parameter.untyped_storage().resize_(parameter.nbytes)
                fill(self.model)
                self._filled = True
            yield
        finally:
            self.model.zero_grad()
            if self.device.type != "cpu":
                for parameter in float_weights(self.model).values():
                    parameter.untyped_storage().resize_(0)
                self._filled = False
                torch.get_device_module(self.device).empty_cache()
