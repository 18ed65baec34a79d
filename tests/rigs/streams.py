"""Streams and events without the device. Operators run at once on the CPU, and each hazard that a device has is noted.

Every stream has a vector clock, which events pass on. Two accesses to the same bytes race if one writes, and no chain
of events orders them. Memory is as from a caching allocator: work queued on its stream may still be using it when it
is handed out, and that stream may reuse it as soon as it is freed.
"""

import collections
import contextlib
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel.parallel import _transfers


class Stream:
    def __init__(self, device=None):
        self.device, self.clock = torch.device("cpu"), collections.Counter()

    def wait_stream(self, other):
        """As on a device: an event is recorded on `other`, and this stream waits for it."""
        self.clock |= other.clock


@dataclass(frozen=True)
class Access:
    name: str
    stream: Stream
    time: int
    start: int
    stop: int
    writes: bool

    def may_still_run_beside(self, stream):
        return stream.clock[self.stream] < self.time


@dataclass
class Memory:
    stream: Stream
    size: int
    is_pinned: bool = False
    accesses: dict = field(default_factory=dict)
    """The latest of each kind."""


class Device(TorchDispatchMode):
    """Also stands for `torch.cuda`."""

    Stream = Stream

    def __init__(self):
        super().__init__()
        self.default = self.current = Stream()
        self.memory, self.races, self.pages = {}, [], 0
        self.log = []
        """Each operator, as "compute", "to host" or "to device"."""
        self.copied = collections.Counter()
        """Bytes, under the same names."""
        self.held, self.most_held = {}, 0
        """Bytes of the device's memory that has been saved for a backward, or has come from the host."""

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def new_page(self):
        page = torch.empty(_transfers.PAGE_BYTES, dtype=torch.uint8)
        self._memory_of(page).is_pinned = True
        self.pages += 1
        return page

    def hold(self, tensor):
        self.held[tensor.untyped_storage()._cdata] = self._memory_of(tensor).size
        self.most_held = max(self.most_held, sum(self.held.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # a DTensor, which comes back as its shard
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        self.current.clock[self.current] += 1
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            for tensor in _tensors(given.get(argument.name)):
                self._access(str(func), tensor, writes=bool(argument.alias_info and argument.alias_info.is_write))
        for tensor in _tensors(result):
            if tensor.untyped_storage()._cdata not in self.memory:
                self._access(str(func), tensor, writes=True)
        self._log(func, args)
        return result

    def _log(self, func, args):
        pinned = [self._memory_of(tensor).is_pinned for tensor in _tensors(args)]
        if not any(pinned):
            self.log.append("compute")
            return
        assert func is torch.ops.aten.copy_.default, f"{func} was given host memory"
        assert args[2:] == (True,), "the host waits for this copy"
        assert self.current is not self.default, "this copy holds up the compute stream"
        self.log.append("to host" if pinned[0] else "to device")
        self.copied[self.log[-1]] += args[0].nbytes
        if pinned[1]:
            self.hold(args[0])

    def _memory_of(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self.memory:
            self.memory[storage._cdata] = Memory(self.current, storage.nbytes())
            weakref.finalize(storage, self._free, storage._cdata)
        return self.memory[storage._cdata]

    def _access(self, name, tensor, writes):
        memory, stream, first = self._memory_of(tensor), self.current, tensor.storage_offset()
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        new = Access(name, stream, stream.clock[stream], first * tensor.itemsize, (last + 1) * tensor.itemsize, writes)
        for old in memory.accesses.values():
            overlaps = old.start < new.stop and new.start < old.stop
            if overlaps and (old.writes or writes) and old.may_still_run_beside(stream):
                kind = "host" if memory.is_pinned else "device"
                self.races.append(f"{name} {'writes' if writes else 'reads'} {kind} memory that is still in use")
        memory.accesses[stream, new.start, new.stop, writes] = new

    def _free(self, key):
        memory = self.memory.pop(key)
        self.held.pop(key, None)
        # PyTorch's allocator of pinned memory waits for the copies by itself.
        if not memory.is_pinned and any(each.may_still_run_beside(memory.stream) for each in memory.accesses.values()):
            self.races.append("device memory is freed while another stream uses it")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]


@contextlib.contextmanager
def device(page_bytes=1 << 14):
    """Within it, `offload_activations` takes the CPU for a device. Pages are small, so that tensors lie across them."""
    rig = Device()
    seams = {"streams_of": lambda _: rig, "new_page": rig.new_page, "PAGE_BYTES": page_bytes}
    with mock.patch.multiple(_transfers, **seams), rig:
        yield rig
