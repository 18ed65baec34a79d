"""The products take nearly all the time, so they go straight to their places, and idle experts are not visited."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from accel import Kernel
from accel._dispatch._autograd import differentiable
from accel._registry._op import OPS
from accel.backends.cpu import linear, swiglu
from accel.ops._experts.layout import Grouped, route
from accel.ops._linear.matmul import is_slow, product_into

_swiglu = differentiable(OPS["swiglu"], swiglu.KERNEL)
Groups = tuple[int, dict[int, slice]]  # the number of experts, and the rows of those that have any


def _product(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.dtype == torch.bfloat16 and is_slow(a):
        linear.multiply(a, b.T, out)
    else:
        product_into(out, a, b)


def _multiply(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    out = rows.new_empty(len(rows), weight.shape[2])
    for expert, part in groups[1].items():
        _product(rows[part], weight[expert], out[part])
    return out


def _outer(a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    count, parts = groups
    out = a.new_empty(count, a.shape[1], b.shape[1])
    for expert, matrix in enumerate(out):
        if part := parts.get(expert):
            _product(a[part].T, b[part], matrix)
        else:
            matrix.zero_()
    return out


_GROUPED = Grouped(_multiply, _outer)


def _experts(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    visits, rows, ends = route(chosen, len(down))
    groups = len(down), {i: slice(*pair) for i, pair in enumerate(pairwise([0, *ends.tolist()])) if pair[0] < pair[1]}
    with torch.autocast("cpu", enabled=False):
        gate, up = _GROUPED.linear(x.index_select(0, visits // chosen.shape[1]), gate_up, groups).chunk(2, 1)
        # Weighted here, where the rows are narrowest, so that the second product's result need not be saved.
        weighted = _swiglu(gate.float(), up * shares.flatten()[visits, None].float()).to(x.dtype)
        return embedding_bag(rows, _GROUPED.linear(weighted, down, groups), mode="sum")


KERNEL = Kernel("experts", _experts, composite=True)
