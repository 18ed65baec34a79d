from collections.abc import Sequence

import torch
from torch import Tensor
from torch import get_num_threads as threads

from accel import Kernel
from accel._dispatch._plan import Launch, planned
from accel.backends.cpu import build
from accel.ops._rows import allocator, has_even_rows, row_step, rows_and_width


def _function(symbol: str, fields: str, gate: Tensor, up: Tensor) -> build.Function:
    output = torch.promote_types(gate.dtype, up.dtype)
    return build.function("swiglu", symbol, fields, GATE=gate.dtype, UP=up.dtype, OUT=output)


@planned(has_even_rows)
def _forward(gate: Tensor, up: Tensor) -> Launch:
    run, pack = _function("forward", "3P5q", gate, up)
    new_out = allocator(gate, torch.promote_types(gate.dtype, up.dtype))
    (rows, width), step, up_step = rows_and_width(gate), row_step(gate), row_step(up)

    def launch(gate: Tensor, up: Tensor) -> Tensor:
        out = new_out()
        run(pack(gate.data_ptr(), up.data_ptr(), out.data_ptr(), rows, width, step, up_step, threads()))
        return out

    return launch


@planned(has_even_rows)
def _backward(dout: Tensor, gate: Tensor, up: Tensor, *, needs: Sequence[bool]) -> Launch:
    run, pack = _function("backward", "5P6q", gate, up)
    new_dgate, new_dup = allocator(gate, gate.dtype), allocator(up, up.dtype)
    sizes = *rows_and_width(gate), row_step(dout), row_step(gate), row_step(up)

    def launch(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        dgate, dup = new_dgate(), new_dup()
        run(pack(*map(Tensor.data_ptr, (dout, gate, up, dgate, dup)), *sizes, threads()))
        return dgate, dup

    return launch


KERNEL = Kernel("swiglu", _forward, _backward)
