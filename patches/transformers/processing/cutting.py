"""Cut frames into patches while they are bytes, and widen the patches to floats last."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

_VALUES_AT_ONCE = 3 << 17  # for each thread. As floats, they stay in the cache between the steps of normalising
_SMALL, _LARGE = 256 << 10, 4 << 20  # bytes


class Patches(NamedTuple):
    """Those of one image or video."""

    values: Tensor  # as [patch, channel, frame, y, x], with one frame for an image
    grid: tuple[int, int, int]


def cut(video: Tensor, side: int, merged: int, frames: int) -> Patches:
    """`video` is [time, channel, height, width], and its last frame is repeated to fill the last patches."""
    import numpy as np

    time, channels, height, width = video.shape
    grid = -(-time // frames), height // side, width // side
    patches = _empty((grid[0] * grid[1] * grid[2], channels, frames, side, side), torch.uint8)
    # A line of a patch moves as one element, which is several times as fast as byte by byte.
    line, blocks = np.dtype((np.void, side)), (grid[1] // merged, grid[2] // merged)
    target = patches.numpy().view(line).reshape(grid[0], *blocks, merged, merged, channels, frames, side)
    for index in range(grid[0] * frames):
        lines = _planar(video[min(index, time - 1)]).view(line)
        lines = lines.reshape(channels, blocks[0], merged, side, blocks[1], merged)
        target[index // frames, ..., index % frames, :] = lines.transpose(1, 4, 2, 5, 0, 3)
    return Patches(patches, grid)


def _planar(frame: Tensor) -> Any:
    """NumPy separates interleaved channels twice as fast as PyTorch does, but has only one thread."""
    import numpy as np

    return np.ascontiguousarray((frame.contiguous() if torch.get_num_threads() > 2 else frame).numpy())


def runs_of(parts: Sequence[Patches], order: Sequence[int]) -> tuple[list[Tensor], Sequence[int]]:
    """The parts' values and their order. Small ones are joined, since the calls for each would cost more."""
    runs = [part.values for part in parts]
    if len(order) > 1 and max(run.numel() for run in runs) < _SMALL:
        return [torch.cat([runs[index] for index in order])], [0]
    return runs, order


def widen(parts: Sequence[Patches], order: Sequence[int], frames: int, normalise: Callable[[Tensor], Tensor]) -> Tensor:
    """Stock's rows, for the parts in that order. A part is normalised once, however often it occurs."""
    runs, order = runs_of(parts, order)
    starts = list(accumulate((len(runs[index]) for index in order), initial=0))
    places: list[list[int]] = [[] for _ in runs]
    for index, start in zip(order, starts, strict=False):
        places[index].append(start)

    _, channels, _, side, _ = runs[0].shape
    rows = None
    for run, own_places in zip(runs, places, strict=True):
        step = max(1, _VALUES_AT_ONCE * torch.get_num_threads() // run.shape[1:].numel())
        for offset in range(0, len(run), step):
            chunk = normalise(run[offset : offset + step].flatten(3))
            if rows is None:
                rows = _empty((starts[-1], channels * frames * side * side), chunk.dtype)
            for place in own_places:
                rows[place + offset :][: len(chunk)].view(len(chunk), channels, frames, -1).copy_(chunk)
    assert rows is not None
    return rows


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Asks Linux for huge pages, as NumPy does. Faulting in small ones takes longer than all the arithmetic."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
