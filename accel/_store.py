"""The tensors that `reuse=True` keeps between calls. All stores of a process share one budget for each device.

An entry's key must say all that its tensors depend on, and nobody may write to them. A store's entries are freed with
it, so whoever holds the store decides how long they can live.
"""

import collections
import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel._report._record import note_refusal
from accel._report._refusal import Refusal
from accel._support._memory import free_memory

HOST = torch.device("cpu")
budget = {"host": 4 << 30, "device": 4 << 30}  # bytes
_TOO_LARGE = Refusal("no gain", "an entry", "is too large for the reuse budget or the free memory")
_lock = threading.RLock()
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_clock = itertools.count()
_inherited: list[object] = []


@dataclass
class _Entry:
    tensors: Sequence[Tensor]
    note: object
    size: int
    used: int


class Store:
    """With `spills`, an entry that has to leave a device moves to the host."""

    def __init__(self, spills: bool = False) -> None:
        self._spills = spills
        # For each device, from the least recently used.
        self._entries: dict[torch.device, collections.OrderedDict[Hashable, _Entry]] = {}
        self._held = collections.Counter[torch.device]()
        with _lock:
            _stores.add(self)

    def get(self, key: Hashable, touch: bool = True) -> tuple[Sequence[Tensor], Any] | None:
        """The tensors and the note that were put. With `touch`, the entry counts as used."""
        with _lock:
            for entries in self._entries.values():
                if entry := entries.get(key):
                    if touch:
                        entries.move_to_end(key)
                        entry.used = next(_clock)
                    return entry.tensors, entry.note
        return None

    def put(self, key: Hashable, tensors: Sequence[Tensor], note: object = None) -> bool:
        """Takes over tensors of one device, which must own their memory. False if they do not fit the budget."""
        device, size = tensors[0].device, sum(tensor.nbytes for tensor in tensors)
        with _lock:
            for each in self._entries:
                self._remove(each, key)
            if size > (limit := allowance(device)):
                note_refusal("reuse", _TOO_LARGE)
                return False
            shrink(device, limit - size)
            entries = self._entries.setdefault(device, collections.OrderedDict())
            entries[key] = _Entry(tensors, note, size, next(_clock))
            self._held[device] += size
            return True

    def _remove(self, device: torch.device, key: Hashable) -> None:
        if entry := self._entries[device].get(key):
            self._held[device] -= entry.size  # first, since Ctrl-C is likeliest while the tensors are freed
            del self._entries[device][key]

    def _oldest(self, device: torch.device) -> tuple[Hashable, _Entry]:
        return next(iter(self._entries[device].items()))

    def _evict(self, device: torch.device) -> None:
        key, entry = self._oldest(device)
        self._remove(device, key)
        if self._spills and device != HOST and entry.size <= allowance(HOST):
            api = getattr(torch, device.type)
            with api.stream(api.default_stream(device)):  # on which they were computed
                self.put(key, [tensor.cpu() for tensor in entry.tensors], entry.note)


def held() -> collections.Counter[torch.device]:
    """The bytes of all entries, by device."""
    with _lock:
        return sum((store._held for store in _stores), collections.Counter())


def allowance(device: torch.device) -> int:
    """The budget, but never more than is left for the rest of the program."""
    return min(budget["host" if device == HOST else "device"], (free_memory(device) + held()[device]) // 2)


def shrink(device: torch.device, size: int) -> None:
    """Evicts the least recently used entries on the device, until at most `size` bytes are left."""
    with _lock:
        while held()[device] > max(size, 0):
            if not (stores := [store for store in _stores if store._entries.get(device)]):
                break
            min(stores, key=lambda store: store._oldest(device)[1].used)._evict(device)


def make_room(device: torch.device, size: int) -> None:
    """Evicts entries until `size` bytes of the device are free, or none is left."""
    if size_held := held()[device]:
        shrink(device, size_held + free_memory(device) - size)


def set_budget(sizes: Mapping[str, int]) -> None:
    with _lock:
        budget.update(sizes)
        for device in sorted(held(), key=HOST.__eq__):  # the host last, since entries may move there
            shrink(device, allowance(device))


def budget_in_environment() -> dict[str, int]:
    variables = {place: f"ACCEL_REUSE_{place.upper()}_GIB" for place in budget}
    return {place: in_bytes(name, os.environ[name]) for place, name in variables.items() if os.environ.get(name)}


def in_bytes(name: str, gib: float | str) -> int:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(gib) < math.inf:
            return int(float(gib) * (1 << 30))
    raise ValueError(f"{name} is {gib!r}. Give a number of GiB, 0 or more, such as 4 or 0.5")


def clear() -> None:
    with _lock:
        for store in _stores:
            store._held.clear()
            store._entries.clear()


def _start_anew() -> None:
    """A forked worker must not free its parent's device memory, nor wait for a lock that another thread held."""
    global _lock
    _lock = threading.RLock()
    _inherited.extend(dict(store._entries) for store in _stores)
    clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
