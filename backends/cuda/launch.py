"""Launching, and the sizes of tiles."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

# Four warps in which each thread holds 8 elements: one 128-bit access in bf16. Triton narrows the
# accesses of a smaller tile without a word.
WARPS = 4
TILE = WARPS * 32 * 8
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_ALIGNMENT = 16  # bytes; Triton compiles apart for pointers that lack it
_OPTIONS = ("num_warps", "num_stages")  # the numbers that are for the compiler


class Launcher:
    """Launches a Triton kernel with fixed `numbers`, on the device and current stream of the tensors that it is given.

    The kernel's pointers come first. A call names its tensors as `x` for `x_ptr`, and leaves out those that are None.
    Each call must give the same tensors in the same dtypes and on the same device, so that the binary can be kept:
    Triton takes longer to find one than to launch it.
    """

    def __init__(self, kernel: Any, programs: int, **numbers: object) -> None:
        self.kernel, self.programs = kernel, programs
        self.options = {"num_warps": WARPS} | {name: numbers.pop(name) for name in _OPTIONS if name in numbers}
        pointers = [name.removesuffix("_ptr") for name in kernel.arg_names if name.endswith("_ptr")]
        self.places = {name: place for place, name in enumerate(pointers)}
        self.blank: list[Any] = [None] * len(pointers)
        self.blank += [numbers.pop(name) for name in kernel.arg_names[len(pointers) :]]
        assert not numbers, f"the kernel takes no {min(numbers)}"
        self.kept: _Binary | None = None

    def change(self, **numbers: object) -> None:
        """For later launches. The binary is kept, so each number must have a declared type and `do_not_specialize`."""
        for name, number in numbers.items():
            self.blank[self.kernel.arg_names.index(name)] = number

    def launch(self, **tensors: Tensor | None) -> None:
        arguments, places, low_bits = self.blank.copy(), self.places, 0
        for name, tensor in tensors.items():
            if tensor is not None:
                arguments[places[name]] = address = tensor.data_ptr()
                low_bits |= address
        aligned, kept = not low_bits % _ALIGNMENT, self.kept
        if kept and aligned and kept.current_device() == kept.device:
            kept.run(arguments)
        else:
            self._search_and_launch(tensors, arguments, aligned)

    def with_tensors(self, tensors: dict[str, Any]) -> list[Any]:
        """The arguments as Triton itself takes them."""
        return [*map(tensors.get, self.places), *self.blank[len(self.places) :]]

    def _search_and_launch(self, tensors: dict[str, Any], with_addresses: list[Any], aligned: bool) -> None:
        grid, arguments = (self.programs, 1, 1), self.with_tensors(tensors)
        # Triton takes the current device, whatever the tensors' is.
        with torch.cuda.device(arguments[0].get_device()):
            # Even the first launch goes by the kept binary, so that it is what the first-use check sees.
            if aligned and not self.kept:
                binary = self.kernel.run(*arguments, grid=grid, warmup=True, **self.options)
                self.kept = _Binary(binary, grid) if binary else None  # the interpreter makes none
            if aligned and self.kept:
                self.kept.run(with_addresses)
            else:
                self.kernel.run(*arguments, grid=grid, warmup=False, **self.options)


class _Binary:
    """A compiled kernel with its grid, on the device that is current."""

    def __init__(self, binary: Any, grid: tuple[int, int, int]) -> None:
        self.current_device, self.current_stream = driver.active.get_current_device, driver.active.get_current_stream
        self.device, self.with_hooks = self.current_device(), binary[grid]
        self.without_hooks = functools.partial(binary.run, *grid)
        self.handles = binary.function, binary.packed_metadata, None, None, None  # no metadata for hooks, and no hooks
        # Live lists. Where Triton has none, there is no telling, and its own launch is used.
        settings = getattr(getattr(triton, "knobs", None), "runtime", None)
        self.on_entry = getattr(getattr(settings, "launch_enter_hook", None), "calls", True)
        self.on_exit = getattr(getattr(settings, "launch_exit_hook", None), "calls", True)

    def run(self, arguments: list[Any]) -> None:
        stream = self.current_stream(self.device)
        if self.on_entry or self.on_exit:
            self.with_hooks(*arguments, stream=stream)
        else:  # Triton would describe the launch to its profilers even so, which takes a fifth of a call
            self.without_hooks(stream, *self.handles, *arguments)


def launch(kernel: Any, programs: int, tensors: dict[str, Tensor | None], **numbers: int) -> None:
    """For a caller that has no plan in which to keep a `Launcher`."""
    kinds = tuple((name, t.dtype, t.device) for name, t in tensors.items() if t is not None)
    _kept_launcher(kinds, kernel, programs, **numbers).launch(**tensors)


@functools.lru_cache(maxsize=512)
def _kept_launcher(_kinds: object, kernel: Any, programs: int, **numbers: int) -> Launcher:
    return Launcher(kernel, programs, **numbers)


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def capability(device: torch.device) -> tuple[int, int]:
    """Where the CPU stands in for a GPU, an H100's."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def lacks_tensor_cores(device: torch.device) -> str | None:
    """A refusal. Below sm_80, Triton makes `tl.dot` of scalar products, which spill kilobytes in each thread."""
    return "it needs the tensor cores of Ampere (sm_80) or later" if capability(device) < (8, 0) else None


def resident_programs(device: torch.device, warps: int) -> int:
    """As many as run at once. More would only add partial sums to a weight's gradient."""
    return processors(device) * max(1, 16 // warps)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def tiles(count: int, per_tile: int) -> int:
    return -(-count // per_tile)
