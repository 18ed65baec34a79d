"""The keys of this process. They owe nothing to a seed that a script sets, and leave its random state alone."""

import functools
import hashlib
import math
import os

import torch
from torch import _VF, Tensor

from accel.ops._digest.layout import INNER_SHAPE, OUTER_SHAPE, blocks_in

_SEED = os.urandom(32)
_FEWEST_BLOCKS = 1024


def keys_for(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The inner key, and an outer key that is long enough for `size` bytes."""
    return _keys(max(_FEWEST_BLOCKS, 1 << (blocks_in(size) - 1).bit_length()), device)


@functools.cache
def _keys(blocks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    inner, outer = expand(_SEED, blocks)
    return inner.to(device), outer.to(device)


def expand(seed: bytes, blocks: int) -> tuple[Tensor, Tensor]:
    """On the host. A longer outer key begins with every shorter one."""
    sizes = [math.prod(INNER_SHAPE), blocks * math.prod(OUTER_SHAPE)]
    stream = bytearray(hashlib.shake_128(seed).digest(4 * sum(sizes)))
    inner, outer = _VF.frombuffer(stream, dtype=torch.int32).split(sizes)
    return inner.view(INNER_SHAPE), outer.view(blocks, *OUTER_SHAPE)
