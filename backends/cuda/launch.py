"""Launching, and the sizes of tiles."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

# Four warps in which each thread holds 8 elements: one 128-bit access in bf16. Triton narrows the
# accesses of a smaller tile without a word.
WARPS = 4
TILE = WARPS * 32 * 8
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_ALIGNMENT = 16  # bytes; Triton compiles apart for pointers that lack it


def launcher(kernel: Any, programs: int, *sizes: int, **constants: object) -> Callable[..., None]:
    """Launches `kernel(*tensors, *scalars, *sizes, **constants)` on the tensors' device and current stream.

    The launch takes the tensors as a tuple, then the floats. Each call must give the same dtypes and device, and
    None in the same places, so that the binary can be kept: Triton takes longer to find one than to launch it.
    """
    grid, kept = (programs, 1, 1), list[Any]()
    fixed = *sizes, *(constants[name] for name in kernel.arg_names if name in constants)

    def launch(tensors: tuple[Any, ...], *scalars: float) -> None:
        pointers, low_bits = [], 0
        for tensor in tensors:
            pointers.append(pointer := None if tensor is None else tensor.data_ptr())
            low_bits |= pointer or 0
        aligned = not low_bits % _ALIGNMENT
        if kept and aligned:
            run, device, current_device, current_stream = kept
            if current_device() == device:
                return run(*pointers, *scalars, *fixed, stream=current_stream(device))  # type: ignore[no-any-return]
        # Triton takes the current device, whatever the tensors' is.
        with torch.cuda.device(tensors[0].get_device()):
            arguments = *tensors, *scalars, *sizes
            # Even the first launch goes by the kept binary, so that it is what the first-use check sees.
            if aligned and not kept and (binary := kernel.run(*arguments, grid=grid, warmup=True, **constants)):
                active = driver.active
                kept[:] = (
                    binary[grid],
                    active.get_current_device(),
                    active.get_current_device,
                    active.get_current_stream,
                )
            if aligned and kept:
                kept[0](*pointers, *scalars, *fixed)
            else:
                kernel.run(*arguments, grid=grid, warmup=False, **constants)

    return launch


def launch(kernel: Any, programs: int, tensors: tuple[Tensor | None, ...], *sizes: int, **constants: int) -> None:
    """For a caller that has no plan in which to keep a `launcher`."""
    kinds = tuple(None if t is None else (t.dtype, t.device) for t in tensors)
    _kept_launcher(kinds, kernel, programs, *sizes, **constants)(tensors)


@functools.lru_cache(maxsize=512)
def _kept_launcher(_kinds: object, kernel: Any, programs: int, *sizes: int, **constants: int) -> Callable[..., None]:
    return launcher(kernel, programs, *sizes, **constants)


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def resident_programs(device: torch.device, warps: int) -> int:
    """As many as run at once. More would only add parts to a weight's gradient."""
    return processors(device) * max(1, 16 // warps)


def summed_parts(like: Tensor, programs: int, vectors: int, fill: Callable[[Tensor | None], None]) -> list[Tensor]:
    """The gradients of `vectors` weights `like` this one, of which each program writes its own fp32 part."""
    parts = like.new_empty(programs, vectors, len(like), dtype=torch.float32) if vectors else None
    fill(parts)
    return [] if parts is None else list(parts.sum(0).to(like.dtype))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def tiles(count: int, per_tile: int) -> int:
    return -(-count // per_tile)
