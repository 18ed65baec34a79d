import torch
from torch import Tensor, get_num_threads

from accel._dispatch._plan import Launch
from accel.backends.cpu import build
from accel.ops._norm_rotary.layout import Geometry, kernel

_WIDEST = 2048  # a head is kept on the stack


def _runner(g: Geometry, symbol: str) -> Launch:
    types = {"X": g.input, "WEIGHT": g.weight, "TABLE": g.table, "NORMED": g.normed, "OUT": g.output}
    run, pack = build.function("norm_rotary", symbol, "11Pd8q", **types)
    sizes = g.tokens, g.table_rows, g.half, *g.heads, *g.steps
    return lambda *fields: run(pack(*fields, *sizes, get_num_threads()))


def _forward(g: Geometry) -> Launch:
    run = _runner(g, "forward")
    return lambda *args: run(0, 0, *map(Tensor.data_ptr, args[:8]), 0, args[8])


def _backward(g: Geometry, device: torch.device, weights: bool) -> Launch:
    run = _runner(g, "backward")

    def launch(*args: Tensor) -> list[Tensor]:
        dweights = args[4].new_empty(2 * weights, 2 * g.half)  # empty, its address is 0
        build.require_memory(run(*map(Tensor.data_ptr, (*args[:10], dweights)), args[10]))
        return list(dweights)

    return launch


KERNEL = kernel(_forward, _backward, lambda q, k: f"heads are wider than {_WIDEST}" if q.shape[-1] > _WIDEST else None)
