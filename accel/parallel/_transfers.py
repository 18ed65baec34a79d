"""Saved tensors on their way to the host and back, a block's worth at a time.

One side stream makes all the copies, so a page of the host can be reused at once. Device memory belongs to the compute
stream, and is held until that stream has waited for the copy. `record_stream` would do without the wait, but a host
that runs ahead of the device could then fill it with any number of blocks.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

PAGE_BYTES = 16 << 20  # a power of two, which PyTorch's allocator of pinned memory would round up to
_ALIGNMENT = 512  # bytes, as from the devices' allocators. Libraries choose their kernels by it.

Unpack = Callable[[], Tensor]
Copy = tuple[Tensor, Tensor]  # target and source


def streams_of(device: torch.device) -> Any:
    """Such as `torch.cuda`, or None for a device without streams."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "Stream") else None


def new_page() -> Tensor:
    return torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def keep(tensor: Tensor) -> Unpack:
    """Leaves it where it is. Under hooks, PyTorch no longer notices a write in place."""
    version = tensor._version
    kept = tensor.detach() if tensor.grad_fn else tensor  # an output would keep its own graph alive

    def unpack() -> Tensor:
        _require_unmodified(kept._version == version, kept.shape)
        return kept

    return unpack


def _require_unmodified(is_unmodified: bool, shape: torch.Size) -> None:
    if not is_unmodified:
        raise RuntimeError(
            f"a tensor of shape {list(shape)} that the backward needs has been modified by an inplace operation"
        )


class Span:
    """The elements of one storage that a block saves. Its views get back their strides, and so the same kernels."""

    def __init__(self, tensor: Tensor) -> None:
        self.source: Tensor | None = tensor.detach()
        self.dtype, self.device, self.version = tensor.dtype, tensor.device, tensor._version
        self.start, self.stop = _extent(tensor)
        self.is_unmodified = True
        self.on_host: list[Tensor] = []
        self.fetched: Tensor | None = None

    def cover(self, tensor: Tensor) -> None:
        start, stop = _extent(tensor)
        self.start, self.stop = min(self.start, start), max(self.stop, stop)

    def elements(self) -> Tensor:
        elements = self.fetched if self.source is None else self.source.as_strided([len(self)], [1], self.start)
        assert elements is not None
        return elements

    def __len__(self) -> int:
        return self.stop - self.start

    def parts(self) -> tuple[Tensor, ...]:
        """Of the elements on the device, one for each piece on the host."""
        return self.elements().split_with_sizes([len(piece) for piece in self.on_host])

    def to_device(self) -> Iterator[Copy]:
        self.fetched = torch.empty(len(self), dtype=self.dtype, device=self.device)
        return zip(self.parts(), self.on_host, strict=True)

    def check(self) -> None:
        if (held := self.fetched if self.source is None else self.source) is not None:
            self.is_unmodified &= held._version == self.version

    def release(self) -> None:
        """Once its copy is made, a write to the source can do no harm."""
        self.check()
        self.source = None


def _extent(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first - first % (_ALIGNMENT // tensor.itemsize), last + 1


class Batch:
    """What one block saves, or the code between two blocks. Only the graph keeps it and its spans alive."""

    def __init__(self, lane: "Lane", previous: "Batch | None") -> None:
        self.lane = lane
        self.previous = weakref.ref(previous) if previous else None
        self.spans: weakref.WeakValueDictionary[object, Span] = weakref.WeakValueDictionary()
        self.pages: list[Tensor] = []
        self._filled = PAGE_BYTES  # of the last page

    def __del__(self) -> None:
        self.lane.free_pages.extend(self.pages)

    def add(self, tensor: Tensor) -> Unpack:
        span = self.spans.setdefault((tensor.untyped_storage()._cdata, tensor.dtype, tensor._version), Span(tensor))
        span.cover(tensor)
        return partial(self._view, span, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _view(self, span: Span, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        with self.lane.lock:
            span.check()
            _require_unmodified(span.is_unmodified, shape)
            if span.source is not None:  # a backward within the forward
                return span.source.as_strided(shape, stride, offset)
            self.lane.turn_to(self)
            return span.elements().as_strided(shape, stride, offset - span.start)

    def to_host(self) -> Iterator[Copy]:
        for span in self.spans.values():
            span.on_host = [piece.view(span.dtype) for piece in self._reserve(len(span) * span.dtype.itemsize)]
            yield from zip(span.on_host, span.parts(), strict=True)

    def _reserve(self, size: int) -> Iterator[Tensor]:
        """Pieces of pages. All pages are alike, so the pool serves any shapes, and is as large as its largest use."""
        while size:
            if self._filled == PAGE_BYTES:
                self.pages.append(self.lane.free_pages.pop() if self.lane.free_pages else new_page())
                self._filled = 0
            piece = self.pages[-1][self._filled : self._filled + size]
            self._filled += len(piece) + -len(piece) % _ALIGNMENT
            size -= len(piece)
            yield piece


class Lane:
    """A compute stream with its side stream. At any time one batch is being computed, and at most one other copied."""

    def __init__(self, streams: Any, compute: Any) -> None:
        self.free_pages: list[Tensor] = []
        self.lock = threading.Lock()
        self._in_flight: list[Copy] = []
        self._leaving: list[Span] = []
        self._fetched: weakref.WeakSet[Batch] = weakref.WeakSet()
        self._current: weakref.ref[Batch] | None = None
        self._streams, self._compute, self._side = streams, compute, streams.Stream(compute.device)

    def __del__(self) -> None:
        self.finish()  # a backward that stops early leaves a fetch under way

    def send(self, batch: Batch) -> None:
        """The copy runs while the next block is computed."""
        self._evict(but=None)
        self.finish()
        self._start(list(batch.to_host()))
        self._leaving = list(batch.spans.values())

    def turn_to(self, batch: Batch) -> None:
        """Has the batch on the device, and fetches the one that the backward will need next."""
        if self._current and self._current() is batch:
            return
        self._evict(but=batch)
        self._fetch(batch)
        self.finish()
        self._current = weakref.ref(batch)
        if previous := batch.previous and batch.previous():
            self._fetch(previous)

    def finish(self) -> None:
        """The compute stream waits for the copies. The host does not."""
        if self._in_flight:
            self._compute.wait_stream(self._side)
        for span in self._leaving:
            span.release()
        self._in_flight, self._leaving = [], []

    def _fetch(self, batch: Batch) -> None:
        self.finish()
        self._fetched.add(batch)
        missing = [span for span in batch.spans.values() if span.source is None and span.fetched is None]
        self._start([copy for span in missing for copy in span.to_device()])
        for span in missing:
            span.version = span.elements()._version  # a backward may write to it, and run again

    def _start(self, copies: list[Copy]) -> None:
        self._in_flight = copies
        if copies:
            self._side.wait_stream(self._compute)  # which writes the sources, or has just used the targets' memory
            with self._streams.stream(self._side):
                for target, source in copies:
                    target.copy_(source, non_blocking=True)

    def _evict(self, but: Batch | None) -> None:
        """Autograd frees what it has used, unless the graph is retained."""
        for batch in [each for each in self._fetched if each is not but]:
            self._fetched.remove(batch)
            for span in batch.spans.values():
                span.fetched = None
        self._current = None
