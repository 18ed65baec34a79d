"""Whether a projection of a few rows goes to accel's kernel, and with which tile.

The tile decides the order of the sums, and so the rounding. It follows from the shapes and the GPU alone, so that two
runs give the same tokens. Each tile is a kernel of its own, and has its own first-use check.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.backends.cuda import linear
from accel.backends.cuda.launch import lacks_tensor_cores, processors
from accel.backends.cuda.linear import NARROW, ONE_ROW, WIDE, LinearPlan, Tile
from accel.ops.layouts import row_bucket
from accel.plugin import Kernel, NoGain, is_checking, is_plain, planned

_SMALL = 512  # outputs of each weight. Up to here the launch takes the time, whatever the tile.
_FEW_ROWS = 8  # that are taken where the CPU stands in for a GPU
_TILES = {"narrow": NARROW, "wide": WIDE, "one_row": ONE_ROW}
_BUCKETS = {NARROW: (1, 8, 16, 32), WIDE: (32,), ONE_ROW: (1,)}


def _has_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _tile_for(x: Tensor, bucket: int, weights: tuple[Tensor, ...]) -> Tile:
    """By estimate: none has been timed on a GPU."""
    largest = max(map(len, weights))
    is_large = _has_gpu(x) and largest > _SMALL
    if bucket == 1 and (is_large or lacks_tensor_cores(x.device)):
        return ONE_ROW
    # With 32 rows, a narrow program reads as much of x as of a weight. Wide ones must leave no SM idle.
    return WIDE if bucket == 32 and is_large and largest >= WIDE.outputs * processors(x.device) else NARROW


def _refuses(tile: Tile, x: Tensor, *weights: Tensor) -> str | None:
    if not is_plain(x):
        return NoGain("torch.compile chooses its own matmuls")
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *weights)):
        return NoGain("it is only for inference")
    if x.dtype == torch.float32 or not all(weight.is_contiguous() for weight in weights):
        return NoGain("it needs contiguous weights in bf16 or fp16")
    bucket = row_bucket(x)
    if bucket is None or bucket not in _BUCKETS[tile] or (bucket > _FEW_ROWS and not _has_gpu(x)):
        return NoGain("it is tuned for a different number of tokens")
    if tile is not ONE_ROW and (reason := lacks_tensor_cores(x.device)):
        return NoGain(reason)
    # A check's weights are small, and it has to run the tile that is to serve.
    return (
        None
        if is_checking() or tile is _tile_for(x, bucket, weights)
        else NoGain("another tile size suits these shapes")
    )


def _kernel(op: str, plan: Callable[..., LinearPlan], run: Callable[..., Any], name: str, tile: Tile) -> Kernel:
    forward: Any = planned(functools.partial(plan, tile))(run)
    forward.__name__ = f"{op}_{name}"
    return Kernel(op, forward, refuses=functools.partial(_refuses, tile))


KERNELS = [
    *(_kernel("linear_qkv", linear.plan_qkv, linear.run_qkv, *each) for each in _TILES.items()),
    *(_kernel("linear_swiglu", linear.plan_swiglu, linear.run_swiglu, *each) for each in _TILES.items()),
]
