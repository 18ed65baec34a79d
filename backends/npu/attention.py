"""`npu_fusion_attention`. SDPA reaches it too, but builds a causal mask and copies q, k and v in every call."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.backends.npu.operators import made_contiguous
from accel.ops.layouts import with_second_derivative
from accel.plugin import Kernel, NoGain, find_op, is_capturing, is_plain

_CAUSAL_FROM_THE_END = 3  # the operator's sparse mode


@functools.cache
def causal_mask(device: torch.device) -> Tensor:
    """The operator wants this one, whatever the lengths, and without it ignores the sparse mode."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def _masking(causal: bool, device: torch.device) -> dict[str, Any]:
    return {"atten_mask": causal_mask(device), "sparse_mode": _CAUSAL_FROM_THE_END} if causal else {}


def fusion_attention_bsnd(q: Tensor, k: Tensor, v: Tensor, mask: None, scale: float, causal: bool) -> Tensor:
    if is_capturing(q.device):  # the vendor does not support the operator in graphs
        return find_op("attention").reference(q, k, v, mask, scale, causal)  # type: ignore[no-any-return]

    rows, _, tokens, _ = q.shape

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (t.unflatten(0, (rows, tokens)) for t in qkv)
        return _fusion_attention(q, k, v, "BSND", scale, causal).flatten(0, 1)

    qkv, lengths = [t.transpose(1, 2).flatten(0, 1) for t in (q, k, v)], [tokens] * rows  # as they lie in memory
    result: Tensor = with_second_derivative("attention", attend, qkv, lengths, lengths, scale, causal)
    return result.view(rows, tokens, *result.shape[1:]).transpose(1, 2)


def fusion_attention_tnd(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    if is_capturing(q.device):
        return find_op("varlen_attention").reference(q, k, v, cu_seqlens, lengths, scale, causal)  # type: ignore[no-any-return]
    return _attend_tnd("varlen_attention", q, k, v, lengths, lengths, scale, causal)


def fusion_attention_prefix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
) -> Tensor:
    if is_capturing(q.device):
        return find_op("prefix_attention").reference(q, k, v, cu_seqlens_q, cu_seqlens_k, q_lengths, k_lengths, scale)  # type: ignore[no-any-return]
    return _attend_tnd("prefix_attention", q, k, v, q_lengths, k_lengths, scale, causal=True)


def _attend_tnd(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
    causal: bool,
) -> Tensor:
    ends: Any = {"actual_seq_qlen": list(accumulate(q_lengths)), "actual_seq_kvlen": list(accumulate(k_lengths))}
    attend = functools.partial(_fusion_attention, layout="TND", scale=scale, causal=causal, **ends)
    return with_second_derivative(op, attend, (q, k, v), q_lengths, k_lengths, scale, causal)


def _fusion_attention(q: Tensor, k: Tensor, v: Tensor, layout: str, scale: float, causal: bool, **ends: Any) -> Tensor:
    results: Sequence[Tensor] = torch_npu.npu_fusion_attention(
        q, k, v, q.shape[-2], layout, scale=float(scale), **ends, **_masking(causal, q.device)
    )
    if node := results[0].grad_fn:
        node.register_prehook(made_contiguous)
    return results[0]


def _refuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> str | None:
    if mask is not None or q.shape[2] != k.shape[2]:
        return NoGain("with a mask or cached keys, SDPA calls the same operator and is just as fast")
    return _compiled(q) or limits.attention(q, k, v)


def _refuses_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], *_: object
) -> str | None:
    return _compiled(q) or limits.varlen_attention(q, k, v, lengths)


def _refuses_prefix(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, q_lengths: Sequence[int], *_: object
) -> str | None:
    return _refuses_varlen(q, k, v, cu_seqlens_q, q_lengths)


def _compiled(q: Tensor) -> str | None:
    return None if is_plain(q) else "the vendor does not support npu_fusion_attention in compiled graphs"


KERNELS = [
    Kernel("attention", fusion_attention_bsnd, refuses=_refuses, composite=True),
    Kernel("varlen_attention", fusion_attention_tnd, refuses=_refuses_varlen, composite=True),
    Kernel("prefix_attention", fusion_attention_prefix, refuses=_refuses_prefix, composite=True),
]
