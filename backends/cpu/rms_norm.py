from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from accel import Kernel
from accel._layout import allocator, has_even_rows, row_step, rows_and_width
from accel._plan import Launch, planned
from accel.backends.cpu import build


def _function(symbol: str, fields: str, x: Tensor, weight: Tensor) -> build.Function:
    output = torch.promote_types(x.dtype, weight.dtype)
    return build.function("rms_norm", symbol, fields, X=x.dtype, WEIGHT=weight.dtype, OUT=output)


@planned(has_even_rows)
def _forward(x: Tensor, weight: Tensor, eps: float) -> Launch:
    run, pack = _function("forward", "3Pd4q", x, weight)
    new_y = allocator(x, torch.promote_types(x.dtype, weight.dtype))
    sizes = *rows_and_width(x), row_step(x)

    def launch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = new_y()
        run(pack(x.data_ptr(), weight.data_ptr(), y.data_ptr(), eps, *sizes, get_num_threads()))
        return y

    return launch


@planned(has_even_rows)
def _backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float, *, needs: Sequence[bool]) -> Launch:
    run, pack = _function("backward", "5Pd5q", x, weight)
    new_dx = allocator(x, x.dtype)
    sizes = *rows_and_width(x), row_step(dy), row_step(x)

    def launch(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor | None]:
        dx, dweight = new_dx(), torch.empty_like(weight) if needs[1] else None
        pointers = *map(Tensor.data_ptr, (dy, x, weight, dx)), 0 if dweight is None else dweight.data_ptr()
        if run(pack(*pointers, eps, *sizes, get_num_threads())):
            raise MemoryError("no memory to sum the gradient of rms_norm's weight")
        return dx, dweight

    return launch


KERNEL = Kernel("rms_norm", _forward, _backward)
