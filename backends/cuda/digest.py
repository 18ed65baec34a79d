"""A program reads one piece of one span. The sums are integers, so the order of the atomic additions does not show."""

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import launch
from accel.ops.layouts import DigestOfSpans
from accel.plugin import Kernel


@triton.jit
def _span_of(earlier_ptr: tl.tensor, count: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """The last that does not begin after the piece. An empty span begins where the next one does."""
    span = count * 0
    while count > 1:
        half = count // 2
        span = tl.where(tl.load(earlier_ptr + span + half) <= piece, span + half, span)
        count -= half
    return span


@triton.jit
def _load_words(address: tl.tensor, size: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Bytes past `size` count as zeros."""
    place = tl.arange(0, WORDS)
    if (address | size) % 16 == 0:
        words_ptr = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
        words = tl.load(words_ptr + place, place < size // 16 * 4, 0)
    else:
        bytes_ptr = address.to(tl.pointer_type(tl.uint8))
        words = tl.zeros((WORDS,), tl.int32)
        for byte in range(4):  # with `byte` on the left of the mask, the kernel takes twice the registers
            words |= tl.load(bytes_ptr + byte + 4 * place, 4 * place < size - byte, 0).to(tl.int32) << 8 * byte
    return words


@triton.jit
def _outer_dot(first: tl.tensor, second: tl.tensor, key_ptr: tl.tensor) -> tl.tensor:
    low = (first << 32 >> 32) * tl.load(key_ptr) + (second << 32 >> 32) * tl.load(key_ptr + 2)
    return low + (first >> 32) * tl.load(key_ptr + 1) + (second >> 32) * tl.load(key_ptr + 3)


@triton.jit(do_not_specialize=["count"])
def digest_kernel(
    spans_ptr: tl.tensor,
    inner_ptr: tl.tensor,
    outer_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = BLOCK // 4
    span = _span_of(spans_ptr + 2 * count, count, tl.program_id(0))
    start = (tl.program_id(0) - tl.load(spans_ptr + 2 * count + span)) * PIECE
    address, end = tl.load(spans_ptr + span), tl.minimum(start + PIECE, tl.load(spans_ptr + count + span))
    first_total, second_total = start * 0, start * 0
    while start < end:
        words = _load_words(address + start, tl.minimum(end - start, BLOCK).to(tl.int32), WORDS).to(tl.int64)
        first = tl.sum(words * tl.load(inner_ptr + tl.arange(0, WORDS)))
        second = tl.sum(words * tl.load(inner_ptr + WORDS + tl.arange(0, WORDS)))
        key_ptr = outer_ptr + start // BLOCK * 8
        first_total += _outer_dot(first, second, key_ptr)
        second_total += _outer_dot(first, second, key_ptr + 4)
        start += BLOCK
    tl.atomic_add(out_ptr + 2 * span, first_total, sem="relaxed")
    tl.atomic_add(out_ptr + 2 * span + 1, second_total, sem="relaxed")


def digest_forward(spans: Tensor, inner: Tensor, outer: Tensor, out: Tensor, pieces: int) -> None:
    tensors: dict[str, Tensor | None] = {"spans": spans, "inner": inner, "outer": outer, "out": out}
    launch(digest_kernel, pieces, tensors, count=len(out), BLOCK=DigestOfSpans.BLOCK, PIECE=DigestOfSpans.PIECE)


KERNEL = Kernel("digest", DigestOfSpans(digest_forward))
