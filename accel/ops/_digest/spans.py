"""A digest kernel that reads a table of addresses, so that one launch serves all the weights of a model."""

import array
import itertools
from collections.abc import Callable

import torch
from torch import _VF, Tensor

from accel._support._runtime import send
from accel.ops._digest.layout import BLOCK, PIECE, SUMS


class DigestOfSpans:
    """The forward of a `digest` kernel that hashes many spans of memory in one launch.

    A matrix and a list of tensors use the same launch, so one first-use check covers both.

    Args:
        launch: A function that takes `spans, inner, outer, out` and the number of pieces. It adds the digest of each
            span to the corresponding row of `out`. `spans` is an int64 tensor with three rows: the addresses, the sizes
            in bytes, and the number of pieces in all earlier spans.
    """

    BLOCK, PIECE = BLOCK, PIECE

    def __init__(self, launch: Callable[[Tensor, Tensor, Tensor, Tensor, int], None]) -> None:
        self._launch, self.__name__ = launch, launch.__name__

    def __call__(self, x: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
        x = x if x.stride(1) == 1 else x.contiguous()
        # The table is made on the device, since a graph cannot capture a copy from the host.
        row, size = _VF.arange(len(x), device=x.device), x.shape[1]
        pieces = -(-size // PIECE)
        spans = _VF.stack([row * x.stride(0) + x.data_ptr(), row.new_full(row.shape, size), row * pieces])
        return self._run(spans, inner, outer, len(x) * pieces)

    def at(self, addresses: list[int], sizes: list[int], inner: Tensor, outer: Tensor) -> Tensor:
        """Returns a digest for each span of memory. The spans must be on the same device as the keys.

        Args:
            addresses: The address at which each span begins.
            sizes: The size of each span, in bytes.
            inner: The inner key of the op.
            outer: The outer key of the op, which must be long enough for the largest span.
        """
        *earlier, pieces = itertools.accumulate([-(-size // PIECE) for size in sizes], initial=0)
        spans = _VF.frombuffer(array.array("q", addresses + sizes + earlier), dtype=torch.int64).view(3, -1)
        return self._run(send(spans, inner.device), inner, outer, pieces)

    def _run(self, spans: Tensor, inner: Tensor, outer: Tensor, pieces: int) -> Tensor:
        out = spans.new_zeros(spans.shape[1], SUMS)
        if pieces:
            self._launch(spans, inner.contiguous(), outer.contiguous(), out, pieces)
        return out
