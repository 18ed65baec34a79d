"""Attention within each image of a batch, or within each sample of a packed row."""

from collections.abc import Sequence

from torch import Tensor

from accel._dispatch._route import dispatch, register_op
from accel._dispatch._select import is_offered
from accel._registry._op import Args, Op, autocast
from accel.ops._attention import attention, is_served
from accel.ops._attention.sdpa_kernels import each_by_sdpa
from accel.ops._varlen_attention import samples


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    """Attention within each of several sequences, laid end to end as [tokens, heads, width].

    Vendors differ on where the sequences' bounds should be, so both forms are given: `lengths` on the host, and
    their running totals from 0, `cu_seqlens`, on the device.
    """
    args: Args = (*autocast(q, k, v), cu_seqlens, lengths, scale, causal)
    if len(lengths) == 1 and is_offered("attention", q.device):
        batch_of_one: Args = (*(t.transpose(0, 1).unsqueeze(0) for t in args[:3]), None, scale, causal)
        if is_served(*batch_of_one):
            return attention(*batch_of_one).squeeze(0).transpose(0, 1)
    # One image is stock's own call of SDPA. One compacted row has a new length, for which cuDNN would build a plan.
    is_for_sdpa = len(lengths) == 1 and not (causal and q.device.type == "cuda")
    result: Tensor = _reference(*args) if is_for_sdpa else dispatch(VARLEN_ATTENTION, *args)
    return result


def _reference(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    return each_by_sdpa("varlen_attention", lengths, lengths, scale, causal, q, k, v)


def _validate(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], *_: object) -> None:
    if q.dim() != 3 or k.shape != v.shape or k.dim() != 3 or q.shape[::2] != k.shape[::2] or q.shape[1] % k.shape[1]:
        shapes = f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
        raise ValueError(f"varlen_attention: the shapes do not fit together: {shapes}")
    if sum(lengths) != q.shape[0] or cu_seqlens.shape != (len(lengths) + 1,):
        shapes = f"q is {list(q.shape)} and cu_seqlens is {list(cu_seqlens.shape)}"
        raise ValueError(f"varlen_attention: {len(lengths)} sequences have {sum(lengths)} tokens, but {shapes}")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"varlen_attention: q, k and v must share a dtype, but are {q.dtype}, {k.dtype} and {v.dtype}")


VARLEN_ATTENTION = register_op(
    Op(
        name="varlen_attention",
        reference=_reference,
        validate=_validate,
        differentiable=("q", "k", "v"),
        indices=("cu_seqlens",),
        uses_sdpa=True,
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
