"""An adapter's first matmul and its gradients, with dropout's mask applied in registers.

The results are too small to fill a GPU, so each sum is split among programs. Their parts are added up afterwards in a
fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import Launcher, lacks_tensor_cores, power_of_two, resident_programs, tiles
from accel.plugin import Kernel, NoGain, planned

_MOST_RANK = 128  # beyond which a program's sums outgrow its registers, and the mask is little beside the matmuls
_LEAST_STEPS = 4  # of a program's loop, or its part would be a large share of what it moves


@triton.jit
def _load_masked(x_ptr: tl.tensor, mask_ptr: tl.tensor, place: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """The mask is a factor, as in stock, so that a dropped NaN or infinity still shows."""
    x = tl.load(x_ptr + place, in_bounds, other=0.0)
    mask = tl.load(mask_ptr + place, in_bounds, other=0).to(x.dtype)
    return x * mask, mask


@triton.jit(do_not_specialize=["rows", "steps"])
def lora_down_kernel(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes a tile of rows, and `steps` tiles of columns."""
    splits = tl.cdiv(width, steps * COLUMNS)
    split, rank = tl.program_id(0) % splits, tl.arange(0, RANKS)
    row = (tl.program_id(0) // splits).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(width, COLUMNS))):
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        dropped, _ = _load_masked(x_ptr, mask_ptr, row * width + column, (row < rows) & (column < width))
        a = tl.load(a_ptr + rank[:, None] * width + column, (rank[:, None] < RANK) & (column < width), other=0.0)
        total = tl.dot(dropped, tl.trans(a), total)
    place = (split.to(tl.int64) * rows + row) * RANK + rank[None, :]
    tl.store(parts_ptr + place, total, (row < rows) & (rank[None, :] < RANK))


@triton.jit(do_not_specialize=["rows", "steps"])
def lora_down_grad_kernel(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    grad_low_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    ACCUMULATE: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes a tile of columns, and `steps` tiles of rows."""
    across = tl.cdiv(width, COLUMNS)
    split, rank = tl.program_id(0) // across, tl.arange(0, RANKS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_a, place_in_a = (rank[:, None] < RANK) & (column < width), rank[:, None] * width + column
    a = tl.load(a_ptr + place_in_a, in_a, other=0.0)
    total = tl.zeros((RANKS, COLUMNS), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(rows, ROWS))):
        row = (step * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place, in_bounds = row * width + column, (row < rows) & (column < width)
        dropped, mask = _load_masked(x_ptr, mask_ptr, place, in_bounds)
        grad_low = tl.load(grad_low_ptr + row * RANK + rank[None, :], (row < rows) & (rank[None, :] < RANK), other=0.0)
        total = tl.dot(tl.trans(grad_low), dropped, total)
        if grad_x_ptr is not None:
            grad_x = tl.dot(grad_low, a).to(a.dtype) * mask
            if ACCUMULATE:
                grad_x += tl.load(grad_x_ptr + place, in_bounds)
            tl.store(grad_x_ptr + place, grad_x, in_bounds)
    tl.store(parts_ptr + split.to(tl.int64) * RANK * width + place_in_a, total, in_a)


@dataclass(frozen=True)
class LoraDownPlan:
    launcher: Launcher
    new_parts: Callable[[], Tensor]


def _split(device: torch.device, warps: int, result_tiles: int, summed_tiles: int) -> tuple[int, int]:
    """How many programs share a tile of the result, and the steps of each."""
    wanted = max(1, resident_programs(device, warps) // result_tiles)
    steps = max(_LEAST_STEPS, tiles(summed_tiles, wanted))
    return tiles(summed_tiles, steps), steps


def _numbers(x: Tensor, a: Tensor) -> dict[str, int]:
    ranks = max(16, power_of_two(len(a)))  # the least that tensor cores take
    warps = 4 if ranks <= 32 else 8
    return {"rows": len(x), "width": x.shape[1], "RANK": len(a), "RANKS": ranks, "num_warps": warps, "num_stages": 3}


def _plan_forward(x: Tensor, a: Tensor) -> LoraDownPlan:
    numbers, tile_rows, columns = _numbers(x, a), 64 if len(a) <= 32 else 128, 64
    row_tiles = tiles(len(x), tile_rows)
    splits, steps = _split(x.device, numbers["num_warps"], row_tiles, tiles(x.shape[1], columns))
    launcher = Launcher(lora_down_kernel, row_tiles * splits, **numbers, steps=steps, ROWS=tile_rows, COLUMNS=columns)
    return LoraDownPlan(launcher, partial(torch.empty, (splits, len(x), len(a)), dtype=torch.float32, device=x.device))


def _plan_backward(x: Tensor, a: Tensor, accumulate: bool) -> LoraDownPlan:
    numbers, tile_rows, columns = _numbers(x, a), 32, 128
    column_tiles = tiles(x.shape[1], columns)
    splits, steps = _split(x.device, numbers["num_warps"], column_tiles, tiles(len(x), tile_rows))
    numbers |= {"steps": steps, "ACCUMULATE": accumulate, "ROWS": tile_rows, "COLUMNS": columns}
    launcher = Launcher(lora_down_grad_kernel, column_tiles * splits, **numbers)
    return LoraDownPlan(launcher, partial(torch.empty, (splits, *a.shape), dtype=torch.float32, device=x.device))


@planned(_plan_forward)
def lora_down_masked(plan: LoraDownPlan, x: Tensor, a: Tensor, mask: Tensor) -> Tensor:
    parts = plan.new_parts()
    plan.launcher.launch(x=x, a=a, mask=mask, parts=parts)
    return parts.sum(0).to(x.dtype)


@planned(_plan_backward)
def lora_down_grad_masked(
    plan: LoraDownPlan, x: Tensor, a: Tensor, mask: Tensor, grad_low: Tensor, grad_x: Tensor | None, accumulate: bool
) -> Tensor:
    parts = plan.new_parts()
    plan.launcher.launch(x=x, a=a, mask=mask, grad_low=grad_low, grad_x=grad_x, parts=parts)
    return parts.sum(0).to(x.dtype)


def _refuses(x: Tensor, a: Tensor, *_: object) -> str | None:
    if x.dtype == torch.float32:
        return NoGain("in fp32, the matmuls cost more than the dropout mask")
    return NoGain(f"the LoRA rank exceeds {_MOST_RANK}") if len(a) > _MOST_RANK else lacks_tensor_cores(x.device)


KERNELS = [
    Kernel("lora_down", lora_down_masked, refuses=_refuses),
    Kernel("lora_down_grad", lora_down_grad_masked, refuses=_refuses),
]
