import torch
from torch import Tensor, get_num_threads

from accel._dispatch._plan import Launch
from accel.backends.cpu import build
from accel.backends.cpu.build import address
from accel.ops._norm.layout import kernels
from accel.ops._rows import row_step, rows_and_width


def _macros(x: Tensor, residual: Tensor | None, weight: Tensor) -> dict[str, torch.dtype | bool]:
    other = x.dtype if residual is None else residual.dtype
    total = torch.promote_types(x.dtype, other)
    types = {"X": x.dtype, "RESIDUAL": other, "SUM": total, "OUT": torch.promote_types(total, weight.dtype)}
    return {**types, "WEIGHT": weight.dtype, "ADD": residual is not None}


def _forward(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, round_sum: bool) -> Launch:
    macros = _macros(x, residual, weight)
    run, pack = build.function("norm", "forward", "6Pd5q", **macros, CENTRED=bias is not None, ROUND_SUM=round_sum)
    sizes = *rows_and_width(x), row_step(x), row_step(residual)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, y: Tensor, total: Tensor, eps: float
    ) -> None:
        added, summed = (0, 0) if residual is None else (residual.data_ptr(), total.data_ptr())
        vectors = weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        run(pack(x.data_ptr(), added, *vectors, y.data_ptr(), summed, eps, *sizes, get_num_threads()))

    return launch


def _backward(dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, centred: bool, vectors: int) -> Launch:
    macros = _macros(x, dtotal, weight)
    run, pack = build.function("norm", "backward", "6Pd6q", **macros, CENTRED=centred, ROUND_SUM=True)
    sizes = *rows_and_width(x), *map(row_step, (dy, dtotal, x))

    def launch(dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, dx: Tensor, eps: float) -> list[Tensor]:
        dvectors = weight.new_empty(vectors, len(weight))  # empty, its address is 0
        build.require_memory(
            run(pack(*map(address, (dy, dtotal, x, weight, dx, dvectors)), eps, *sizes, get_num_threads()))
        )
        return list(dvectors)

    return launch


KERNELS = kernels(_forward, _backward)
