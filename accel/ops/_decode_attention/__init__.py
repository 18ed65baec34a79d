"""Attention for one new token in each row, over a cache that is written in place.

The lengths are tensors, so one plan and one graph serve every step.
"""

import torch
from torch import Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, autocast
from accel.ops._attention.sdpa_kernels import sdpa
from accel.ops._decode_attention import samples


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    scale: float,
) -> Tensor:
    """Writes k and v to the caches at `position`, and attends to the keys that the mask leaves.

    Args:
        q: [rows, heads, head_dim], and so is the result. Several of its heads may share one of k and v.
        k: [rows, kv_heads, head_dim], in its cache's dtype. Under autocast that may be wider than q's. Keys and
            values are then rounded to q's dtype as they are read.
        v: Likewise.
        key_cache: [rows, kv_heads, capacity, head_dim], contiguous, and finite everywhere.
        value_cache: Likewise.
        key_padding_mask: [rows, capacity], and true where a key is hidden. It leaves some key in each row, and none
            before the row's start or after `position`, so a kernel may go by the mask alone or skip those.
        starts: [rows], in int64.
        position: [1], in int64.
        scale: Of the scores.
    """
    (q,) = autocast(q)
    result: Tensor = dispatch(
        DECODE_ATTENTION, q, k, v, key_cache, value_cache, key_padding_mask, starts, position, scale
    )
    return result


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    scale: float,
) -> Tensor:
    key_cache.index_copy_(2, position, k.unsqueeze(2))
    value_cache.index_copy_(2, position, v.unsqueeze(2))
    groups = q.unflatten(1, (k.shape[1], -1))  # as the queries of one head, so that no key is repeated
    visible = ~key_padding_mask[:, None, None]
    return sdpa(groups, key_cache.to(q.dtype), value_cache.to(q.dtype), visible, scale, False).flatten(1, 2)


def _validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    scale: float,
) -> None:
    if q.dim() != 3 or key_cache.dim() != 4 or value_cache.shape != key_cache.shape:
        caches = f"key_cache is {list(key_cache.shape)}, value_cache {list(value_cache.shape)}"
        raise ValueError(f"decode_attention: q is {list(q.shape)}, {caches}")
    rows, kv_heads, capacity, head_dim = key_cache.shape
    if not (k.shape == v.shape == (rows, kv_heads, head_dim) and q.shape[::2] == k.shape[::2]) or q.shape[1] % kv_heads:
        new = f"q is {list(q.shape)}, k is {list(k.shape)}, v is {list(v.shape)}"
        raise ValueError(f"decode_attention: {new}, and the caches are {list(key_cache.shape)}")
    if (key_padding_mask.shape, starts.shape, position.shape) != ((rows, capacity), (rows,), (1,)):
        raise ValueError(f"decode_attention: the mask must be {[rows, capacity]}, starts {[rows]} and position [1]")
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError("decode_attention: the caches are written in place, and must be contiguous")
    if (k.dtype, v.dtype) != (key_cache.dtype, value_cache.dtype):
        raise TypeError("decode_attention: k and v must have the dtypes of their caches")
    if (key_padding_mask.dtype, starts.dtype, position.dtype) != (torch.bool, torch.int64, torch.int64):
        raise TypeError("decode_attention: the mask must be bool, and starts and position int64")


DECODE_ATTENTION = register_op(
    Op(
        name="decode_attention",
        reference=_reference,
        validate=_validate,
        differentiable=(),
        writes=("key_cache", "value_cache"),
        indices=("key_padding_mask", "starts", "position"),
        uses_sdpa=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
