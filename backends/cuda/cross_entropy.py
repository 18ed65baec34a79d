"""A program takes one row. It is too long for registers, so the backward reads it twice."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import Launcher
from accel.ops.layouts import cross_entropy_kernel

_COLUMNS, _WARPS = 8192, 16


@triton.jit
def _exponent(x: tl.tensor, largest: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Finite, so that a forbidden token adds no 0 * inf to the entropy. A NaN is kept."""
    z = (x - largest) * scale
    return tl.where(z < -200.0, -200.0, z)


@triton.jit
def cross_entropy_rows(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    vocab_size: tl.tensor,
    stride: tl.tensor,
    ENTROPY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the rows' losses, or given their gradient, the logits'."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    label = tl.load(labels_ptr + row)
    read = tl.where(label >= 0, vocab_size, 0)  # a row without a label is not read

    # The sums of e^z and of z e^z are rescaled whenever the largest logit so far rises.
    largest = tl.full((), -3.4028234e38, tl.float32)
    total, moment = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, read, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        x = tl.load(logits_ptr + column, column < vocab_size, other=float("-inf")).to(tl.float32)
        risen = tl.maximum(largest, tl.max(x, 0))
        z, shift = _exponent(x, risen, scale), _exponent(largest, risen, scale)
        if ENTROPY:
            moment = (moment + total * shift) * tl.exp(shift) + tl.sum(z * tl.exp(z), 0)
        total = total * tl.exp(shift) + tl.sum(tl.exp(z), 0)
        largest = risen
    total = tl.where(label >= 0, total, 1.0)

    if grad_output_ptr is None:
        picked = tl.load(logits_ptr + label, (label >= 0) & (label < vocab_size), other=float("nan")).to(tl.float32)
        out_ptr += row * (1 + ENTROPY)
        tl.store(out_ptr, tl.where(label >= 0, tl.log(total) - (picked - largest) * scale, 0.0))
        if ENTROPY:
            tl.store(out_ptr + 1, tl.log(total) - moment / total)
    else:
        grad_output_ptr += row * (1 + ENTROPY)
        of_loss = tl.load(grad_output_ptr) * scale
        for first in range(0, vocab_size, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            x = tl.load(logits_ptr + column, (column < vocab_size) & (label >= 0), other=float("-inf")).to(tl.float32)
            z = _exponent(x, largest, scale)
            probability = tl.exp(z) / total
            gradient = of_loss * (probability - (column == label).to(tl.float32))
            if ENTROPY:
                gradient -= tl.load(grad_output_ptr + 1) * scale * probability * (z - moment / total)
            tl.store(out_ptr + row * vocab_size + column, tl.where(label >= 0, gradient, 0.0), column < vocab_size)


def _plan(logits: Tensor, temperature: float, entropy: bool) -> Callable[..., None]:
    rows, vocab_size = logits.shape
    return Launcher(
        cross_entropy_rows,
        rows,
        scale=1 / float(temperature),
        vocab_size=vocab_size,
        stride=logits.stride(0),
        ENTROPY=int(entropy),
        COLUMNS=_COLUMNS,
        num_warps=_WARPS,
    ).launch


KERNEL = cross_entropy_kernel(_plan)
