"""Only the tokens and the first product are saved, and no sum uses atomics, so results repeat bit for bit.

The activation is weighted by the token's share before the second product, whose wide result is then not needed again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel import Kernel
from accel._dispatch._autograd import refuse_second_derivative
from accel._dispatch._composite import sample_by_sample
from accel.backends.cuda.grouped import products_for
from accel.backends.cuda.launch import WARPS, launch, tiles
from accel.ops._experts.layout import route

_TILE = {"ROWS": 8, "COLUMNS": 256, "num_warps": 2 * WARPS}


@triton.jit(do_not_specialize=["count"])
def experts_gather(
    x_ptr: tl.tensor,
    visits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x_ptr += tl.load(visits_ptr + row, row < count, other=0) // K * WIDTH
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < count) & (column < WIDTH)
        tl.store(out_ptr + row * WIDTH + column, tl.load(x_ptr + column, inside), inside)


@triton.jit(do_not_specialize=["count"])
def experts_combine(
    x_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, total = (token < count) & (column < WIDTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in range(K):
        row = tl.load(rows_ptr + token * K + slot, token < count, other=0)
        total += tl.load(x_ptr + row * WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + column, total, inside)


@triton.jit(do_not_specialize=["count"])
def experts_activate(
    both_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    visits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    dboth_ptr: tl.tensor,
    dshares_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given an upstream gradient, it writes those of gate, up and the share too."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    visit = tl.load(visits_ptr + row, row < count, other=0)
    share, dshare = tl.load(shares_ptr + visit).to(tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside, place = (row < count) & (column < WIDTH), row * (2 * WIDTH) + column
        gate = tl.load(both_ptr + place, inside, other=0.0).to(tl.float32)
        up = tl.load(both_ptr + place + WIDTH, inside, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if out_ptr is not None:
            tl.store(out_ptr + row * WIDTH + column, gate * sigmoid * up * share, inside)
        if upstream_ptr is not None:
            upstream = tl.load(upstream_ptr + row * WIDTH + column, inside, other=0.0).to(tl.float32)
            dshare += upstream * (gate * sigmoid * up)
            tl.store(dboth_ptr + place, upstream * share * up * (sigmoid * (1 + gate * (1 - sigmoid))), inside)
            tl.store(dboth_ptr + place + WIDTH, upstream * share * (gate * sigmoid), inside)
    if upstream_ptr is not None:
        tl.store(dshares_ptr + visit, tl.sum(dshare, 1, keep_dims=True), row < count)


def _launch(kernel: Any, tensors: tuple[Tensor | None, ...], count: int, across: int = 1, **sizes: int) -> None:
    launch(kernel, tiles(count, _TILE["ROWS"]) * across, tensors, count, **sizes, **_TILE)


def _gather(x: Tensor, visits: Tensor) -> Tensor:
    (tokens, width), out = x.shape, x.new_empty(len(visits), x.shape[1])
    _launch(experts_gather, (x, visits, out), len(out), WIDTH=width, K=len(out) // tokens)
    return out


def _combine(x: Tensor, rows: Tensor) -> Tensor:
    (tokens, k), width = rows.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    _launch(experts_combine, (x, rows, out), tokens, tiles(width, _TILE["COLUMNS"]), WIDTH=width, K=k)
    return out


def _activate(both: Tensor, *others: Tensor | None) -> None:
    _launch(experts_activate, (both, *others), len(both), WIDTH=both.shape[1] // 2)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
        (visits, rows, ends), grouped = route(chosen, len(down)), products_for(gate_up, down)
        both = grouped.multiply(_gather(x, visits), gate_up.mT, ends)
        weighted = x.new_empty(len(both), down.shape[2])
        _activate(both, shares, visits, weighted, None, None, None)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, shares, gate_up, down, both, visits, rows, ends)
        return _combine(grouped.multiply(weighted, down.mT, ends), rows)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the experts op", "Use accel.patch_all(skip='experts')")
        x, shares, gate_up, down, both, visits, rows, ends = ctx.saved_tensors
        both, shares, visits, rows = (t.contiguous() for t in (both, shares, visits, rows))  # after any offloading
        grouped, dy = products_for(gate_up, down), _gather(dy.contiguous(), visits)
        dweighted, dboth, dshares = grouped.multiply(dy, down, ends), torch.empty_like(both), torch.empty_like(shares)
        weighted = torch.empty_like(dweighted) if ctx.needs_input_grad[3] else None
        _activate(both, shares, visits, weighted, dweighted, dboth, dshares)
        ddown = None if weighted is None else grouped.weight_gradient(dy, weighted, down, ends)
        del dy, dweighted, weighted
        dgate_up = None if x is None else grouped.weight_gradient(dboth, _gather(x.contiguous(), visits), gate_up, ends)
        dx = _combine(grouped.multiply(dboth, gate_up, ends), rows) if ctx.needs_input_grad[0] else None
        return dx, dshares, dgate_up, ddown, None


def _experts(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        result: Tensor = _Experts.apply(x.contiguous(), shares.contiguous(), gate_up, down, chosen)
    return result


def _refuses(x: Tensor, *_: Tensor) -> str | None:
    matmul = torch.backends.cuda.matmul
    if x.dtype == torch.float32 and (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    ):
        return "TF32 is allowed, and stock's products are then the faster"
    return None


KERNEL = Kernel("experts", _experts, refuses=_refuses, composite=True)
