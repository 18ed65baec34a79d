"""The experts of a few tokens in three launches, without gradients. A row is one token at one of its top-k experts.

Nothing is sorted: a program looks through the ids for its expert's rows, and multiplies them by a slice of that
expert's weight. So each weight that is needed is read once, and the others never.

It rounds where `grouped_experts` rounds, so that a rollout's log-probs stay close to the trainer's.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.grouped import add_matmul
from accel.backends.cuda.launch import Launcher, lacks_tensor_cores, tiles
from accel.ops.layouts import has_few_expert_rows
from accel.plugin import Kernel, NoGain, is_plain, planned

_MOST_ROWS = 1024  # as in `has_few_expert_rows`
_SUM_TILE = {"SLOTS": 8, "COLUMNS": 256}


@triton.jit(do_not_specialize=["rows", "rows_per_input", "experts"])
def experts_project(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    rows_per_input: tl.tensor,
    experts: tl.tensor,
    depth: tl.tensor,
    size: tl.tensor,
    expert_stride: tl.tensor,
    output_stride: tl.tensor,
    depth_stride: tl.tensor,
    GATED: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes [rows, size].

    If GATED, a weight has twice as many outputs, and the result is SwiGLU of the two halves times the top-k weight.
    """
    across = tl.cdiv(size, OUTPUTS)
    owner, output = tl.program_id(0) // across, tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    place = tl.arange(0, MOST_ROWS)
    ids = tl.load(ids_ptr + place, place < rows, other=-1)
    # There are programs for each expert, or for each row if those are fewer. An expert's first row then does its work.
    by_row = rows < experts
    expert = tl.where(by_row, tl.load(ids_ptr + owner), owner)
    rank = tl.cumsum((ids == expert).to(tl.int32), 0)
    is_first = tl.sum(((rank > 0) & (place < owner)).to(tl.int32), 0) == 0
    count = tl.where((expert >= 0) & (expert < experts) & (is_first | ~by_row), tl.max(rank, 0), 0)

    weight_ptr += expert * expert_stride + output.to(tl.int64) * output_stride
    for done in range(0, count, ROWS):
        nth = done + tl.arange(0, ROWS)
        row = tl.sum((rank[None, :] <= nth[:, None]).to(tl.int32), 1)[None, :]
        is_row = nth[None, :] < count
        total, up = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.zeros((OUTPUTS, ROWS), tl.float32)
        for first in range(0, depth, DEPTH):
            k = first + tl.arange(0, DEPTH)
            x = tl.load(x_ptr + row // rows_per_input * depth + k[:, None], is_row & (k[:, None] < depth), other=0.0)
            tile_ptr, in_tile = (
                weight_ptr + k[None, :].to(tl.int64) * depth_stride,
                (output < size) & (k[None, :] < depth),
            )
            total = add_matmul(total, tl.load(tile_ptr, in_tile, other=0.0), x, first >= 0)
            if GATED:
                up = add_matmul(
                    up, tl.load(tile_ptr + tl.cast(size, tl.int64) * output_stride, in_tile, other=0.0), x, first >= 0
                )
        if GATED:
            dtype = out_ptr.dtype.element_ty
            gate = total.to(dtype).to(tl.float32)
            topk_weight = tl.load(topk_weights_ptr + row, is_row, other=0.0).to(tl.float32)
            total = gate * tl.sigmoid(gate) * up.to(dtype).to(tl.float32) * topk_weight
        tl.store(out_ptr + row * size + output, total, is_row & (output < size))


@triton.jit(do_not_specialize=["k", "experts"])
def experts_sum(
    x_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    k: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    token, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((SLOTS, COLUMNS), tl.float32)
    for first in range(0, k, SLOTS):
        slot = first + tl.arange(0, SLOTS)[:, None]
        row = token * k + slot
        expert = tl.load(ids_ptr + row, slot < k, other=-1)
        is_written = (expert >= 0) & (expert < experts)
        total += tl.load(x_ptr + row * width + column, is_written & (column < width), other=0.0).to(tl.float32)
    tl.store(out_ptr + token * width + column, tl.sum(total, 0, keep_dims=True), column < width)


@dataclass(frozen=True)
class ExpertsPlan:
    gate_up: Launcher
    down: Launcher
    sum_by_token: Launcher


def _projection(weight: Tensor, rows: int, rows_per_input: int, gated: bool) -> Launcher:
    """A program reads 16 KB of weights at a time, as a dense layer's does. No tile has been timed on a GPU.

    The first matmul has fewer outputs, so its tiles are narrower: one token of 30B-A3B then has 192 programs.
    """
    (experts, size, depth), strides = weight.shape, weight.stride()
    size, outputs = (size // 2, 32) if gated else (size, 64)
    return Launcher(
        experts_project,
        min(rows, experts) * tiles(size, outputs),
        rows=rows,
        rows_per_input=rows_per_input,
        experts=experts,
        depth=depth,
        size=size,
        **dict(zip(("expert_stride", "output_stride", "depth_stride"), strides, strict=True)),
        GATED=gated,
        MOST_ROWS=_MOST_ROWS,
        ROWS=16,
        OUTPUTS=outputs,
        DEPTH=32 if weight.dtype == torch.float32 else 128,
        num_stages=4,
    )


def _plan(gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> ExpertsPlan:
    (tokens, k), (experts, hidden, _) = topk_ids.shape, down.shape
    programs = tokens * tiles(hidden, _SUM_TILE["COLUMNS"])
    return ExpertsPlan(
        _projection(gate_up, tokens * k, k, gated=True),
        _projection(down, tokens * k, 1, gated=False),
        Launcher(experts_sum, programs, k=k, experts=experts, width=hidden, **_SUM_TILE),
    )


@planned(_plan, gate_up=lambda weight: True, down=lambda weight: True)
def decode_experts(
    plan: ExpertsPlan, x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor
) -> Tensor:
    rows, (_, hidden, width) = topk_ids.numel(), down.shape
    activated, results, out = x.new_empty(rows, width), x.new_empty(rows, hidden), x.new_empty(x.shape)
    plan.gate_up.launch(x=x, weight=gate_up, topk_weights=topk_weights, ids=topk_ids, out=activated)
    plan.down.launch(x=activated, weight=down, ids=topk_ids, out=results)
    plan.sum_by_token.launch(x=results, ids=topk_ids, out=out)
    return out


def _refuses(x: Tensor, *others: Tensor) -> str | None:
    if not (is_plain(x) and has_few_expert_rows(x, *others)):
        return NoGain("it is only for a few tokens, without gradients or torch.compile")
    reason = lacks_tensor_cores(x.device)
    return NoGain(reason) if reason else None  # the grouped kernel refuses too, and is the one that status() lists


KERNEL = Kernel("experts", decode_experts, refuses=_refuses)
