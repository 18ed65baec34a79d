"""Causal attention for the last tokens of each sequence, whose earlier ones have their results from elsewhere."""

from collections.abc import Sequence

from torch import Tensor

from accel._dispatch._route import dispatch, register_op
from accel._dispatch._select import is_offered
from accel._registry._op import Args, Op, autocast
from accel.ops._attention.sdpa_kernels import each_by_sdpa
from accel.ops._prefix_attention import samples


def prefix_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
) -> Tensor:
    """As `varlen_attention`, where a sequence may have fewer queries than keys. Its last query sees all its keys."""
    args: Args = *autocast(q, k, v), cu_seqlens_q, cu_seqlens_k, q_lengths, k_lengths, scale
    if not is_offered("prefix_attention", q.device):
        return _reference(*args)
    result: Tensor = dispatch(PREFIX_ATTENTION, *args)
    return result


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
) -> Tensor:
    return each_by_sdpa("prefix_attention", q_lengths, k_lengths, scale, True, q, k, v)


def _validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
) -> None:
    if q.dim() != 3 or k.dim() != 3 or k.shape != v.shape or q.shape[2] != k.shape[2] or q.shape[1] % k.shape[1]:
        shapes = f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
        raise ValueError(f"prefix_attention: the shapes do not fit together: {shapes}")
    if not (cu_seqlens_q.shape == cu_seqlens_k.shape == (len(q_lengths) + 1,) and len(q_lengths) == len(k_lengths)):
        raise ValueError("prefix_attention: the lengths and their running totals differ in the number of sequences")
    if (sum(q_lengths), sum(k_lengths)) != (q.shape[0], k.shape[0]):
        raise ValueError(f"prefix_attention: the lengths do not add up to {q.shape[0]} queries and {k.shape[0]} keys")
    if not all(0 < queries <= keys for queries, keys in zip(q_lengths, k_lengths, strict=True)):
        raise ValueError("prefix_attention: each sequence needs a query, and at least as many keys as queries")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"prefix_attention: q, k and v must share a dtype, but are {q.dtype}, {k.dtype} and {v.dtype}")


PREFIX_ATTENTION = register_op(
    Op(
        name="prefix_attention",
        reference=_reference,
        validate=_validate,
        differentiable=("q", "k", "v"),
        indices=("cu_seqlens_q", "cu_seqlens_k"),
        uses_sdpa=True,
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
