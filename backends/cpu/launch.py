"""Call a C++ function by the names of its struct's fields, whose layout is read from the source."""

import functools
import re
import struct
from typing import NamedTuple

import torch
from torch import Tensor, get_num_threads

from accel.backends.cpu import build

Macros = dict[str, torch.dtype | bool]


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
        status = self.run(packed.pack(*addresses, *self.numbers, get_num_threads()))
        if can_fail and status == 1:
            raise MemoryError("there is no memory for a CPU kernel's scratch space")
        if can_fail and status == 2:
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
