"""The adapters of up to three projections in two launches. Each is read where it lies, and rounded in registers.

The first launch shrinks x to the ranks. That result is too small to fill a GPU, so its sums are split among programs.
The second adds up the parts in a fixed order, expands them, and adds the base layers' results. A row's result does not
depend on how many rows there are, and one binary serves any number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TYPES, Launcher, lacks_tensor_cores, tiles
from accel.ops.layouts import AdaptedProjection, lora_add_kernels

ROWS = tl.constexpr(16)  # the least that tensor cores take
RANKS = tl.constexpr(16)
OUTPUTS = tl.constexpr(128)
_LEAST_SPLIT = 256  # columns
_MOST_PARTS = 256  # splits times ranks, which each program of the second launch reads for each of its rows


@triton.jit
def _shrink(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    RANK: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, RANKS] of the product of x with `a`, over one split's columns."""
    total, rank = tl.zeros((ROWS, RANKS), tl.float32), tile * RANKS + tl.arange(0, RANKS)[:, None]
    if a_ptr is not None:
        for first in range(0, SPLIT, DEPTH):
            column = split * SPLIT + first + tl.arange(0, DEPTH)[None, :]
            x = tl.load(x_ptr + row * WIDTH + column, (row < rows) & (column < WIDTH), other=0.0)
            a = tl.load(a_ptr + rank * WIDTH + column, (rank < RANK) & (column < WIDTH), other=0.0)
            total = tl.dot(x.to(DTYPE), tl.trans(a.to(DTYPE)), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["rows"])
def lora_shrink_kernel(
    x_ptr: tl.tensor,
    a0_ptr: tl.tensor,
    a1_ptr: tl.tensor,
    a2_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.tensor,
    RANK0: tl.constexpr,
    RANK1: tl.constexpr,
    RANK2: tl.constexpr,
    START1: tl.constexpr,
    START2: tl.constexpr,
    TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The parts are [tiles of rows, TILES of ranks, SPLITS, ROWS, RANKS]. An adapter's ranks begin at its START."""
    program = tl.program_id(0).to(tl.int64)
    split, tile = program % SPLITS, program // SPLITS % TILES
    row = program // (SPLITS * TILES) * ROWS + tl.arange(0, ROWS)[:, None]
    if tile < START1:
        part = _shrink(x_ptr, a0_ptr, tile, split, row, rows, RANK0, DTYPE, PRECISION, WIDTH, SPLIT, DEPTH)
    elif tile < START2:
        part = _shrink(x_ptr, a1_ptr, tile - START1, split, row, rows, RANK1, DTYPE, PRECISION, WIDTH, SPLIT, DEPTH)
    else:
        part = _shrink(x_ptr, a2_ptr, tile - START2, split, row, rows, RANK2, DTYPE, PRECISION, WIDTH, SPLIT, DEPTH)
    tl.store(parts_ptr + program * (ROWS * RANKS) + _within_a_part(), part)


@triton.jit
def _within_a_part() -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]


