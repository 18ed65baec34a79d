"""Only the tokens and the first matmul are saved, and no sum uses atomics, so results repeat bit for bit.

The top-k weights are applied before the second matmul, whose wide result is then not needed again.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.grouped import matmuls_for
from accel.backends.cuda.launch import WARPS, lacks_tensor_cores, launch, tiles
from accel.ops.layouts import GroupedMatmul, Routing
from accel.plugin import ForNow, Kernel, differentiable_backward, find_op, sample_by_sample

Tensors = dict[str, Tensor | None]
_TILE = {"ROWS": 8, "COLUMNS": 256, "num_warps": 2 * WARPS}


@triton.jit(do_not_specialize=["count"])
def experts_gather(
    x_ptr: tl.tensor,
    sort_indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x_ptr += tl.load(sort_indices_ptr + row, row < count, other=0) // K * WIDTH
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = (row < count) & (column < WIDTH)
        tl.store(out_ptr + row * WIDTH + column, tl.load(x_ptr + column, mask), mask)


@triton.jit(do_not_specialize=["count"])
def experts_combine(
    x_ptr: tl.tensor,
    unsort_indices_ptr: tl.tensor,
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
    mask, total = (token < count) & (column < WIDTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in range(K):
        row = tl.load(unsort_indices_ptr + token * K + slot, token < count, other=0)
        total += tl.load(x_ptr + row * WIDTH + column, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + column, total, mask)


@triton.jit(do_not_specialize=["count"])
def experts_activate(
    gate_up_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    sort_indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_gate_up_ptr: tl.tensor,
    grad_topk_weights_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given the gradient of its output, it writes those of gate, up and the top-k weight too."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    index = tl.load(sort_indices_ptr + row, row < count, other=0)
    weight, grad_weight = tl.load(topk_weights_ptr + index).to(tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask, offset = (row < count) & (column < WIDTH), row * (2 * WIDTH) + column
        gate = tl.load(gate_up_ptr + offset, mask, other=0.0).to(tl.float32)
        up = tl.load(gate_up_ptr + offset + WIDTH, mask, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if out_ptr is not None:
            tl.store(out_ptr + row * WIDTH + column, gate * sigmoid * up * weight, mask)
        if grad_out_ptr is not None:
            grad_out = tl.load(grad_out_ptr + row * WIDTH + column, mask, other=0.0).to(tl.float32)
            grad_weight += grad_out * (gate * sigmoid * up)
            tl.store(grad_gate_up_ptr + offset, grad_out * weight * up * (sigmoid * (1 + gate * (1 - sigmoid))), mask)
            tl.store(grad_gate_up_ptr + offset + WIDTH, grad_out * weight * (gate * sigmoid), mask)
    if grad_out_ptr is not None:
        tl.store(grad_topk_weights_ptr + index, tl.sum(grad_weight, 1, keep_dims=True), row < count)


def _launch(kernel: Any, tensors: Tensors, count: int, across: int = 1, **sizes: int) -> None:
    launch(kernel, tiles(count, _TILE["ROWS"]) * across, tensors, count=count, **sizes, **_TILE)


def _gather(x: Tensor, sort_indices: Tensor) -> Tensor:
    (tokens, width), out = x.shape, x.new_empty(len(sort_indices), x.shape[1])
    tensors: Tensors = {"x": x, "sort_indices": sort_indices, "out": out}
    _launch(experts_gather, tensors, len(out), WIDTH=width, K=len(out) // tokens)
    return out


def _combine(x: Tensor, unsort_indices: Tensor) -> Tensor:
    (tokens, k), width = unsort_indices.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    tensors: Tensors = {"x": x, "unsort_indices": unsort_indices, "out": out}
    _launch(experts_combine, tensors, tokens, tiles(width, _TILE["COLUMNS"]), WIDTH=width, K=k)
    return out


def _activate(gate_up: Tensor, **others: Tensor | None) -> None:
    _launch(experts_activate, {"gate_up": gate_up, **others}, len(gate_up), WIDTH=gate_up.shape[1] // 2)


def _saved_routing(indices: list[Tensor]) -> Routing:
    return Routing(*(t.contiguous() for t in indices))  # offloading may have changed their strides


class _Project(torch.autograd.Function):
    """From the tokens to each row's gate and up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, routing: Routing, grouped: GroupedMatmul) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, gate_up, *routing)
        return grouped.multiply(_gather(x, routing.sort_indices), gate_up.mT, routing.group_ends)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_projected: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate_up, *indices), needs = ctx.saved_tensors, ctx.needs_input_grad
        sort_indices, unsort_indices, group_ends = routing = _saved_routing(indices)
        grouped = matmuls_for(gate_up)
        if torch.is_grad_enabled():
            x = gate_up.new_zeros(len(unsort_indices), gate_up.shape[2]) if x is None else x
            reference = partial(_project_plainly, routing, grouped)
            return *differentiable_backward("experts", reference, (x, gate_up), needs, grad_projected), None, None
        grad_projected, grad_x, grad_gate_up = grad_projected.contiguous(), None, None
        if needs[1]:
            rows = _gather(x.contiguous(), sort_indices)
            grad_gate_up = grouped.weight_gradient(grad_projected, rows, gate_up, group_ends)
            del rows
        if needs[0]:
            grad_x = _combine(grouped.multiply(grad_projected, gate_up, group_ends), unsort_indices)
        return grad_x, grad_gate_up, None, None


