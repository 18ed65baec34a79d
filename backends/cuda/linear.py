"""Several projections of a few rows in one launch. Each weight is read once, where it lies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import Launcher, power_of_two, tiles


@triton.jit
def _project(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    second_ptr: tl.tensor,
    output: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[OUTPUTS, ROWS] of the product with a weight, and of that with a second unless it is None."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    place = tl.minimum(output, size - 1).to(tl.int64) * WIDTH + column  # a last tile repeats its last output
    total = tl.zeros((OUTPUTS, DEPTH if ROWS == 1 else ROWS), tl.float32)
    second = tl.zeros_like(total)
    for first in range(0, WIDTH, DEPTH):
        in_row = first + column < WIDTH
        x = tl.load(x_ptr + row * WIDTH + first + column, (row < rows) & in_row, other=0.0)
        total = _add_product(total, tl.load(weight_ptr + place + first, in_row, other=0.0), x)
        if second_ptr is not None:
            second = _add_product(second, tl.load(second_ptr + place + first, in_row, other=0.0), x)
    if ROWS == 1:
        total, second = tl.sum(total, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)
    return total, second


@triton.jit
def _add_product(total: tl.tensor, weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    if x.shape[0] == 1:  # the columns are summed after the loop
        total += weight.to(tl.float32) * x.to(tl.float32)
    else:
        total = tl.dot(weight, tl.trans(x), total)
    return total


@triton.jit(do_not_specialize=["rows", "q_size", "k_size", "v_size"])
def linear_qkv_kernel(
    x_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    v_weight_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    rows: tl.tensor,
    q_size: tl.tensor,
    k_size: tl.tensor,
    v_size: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, q_tiles, k_tiles = tl.program_id(0), tl.cdiv(q_size, OUTPUTS), tl.cdiv(k_size, OUTPUTS)
    if tile < q_tiles:
        weight_ptr, out_ptr, size = q_weight_ptr, q_ptr, q_size
    elif tile < q_tiles + k_tiles:
        weight_ptr, out_ptr, size, tile = k_weight_ptr, k_ptr, k_size, tile - q_tiles
    else:
        weight_ptr, out_ptr, size, tile = v_weight_ptr, v_ptr, v_size, tile - q_tiles - k_tiles
    output, row = tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.arange(0, ROWS)[None, :]
    result, _ = _project(x_ptr, weight_ptr, None, output, size, rows, WIDTH, ROWS, OUTPUTS, DEPTH)
    tl.store(out_ptr + row * size + output, result, (output < size) & (row < rows))


@triton.jit(do_not_specialize=["rows", "size"])
def linear_swiglu_kernel(
    x_ptr: tl.tensor,
    gate_weight_ptr: tl.tensor,
    up_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    output, row = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.arange(0, ROWS)[None, :]
    gate, up = _project(x_ptr, gate_weight_ptr, up_weight_ptr, output, size, rows, WIDTH, ROWS, OUTPUTS, DEPTH)
    # Stock rounds both projections, and the activation.
    dtype = out_ptr.dtype.element_ty
    gate, up = gate.to(dtype).to(tl.float32), up.to(dtype).to(tl.float32)
    silu = (gate / (1 + tl.exp(-gate))).to(dtype).to(tl.float32)
    tl.store(out_ptr + row * size + output, silu * up, (output < size) & (row < rows))


@dataclass(frozen=True)
class Tile:
    """The part of a weight that a program reads at a time."""

    outputs: int
    depth: int
    stages: int
    tensor_cores: bool = True

    def launcher(self, kernel: Any, programs: int, x: Tensor, depth: int, **sizes: int) -> Launcher:
        rows = x.numel() // x.shape[-1]
        shape = {"ROWS": max(16, power_of_two(rows)) if self.tensor_cores else 1, "OUTPUTS": self.outputs}
        return Launcher(
            kernel, programs, rows=rows, **sizes, WIDTH=x.shape[-1], **shape, DEPTH=depth, num_stages=self.stages
        )


ONE_ROW = Tile(outputs=4, depth=1024, stages=1, tensor_cores=False)
NARROW = Tile(outputs=32, depth=256, stages=4)
WIDE = Tile(outputs=64, depth=128, stages=4)  # it reads x half as often, and has half the programs


@dataclass(frozen=True)
class LinearPlan:
    launcher: Launcher
    new_outputs: tuple[Callable[[], Tensor], ...]


def _allocators(x: Tensor, *sizes: int) -> tuple[Callable[[], Tensor], ...]:
    return tuple(partial(torch.empty, (*x.shape[:-1], size), dtype=x.dtype, device=x.device) for size in sizes)


def plan_qkv(tile: Tile, x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor) -> LinearPlan:
    sizes = {"q_size": len(q_weight), "k_size": len(k_weight), "v_size": len(v_weight)}
    programs = sum(tiles(size, tile.outputs) for size in sizes.values())
    return LinearPlan(
        tile.launcher(linear_qkv_kernel, programs, x, tile.depth, **sizes), _allocators(x, *sizes.values())
    )


def plan_swiglu(tile: Tile, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> LinearPlan:
    size = len(gate_weight)
    depth = tile.depth // 2 if tile.tensor_cores else tile.depth  # two weights take the shared memory of one
    launcher = tile.launcher(linear_swiglu_kernel, tiles(size, tile.outputs), x, depth, size=size)
    return LinearPlan(launcher, _allocators(x, size))


def run_qkv(plan: LinearPlan, x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor) -> tuple[Tensor, ...]:
    q, k, v = (new() for new in plan.new_outputs)
    plan.launcher.launch(x=x, q_weight=q_weight, k_weight=k_weight, v_weight=v_weight, q=q, k=k, v=v)
    return q, k, v


def run_swiglu(plan: LinearPlan, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    out = plan.new_outputs[0]()
    plan.launcher.launch(x=x, gate_weight=gate_weight, up_weight=up_weight, out=out)
    return out