@triton.jit
def _expand(
    base_ptr: tl.tensor,
    b_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[ROWS, OUTPUTS] of one projection's sum, with their places and which of them exist. It rounds as stock does."""
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    place, exists = row * size + output[None, :], (row < rows) & (output[None, :] < size)
    result = tl.load(base_ptr + place, exists, other=0.0)
    if b_ptr is not None:
        update = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for first in range(0, RANK, RANKS):
            rank, low = first + tl.arange(0, RANKS)[None, :], tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                low += tl.load(parts_ptr + (first * SPLITS + split * RANKS) * ROWS + _within_a_part())
            low = tl.where(rank < RANK, low, 0.0)  # an infinity in x leaves NaN beyond the rank
            b = tl.load(b_ptr + output[:, None] * RANK + rank, (output[:, None] < size) & (rank < RANK), other=0.0)
            update = tl.dot(low.to(DTYPE), tl.trans(b.to(DTYPE)), update, input_precision=PRECISION)
        scaled = (update.to(DTYPE).to(tl.float32) * scale).to(DTYPE)
        result = (result.to(tl.float32) + scaled.to(tl.float32)).to(result.dtype)
    return result, place, exists


@triton.jit(do_not_specialize=["rows"])
def lora_expand_kernel(
    parts_ptr: tl.tensor,
    base0_ptr: tl.tensor,
    base1_ptr: tl.tensor,
    base2_ptr: tl.tensor,
    b0_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    out0_ptr: tl.tensor,
    out1_ptr: tl.tensor,
    out2_ptr: tl.tensor,
    rows: tl.tensor,
    size0: tl.tensor,
    size1: tl.tensor,
    size2: tl.tensor,
    scale0: tl.tensor,
    scale1: tl.tensor,
    scale2: tl.tensor,
    RANK0: tl.constexpr,
    RANK1: tl.constexpr,
    RANK2: tl.constexpr,
    START1: tl.constexpr,
    START2: tl.constexpr,
    TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Two bases have one output, which is their SwiGLU."""
    program, row_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    tile, row = program // row_tiles, program % row_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    each = SPLITS * ROWS * RANKS
    parts0 = parts_ptr + program % row_tiles * TILES * each
    parts1, parts2 = parts0 + START1 * each, parts0 + START2 * each
    tiles0, tiles1 = tl.cdiv(size0, OUTPUTS), tl.cdiv(size1, OUTPUTS)
    if tile < tiles0:
        first, place, exists = _expand(
            base0_ptr, b0_ptr, parts0, tile, row, rows, size0, scale0, RANK0, SPLITS, DTYPE, PRECISION
        )
        if base1_ptr is not None and out1_ptr is None:
            up, _, _ = _expand(
                base1_ptr, b1_ptr, parts1, tile, row, rows, size0, scale1, RANK1, SPLITS, DTYPE, PRECISION
            )
            gate = first.to(tl.float32)
            silu = (gate / (1 + tl.exp(-gate))).to(first.dtype)
            tl.store(out0_ptr + place, silu.to(tl.float32) * up.to(tl.float32), exists)
        else:
            tl.store(out0_ptr + place, first, exists)
    elif out1_ptr is not None:
        if tile < tiles0 + tiles1:
            second, place1, exists1 = _expand(
                base1_ptr, b1_ptr, parts1, tile - tiles0, row, rows, size1, scale1, RANK1, SPLITS, DTYPE, PRECISION
            )
            tl.store(out1_ptr + place1, second, exists1)
        else:
            own = tile - tiles0 - tiles1
            third, place2, exists2 = _expand(
                base2_ptr, b2_ptr, parts2, own, row, rows, size2, scale2, RANK2, SPLITS, DTYPE, PRECISION
            )
            tl.store(out2_ptr + place2, third, exists2)


@dataclass(frozen=True)
class LoraAddPlan:
    shrink: Launcher
    expand: Launcher
    new_parts: Callable[[], Tensor]
    new_outputs: Sequence[Callable[[], Tensor]]

    def __call__(self, x: Tensor, *by_projection: Sequence[Tensor | None]) -> list[Tensor]:
        bases, a, b = by_projection
        parts, outputs = self.new_parts(), [new() for new in self.new_outputs]
        self.shrink.launch(x=x, parts=parts, **dict(zip(("a0", "a1", "a2"), a, strict=False)))
        self.expand.launch(
            parts=parts,
            **dict(zip(("base0", "base1", "base2"), bases, strict=False)),
            **dict(zip(("b0", "b1", "b2"), b, strict=False)),
            **dict(zip(("out0", "out1", "out2"), outputs, strict=False)),
        )
        return outputs


def _plan(x: Tensor, projections: list[AdaptedProjection], dtype: torch.dtype) -> LoraAddPlan:
    """The sizes of the tiles are estimates: none has been timed on a GPU."""
    width, rows, missing = x.shape[-1], x.shape[:-1].numel(), [0] * (3 - len(projections))
    bases, ranks = [each.base for each in projections], [each.rank for each in projections] + missing
    rank_tiles, row_tiles = [tiles(rank, RANKS.value) for rank in ranks], tiles(rows, ROWS.value)

    # Three TF32 products are exact enough for a 16-bit result. Scalar products need a shallow tile, or they spill.
    is_scalar = bool(lacks_tensor_cores(x.device)) or (dtype == torch.float32 and any(t.dtype == dtype for t in bases))
    depth, precision = (32, "ieee") if is_scalar else (128, "tf32x3" if dtype == torch.float32 else "ieee")
    most_splits = max(4, _MOST_PARTS // max(RANKS.value, *ranks))
    split = tiles(width, most_splits * _LEAST_SPLIT) * _LEAST_SPLIT
    splits = tiles(width, split)

    shared = {"rows": rows, "SPLITS": splits, "DTYPE": TYPES[dtype], "PRECISION": precision, "TILES": sum(rank_tiles)}
    shared |= {"START1": rank_tiles[0], "START2": sum(rank_tiles[:2]), **_numbered("RANK", ranks)}
    parts = row_tiles * sum(rank_tiles) * splits
    shrink = Launcher(lora_shrink_kernel, parts, **shared, WIDTH=width, SPLIT=split, DEPTH=depth, num_stages=3)

    kinds = [(base.shape, base.dtype) for base in bases]
    if len(bases) == 2:
        kinds = [(bases[0].shape, torch.promote_types(bases[0].dtype, bases[1].dtype))]
    programs = row_tiles * sum(tiles(shape[-1], OUTPUTS.value) for shape, _ in kinds)
    sizes = _numbered("size", [base.shape[-1] for base in bases] + missing)
    scales = _numbered("scale", [float(each.scale) for each in projections] + missing)
    return LoraAddPlan(
        shrink,
        Launcher(lora_expand_kernel, programs, **shared, **sizes, **scales, num_stages=1),
        partial(torch.empty, (parts, ROWS.value, RANKS.value), dtype=torch.float32, device=x.device),
        [partial(torch.empty, shape, dtype=kind, device=x.device) for shape, kind in kinds],
    )


def _numbered(name: str, values: Sequence[float]) -> dict[str, float]:
    return {f"{name}{index}": value for index, value in enumerate(values)}


KERNELS = lora_add_kernels(_plan)
