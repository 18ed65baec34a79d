"""Whether a projection of a few rows goes to accel's kernel, and with which tile. The user's GPU decides, in a race.

Each tile is a kernel of its own, which refuses the calls that it has not won. So the first-use check, whose input
is never raced, runs the very binary that is to serve.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as project
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.errors import OutOfResources

from accel.backends.cuda import linear
from accel.backends.cuda.launch import lacks_tensor_cores
from accel.backends.cuda.linear import NARROW, ONE_ROW, WIDE, LinearPlan, Tile
from accel.backends.cuda.timing import gpu_times
from accel.ops.layouts import row_bucket
from accel.plugin import ForNow, Kernel, NoGain, dispatch, find_op, is_capturing, is_checking, is_plain, planned

_MARGIN = 0.95  # of stock's time, at most
_SMALL = 512  # outputs of each weight. Up to here the launches take the time, and stock has three.
_FEW_ROWS = 8  # that are taken where the CPU stands in for a GPU, and there is nothing to time
_TILES = {"narrow": NARROW, "wide": WIDE, "one_row": ONE_ROW}  # the first serves what is not raced
_STOCK_WINS = NoGain("PyTorch's matmul is as fast here")


def _tiles_for(bucket: int) -> tuple[Tile, ...]:
    """Only two, since each has to be compiled before the first token."""
    return (ONE_ROW, NARROW) if bucket == 1 else (NARROW, WIDE)


def _has_gpu(x: Tensor) -> bool:
    return x.is_cuda


@dataclass(frozen=True)
class Projection:
    op: str
    plan: Callable[..., LinearPlan]
    run: Callable[..., Any]
    stock: Callable[..., Any]
    """What runs if every tile refuses."""
    winners: dict[tuple[object, ...], Tile | str] = field(default_factory=dict)
    """A tile, or why there is none. It stands for the life of the process, so that a replay matches an eager step."""

    def kernel(self, name: str, tile: Tile) -> Kernel:
        @functools.wraps(self.run)
        def forward(plan: LinearPlan, *args: Tensor) -> Any:
            # The setting may have come after the dispatcher remembered its choice.
            return self.stock(*args) if torch.are_deterministic_algorithms_enabled() else self.run(plan, *args)

        forward.__name__ = f"{self.op}_{name}"
        refuses = functools.partial(self._refuses, tile)
        return Kernel(self.op, planned(functools.partial(self.plan, tile))(forward), refuses=refuses)

    def _refuses(self, tile: Tile, x: Tensor, *weights: Tensor) -> str | None:
        if not is_plain(x):
            return NoGain("the compiler chooses its own matmuls")
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *weights)):
            return NoGain("it is for inference")
        if x.dtype == torch.float32 or not all(weight.is_contiguous() for weight in weights):
            return NoGain("it takes contiguous weights in bf16 and fp16")
        bucket = row_bucket(x)
        if bucket is None or tile not in _tiles_for(bucket) or (bucket > _FEW_ROWS and not _has_gpu(x)):
            return NoGain("it is for another number of rows")
        if tile is not ONE_ROW and (reason := lacks_tensor_cores(x.device)):
            return NoGain(reason)
        if torch.are_deterministic_algorithms_enabled():
            return ForNow("deterministic algorithms are on, and a choice by timing may differ between runs")
        if is_checking() or not _has_gpu(x) or max(map(len, weights)) <= _SMALL:
            return None
        key = x.device, x.dtype, bucket, *(weight.shape for weight in weights)
        if key not in self.winners:
            if is_capturing(x.device):
                return ForNow("it cannot be timed during graph capture")
            tiles = (ONE_ROW,) if lacks_tensor_cores(x.device) else _tiles_for(bucket)
            self.winners[key] = self._race(tiles, x, *weights)
        winner = self.winners[key]
        if isinstance(winner, str):
            return winner
        return None if winner is tile else NoGain("another tile is faster here")

    def _race(self, tiles: tuple[Tile, ...], x: Tensor, *weights: Tensor) -> Tile | str:
        try:
            # A dispatch mode, such as a FLOP counter or selective checkpointing, must not see these calls.
            with torch.no_grad(), _disable_current_modes():
                times = gpu_times(self._warmed_up(tiles, x.contiguous(), *weights), x.device)
        except torch.OutOfMemoryError:  # asking again at each call would empty the allocator's cache each time
            return "there was too little memory to time it"
        stock = times.pop(None)
        best = min(times, key=times.__getitem__, default=None)
        return best if best and times[best] < _MARGIN * stock else _STOCK_WINS

    def _warmed_up(self, tiles: tuple[Tile, ...], *args: Tensor) -> dict[Tile | None, Callable[[], object]]:
        """Stock, under None, and each tile that fits this GPU's shared memory."""
        contenders: dict[Tile | None, Callable[[], object]] = {None: functools.partial(self.stock, *args)}
        self.stock(*args)
        for tile in tiles:
            run = functools.partial(self.run, self.plan(tile, *args), *args)
            with contextlib.suppress(OutOfResources):
                run()
                contenders[tile] = run
        return contenders


def _stock_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    out: Tensor = dispatch(find_op("swiglu"), project(x, gate_weight), project(x, up_weight))
    return out


QKV = Projection("linear_qkv", linear.plan_qkv, linear.run_qkv, find_op("linear_qkv").reference)
SWIGLU = Projection("linear_swiglu", linear.plan_swiglu, linear.run_swiglu, _stock_swiglu)
KERNELS = [projection.kernel(name, tile) for projection in (QKV, SWIGLU) for name, tile in _TILES.items()]