def _project_plainly(routing: Routing, grouped: GroupedMatmul, x: Tensor, gate_up: Tensor) -> Tensor:
    rows = x.index_select(0, routing.sort_indices // routing.unsort_indices.shape[1])
    return grouped.linear(rows, gate_up, routing.group_ends)


class _Finish(torch.autograd.Function):
    """From each row's gate and up to the tokens' results."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, topk_weights: Tensor, down: Tensor, routing: Routing, grouped: GroupedMatmul
    ) -> Tensor:
        weighted = projected.new_empty(len(projected), down.shape[2])
        _activate(projected, topk_weights=topk_weights, sort_indices=routing.sort_indices, out=weighted)
        ctx.save_for_backward(projected, topk_weights, down, *routing)
        return _combine(grouped.multiply(weighted, down.mT, routing.group_ends), routing.unsort_indices)

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (projected, topk_weights, down, *indices), needs = ctx.saved_tensors, ctx.needs_input_grad
        sort_indices, _, group_ends = routing = _saved_routing(indices)
        grouped = matmuls_for(down)
        if torch.is_grad_enabled():
            reference, args = partial(_finish_plainly, routing, grouped), (projected, topk_weights, down)
            return *differentiable_backward("experts", reference, args, needs, grad_output), None, None
        projected, topk_weights = projected.contiguous(), topk_weights.contiguous()
        grad_rows = _gather(grad_output.contiguous(), sort_indices)
        grad_weighted = grouped.multiply(grad_rows, down, group_ends)
        grad_projected, grad_topk_weights = torch.empty_like(projected), torch.empty_like(topk_weights)
        weighted = torch.empty_like(grad_weighted) if needs[2] else None
        _activate(
            projected,
            topk_weights=topk_weights,
            sort_indices=sort_indices,
            out=weighted,
            grad_out=grad_weighted,
            grad_gate_up=grad_projected,
            grad_topk_weights=grad_topk_weights,
        )
        grad_down = None if weighted is None else grouped.weight_gradient(grad_rows, weighted, down, group_ends)
        return grad_projected, grad_topk_weights, grad_down, None, None


def _finish_plainly(
    routing: Routing, grouped: GroupedMatmul, projected: Tensor, topk_weights: Tensor, down: Tensor
) -> Tensor:
    results = grouped.linear(find_op("swiglu").reference(*projected.chunk(2, 1)), down, routing.group_ends)
    return (results[routing.unsort_indices] * topk_weights.unsqueeze(2)).sum(1).to(projected.dtype)


def grouped_experts(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        routing, grouped = Routing.of(topk_ids, len(down)), matmuls_for(gate_up, down)
        projected = _Project.apply(x.contiguous(), gate_up, routing, grouped)
        result: Tensor = _Finish.apply(projected, topk_weights.contiguous(), down, routing, grouped)
    return result


def _refuses(x: Tensor, *_: Tensor) -> str | None:
    matmul = torch.backends.cuda.matmul
    if x.dtype == torch.float32 and (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    ):
        return ForNow("TF32 is allowed, which makes PyTorch's matmuls faster than this kernel")
    return lacks_tensor_cores(x.device)


KERNEL = Kernel("experts", grouped_experts, refuses=_refuses, composite=True)
