"""Call a C++ function by the names of its struct's fields, whose layout is read from the source."""

import contextlib
import functools
import re
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from accel.backends.cpu import build

Macros = dict[str, torch.dtype | bool]


class _Thread(threading.local):
    steps: list[Any] | None = None


_thread = _Thread()


@contextlib.contextmanager
def recording(steps: list[Any]) -> Iterator[None]:
    """This thread's launches do not run, and are appended to `steps`."""
    outer = _thread.steps
    try:
        _thread.steps = steps
        yield
    finally:
        _thread.steps = outer


class Launcher:
    """Calls a `function` of `file`.cpp with fixed `numbers`. Each of `macros` is a storage type there, or 0 or 1.

    The function takes one struct: pointers, then numbers, then `threads`. A call names its tensors, and leaves out
    those that are null. Packing the struct is four times faster than having ctypes convert arguments.
    """

    def __init__(self, file: str, function: str, macros: Macros, **numbers: float) -> None:
        self.signature = _signature(file, function)
        self.run = getattr(build.library(file, **macros), function)
        self.numbers = [numbers.pop(name) for name in self.signature.numbers]
        assert not numbers, f"{function} takes no {min(numbers)}"

    def launch(self, **tensors: Tensor | None) -> None:
        pointers, _, packed, can_fail = self.signature
        addresses = [0] * len(pointers)
        for name, tensor in tensors.items():
            if tensor is not None:
                addresses[pointers[name]] = tensor.data_ptr()
        if _thread.steps is not None:
            _thread.steps.append(Launch(self, addresses, tensors.values()))
        elif (status := self.run(packed.pack(*addresses, *self.numbers, get_num_threads()))) and can_fail:
            _raise_for(status)


class Launch:
    """One that was recorded. It holds on to its tensors' memory."""

    def __init__(self, launcher: Launcher, addresses: list[int], tensors: Iterable[Tensor | None]) -> None:
        self._launcher, self._addresses = launcher, addresses
        self._memory = [tensor.untyped_storage() for tensor in tensors if tensor is not None]

    def on(self, threads: int) -> Callable[[], object]:
        run, signature = self._launcher.run, self._launcher.signature
        call = signature.packed.pack(*self._addresses, *self._launcher.numbers, threads)
        return functools.partial(_run_or_raise, run, call) if signature.can_fail else functools.partial(run, call)


def _run_or_raise(run: Callable[[bytes], int], call: bytes) -> None:
    if status := run(call):
        _raise_for(status)


def _raise_for(status: int) -> None:
    if status == 1:
        raise MemoryError("there is no memory for a CPU kernel's scratch space")
    raise IndexError("a CPU kernel was given an index that is out of bounds")


class _Signature(NamedTuple):
    pointers: dict[str, int]
    """The place of each."""
    numbers: list[str]
    packed: struct.Struct
    can_fail: bool
    """Whether it returns an int, which is 1 for lack of memory and 2 for an index out of bounds."""


@functools.cache
def _signature(file: str, function: str) -> _Signature:
    source = re.sub(r"//.*", "", build.SOURCES[f"{file}.cpp"].decode())
    ((returned, kind),) = re.findall(rf'extern "C" (void|int) {function}\(const (\w+)&', source)
    (body,) = re.findall(rf"struct {kind} {{(.*?)}};", source, re.DOTALL)
    codes: dict[str, str] = {}  # by field, as `struct` has them
    for declaration in body.split(";")[:-1]:
        code = "P" if "*" in declaration else {"double": "d", "int64_t": "q"}[declaration.split()[0]]
        codes |= dict.fromkeys(re.findall(r"(\w+)\s*(?:,|$)", declaration), code)
    *fields, last = codes
    pointers = {name: place for place, name in enumerate(fields) if codes[name] == "P"}
    assert last == "threads", kind
    assert fields[: len(pointers)] == list(pointers), kind
    return _Signature(pointers, fields[len(pointers) :], struct.Struct("".join(codes.values())), returned == "int")
