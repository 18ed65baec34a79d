"""The digest in PyTorch's operators. It is what runs on an NPU, whose AI cores multiply and sum int64."""

import functools

import torch
from torch import Tensor

from accel._dispatch._accuracy import maker
from accel._support._log import Unavailable
from accel.ops._digest.layout import BLOCK, SUMS, blocks_in
from accel.ops._digest.samples import probe

# The bytes that are read at once. Their products take six times as much, which on the host should stay in the cache.
_CHUNK, _CHUNK_ON_HOST = 2048 * BLOCK, 16 * BLOCK


def digest_by_pytorch(x: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
    chunk = _CHUNK_ON_HOST if x.is_cpu else _CHUNK
    total, inner = x.new_zeros(len(x), SUMS, dtype=torch.int64), inner.long()
    height = max(1, chunk // max(1, x.shape[1]))
    for row in range(0, len(x), height):
        for start in range(0, x.shape[1], chunk):
            words = _words(x[row : row + height, start : start + chunk])
            # Not by a matmul, which only the CPU has for int64.
            sums = (words[:, :, None] * inner[:, : words.shape[-1]]).sum(-1)
            key = outer[start // BLOCK :][: words.shape[1]].long()
            total[row : row + height].add_((sums.view(torch.int32)[:, :, None] * key).sum((1, 3)))
    return total


def _words(x: Tensor) -> Tensor:
    """[rows, blocks, words]. Zeros fill the last block, or the last word if there is only one block."""
    rows, size = x.shape
    blocks = blocks_in(size)
    whole = blocks * BLOCK if blocks > 1 else size + -size % 4
    if whole > size or x.stride(1) != 1 or x.stride(0) % 4 or x.storage_offset() % 4:
        padded = x.new_zeros(rows, whole)
        padded[:, :size] = x
        x = padded
    return x.view(torch.int32).view(rows, blocks, -1)


@functools.cache
def require_exact(device: torch.device) -> None:
    """No first-use check holds a reference. A device whose int64 sums round or saturate would miss changes."""
    if device.type in ("cpu", "cuda", "meta"):
        return
    args = probe(maker("cpu", torch.float32), BLOCK + 3)
    if not digest_by_pytorch(*(arg.to(device) for arg in args)).cpu().equal(digest_by_pytorch(*args)):
        raise Unavailable(f"{device} cannot compute a digest, since its arithmetic in int64 is not exact")
