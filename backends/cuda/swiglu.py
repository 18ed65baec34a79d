from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel import Kernel
from accel._dispatch._plan import Launch, planned
from accel.backends.cuda.launch import TILE, WARPS, launcher, power_of_two, tiles
from accel.ops._rows import allocator, has_even_rows, row_step, rows_and_width


@triton.jit
def _place(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def swiglu_forward(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    gate_step: tl.tensor,
    up_step: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _place(rows, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + row * gate_step + column, inside).to(tl.float32)
    up = tl.load(up_ptr + row * up_step + column, inside).to(tl.float32)
    silu = (gate / (1 + tl.exp(-gate))).to(gate_ptr.dtype.element_ty)  # stock rounds here
    tl.store(out_ptr + row * width + column, silu.to(tl.float32) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward(
    dout_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    dup_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    dout_step: tl.tensor,
    gate_step: tl.tensor,
    up_step: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _place(rows, width, ROWS, COLUMNS)
    dout = tl.load(dout_ptr + row * dout_step + column, inside).to(tl.float32)
    gate = tl.load(gate_ptr + row * gate_step + column, inside).to(tl.float32)
    up = tl.load(up_ptr + row * up_step + column, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dgate_ptr + row * width + column, dout * up * (sigmoid * (1 + gate * (1 - sigmoid))), inside)
    tl.store(dup_ptr + row * width + column, dout * (gate * sigmoid), inside)


def _launcher(kernel: Any, *inputs: Tensor) -> Callable[..., None]:
    rows, width = rows_and_width(inputs[0])
    columns = min(power_of_two(width), TILE)
    programs = tiles(rows, TILE // columns) * tiles(width, columns)
    steps = map(row_step, inputs)
    return launcher(kernel, programs, rows, width, *steps, ROWS=TILE // columns, COLUMNS=columns, num_warps=WARPS)


@planned(has_even_rows)
def _forward(gate: Tensor, up: Tensor) -> Launch:
    run = _launcher(swiglu_forward, gate, up)
    new_out = allocator(gate, torch.promote_types(gate.dtype, up.dtype))

    def launch(gate: Tensor, up: Tensor) -> Tensor:
        out = new_out()
        run((gate, up, out))
        return out

    return launch


@planned(has_even_rows)
def _backward(dout: Tensor, gate: Tensor, up: Tensor, *, needs: Sequence[bool]) -> Launch:
    run = _launcher(swiglu_backward, dout, gate, up)
    new_dgate, new_dup = allocator(gate, gate.dtype), allocator(up, up.dtype)

    def launch(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        gradients = new_dgate(), new_dup()
        run((dout, gate, up, *gradients))
        return gradients

    return launch


KERNEL = Kernel("swiglu", _forward, _backward)
