"""A keyed digest of the bits of tensors, made on their device.

The bytes are cut into blocks and read as 32-bit words. A block is reduced to its dot products, modulo 2^64, with two
random rows of words: the inner key. The words of all those sums are reduced in the same way by the outer key.

If two inputs differ in a word, by d, then d times the key's word there is another value modulo 2^64 for each of that
word's 2^32 values. So a dot product agrees by a chance of at most 2^-32, and both by 2^-64. Over the two levels, two
given inputs of one size share a digest by a chance of at most 2^-63. Zeros at the end do not count, so
compare the sizes too.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import _VF, Tensor

from accel._dispatch._conditions import is_plain
from accel._dispatch._route import candidate_for, dispatch, register_op
from accel._registry._op import Op
from accel.ops._digest import samples
from accel.ops._digest.keys import keys_for
from accel.ops._digest.layout import BLOCK, INNER_SHAPE, OUTER_SHAPE, SUMS, blocks_in
from accel.ops._digest.reference import digest_by_pytorch, require_exact
from accel.ops._digest.spans import DigestOfSpans

_CHUNK = 1024 * BLOCK  # the most bytes that are copied at once
# Before a kernel gets a list, it is checked on rows of this width. They are aligned or not, and have an odd end.
_CHECKED_WIDTH = BLOCK + 3


def digest_each(tensors: Sequence[Tensor]) -> Tensor:
    """A row of int64 for each of the plain `tensors`, which are on one device. Only values and their order count."""
    if not tensors:
        return _VF.empty(0, SUMS, dtype=torch.int64, device="cpu")
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        raise ValueError("digest_each: the tensors must be on one device")
    sizes = [tensor.nbytes if _is_one_span(tensor) else 0 for tensor in tensors]
    inner, outer = keys_for(max(sizes), device)
    candidate = candidate_for("digest", (inner.new_empty(1, _CHECKED_WIDTH, dtype=torch.uint8), inner, outer))
    if not (candidate and isinstance(forward := candidate.kernel.forward, DigestOfSpans)):
        return _VF.cat([_digest_of(tensor.detach()) for tensor in tensors])
    candidate.calls += 1
    addresses = [size and tensor.data_ptr() for tensor, size in zip(tensors, sizes, strict=True)]
    out = forward.at(addresses, sizes, inner, outer)
    for row, size in enumerate(sizes):
        if not size and tensors[row].numel():
            out[row : row + 1] = _digest_of(tensors[row].detach())
    return out


def digest_rows(x: Tensor) -> Tensor:
    """What `digest_each` gives for the rows of the matrix `x`."""
    if x.dim() != 2:
        raise ValueError(f"digest_rows: x must be a matrix, and is {list(x.shape)}")
    x, size = x.detach(), x.shape[1] * x.itemsize
    if not x.numel():
        return x.new_zeros(len(x), SUMS, dtype=torch.int64)
    require_exact(x.device)
    keys = keys_for(size, x.device)
    if x.stride(1) == 1:
        return dispatch(DIGEST, _as_bytes(x), *keys)  # type: ignore[no-any-return]
    if size > _CHUNK:
        return digest_each(x.unbind())
    return _VF.cat([dispatch(DIGEST, _flat(rows).view(-1, size), *keys) for rows in x.split(_CHUNK // size)])


def _is_one_span(x: Tensor) -> bool:
    """Whether the values are the bytes at the tensor's address."""
    # FSDP frees the memory of a tensor and leaves its shape. To read that would end the process.
    if not is_plain(x) or (not x.untyped_storage().nbytes() and x.numel()):
        raise ValueError(f"digest_each: a {type(x).__name__} is not a plain tensor, or its memory was freed")
    return x.is_contiguous() and not x.is_conj()


def _digest_of(x: Tensor) -> Tensor:
    """One row. A tensor that is not contiguous is copied chunk by chunk, and the digests of its blocks add up."""
    if x.is_contiguous() or x.nbytes <= _CHUNK:
        return digest_rows(_flat(x)[None])
    require_exact(x.device)
    inner, outer = keys_for(x.nbytes, x.device)
    total, held = x.new_zeros(1, SUMS, dtype=torch.int64), x.new_empty(0, dtype=torch.uint8)
    for chunk in _chunks(x):
        held = _VF.cat([held, _flat(chunk)])
        if blocks := len(held) // BLOCK:
            total += dispatch(DIGEST, held[None, : blocks * BLOCK], inner, outer[:blocks])
            held, outer = held[blocks * BLOCK :], outer[blocks:]
    return total + dispatch(DIGEST, held[None], inner, outer[:1]) if len(held) else total


def _chunks(x: Tensor) -> Iterator[Tensor]:
    if (size := x.nbytes // len(x)) <= _CHUNK:
        yield from x.split(_CHUNK // size)
    else:
        for part in x.unbind():
            yield from _chunks(part)


def _flat(x: Tensor) -> Tensor:
    # A contiguous tensor may have any stride along an axis of one element, which `view` would refuse.
    return _as_bytes(x.contiguous().as_strided((x.numel(),), (1,)))


def _as_bytes(x: Tensor) -> Tensor:
    return x.resolve_conj().resolve_neg().view(torch.uint8)


def _validate(x: Tensor, inner: Tensor, outer: Tensor) -> None:
    if x.dim() != 2 or x.dtype != torch.uint8:
        raise ValueError(f"digest: x must be a matrix of uint8, and is {list(x.shape)} of {x.dtype}")
    if inner.shape != INNER_SHAPE or inner.dtype != torch.int32:
        raise ValueError(f"digest: inner must be {list(INNER_SHAPE)} of int32")
    blocks = blocks_in(x.shape[1])
    if outer.shape[1:] != OUTER_SHAPE or len(outer) < blocks or outer.dtype != torch.int32:
        raise ValueError(f"digest: outer must be at least {[blocks, *OUTER_SHAPE]} of int32")


DIGEST = register_op(
    Op(
        name="digest",
        reference=digest_by_pytorch,
        validate=_validate,
        differentiable=(),
        indices=("x", "inner", "outer"),
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
