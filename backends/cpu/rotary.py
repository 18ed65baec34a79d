from array import array

from torch import Tensor, get_num_threads

from accel._dispatch._plan import Launch
from accel.backends.cpu import build
from accel.ops._rotary.layout import Geometry, kernels


def _plan(g: Geometry, backward: bool) -> Launch:
    symbol = "backward" if backward else "forward"
    run, pack = build.function("rotary", symbol, "7Pq", X=g.input, TABLE=g.table, PRODUCT=g.product, OUT=g.output)
    fields = array("q", [g.batches, g.tokens, g.half, *g.cos_strides, *g.sin_strides])
    for operand in (g.q, g.k):
        fields.extend([operand.heads, *operand.strides, *operand.output_strides])

    def launch(tensors: tuple[Tensor, ...]) -> None:
        run(pack(*map(Tensor.data_ptr, tensors), fields.buffer_info()[0], get_num_threads()))

    return launch


KERNELS = kernels(_plan)
