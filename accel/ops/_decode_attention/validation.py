"""The shapes and dtypes that decode attention takes. The lengths stay on the device, so they are not checked here."""

import torch
from torch import Tensor

from accel.ops._decode_attention.layout import NewTokens


def validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    scale: float,
    *,
    op: str = "decode_attention",
) -> None:
    if q.dim() not in (3, 4) or key_cache.dim() != 4 or value_cache.shape != key_cache.shape:
        caches = f"key_cache is {list(key_cache.shape)}, value_cache {list(value_cache.shape)}"
        raise ValueError(f"{op}: the shapes do not fit together: q is {list(q.shape)}, {caches}")
    rows, kv_heads, capacity, head_dim = key_cache.shape
    fits = k.shape == v.shape == (*q.shape[:-2], kv_heads, head_dim) and (len(q), q.shape[-1]) == (rows, head_dim)
    if not fits or q.shape[-2] % kv_heads or NewTokens.count(q) > capacity:
        new = f"q is {list(q.shape)}, k is {list(k.shape)}, v is {list(v.shape)}"
        raise ValueError(f"{op}: the shapes do not fit together: {new}, and the caches are {list(key_cache.shape)}")
    if (key_padding_mask.shape, starts.shape) != ((rows, capacity), (rows,)) or position.shape not in ((1,), (rows,)):
        raise ValueError(f"{op}: the mask must be {[rows, capacity]}, starts {[rows]}, and position [1] or {[rows]}")
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError(f"{op}: the caches are written in place, and must be contiguous")
    if (k.dtype, v.dtype) != (key_cache.dtype, value_cache.dtype):
        raise TypeError(f"{op}: k and v must have the dtypes of their caches")
    if (key_padding_mask.dtype, starts.dtype, position.dtype) != (torch.bool, torch.int64, torch.int64):
        raise TypeError(f"{op}: the mask must be bool, and starts and position int64")


def validate_shared(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    prefix_keys: Tensor,
    prefix_values: Tensor,
    prefix_padding_mask: Tensor,
    prefix_lengths: Tensor,
    group_bounds: Tensor,
    largest_group: int,
    scale: float,
) -> None:
    op = "shared_decode_attention"
    validate(q, k, v, key_cache, value_cache, key_padding_mask, starts, position, scale, op=op)
    rows, kv_heads, _, head_dim = key_cache.shape
    fits = prefix_keys.dim() == 4 and prefix_keys.shape[1::2] == (kv_heads, head_dim)
    if not fits or prefix_values.shape != prefix_keys.shape:
        prefixes = f"prefix_keys is {list(prefix_keys.shape)}, prefix_values is {list(prefix_values.shape)}"
        raise ValueError(
            f"{op}: the shapes do not fit together: {prefixes}, and the caches are {list(key_cache.shape)}"
        )
    groups, _, longest, _ = prefix_keys.shape
    if prefix_padding_mask.shape != (rows, longest):
        raise ValueError(f"{op}: prefix_padding_mask must be {[rows, longest]}")
    if (prefix_lengths.shape, group_bounds.shape) != ((groups,), (groups + 1,)):
        raise ValueError(f"{op}: prefix_lengths must be {[groups]}, and group_bounds {[groups + 1]}")
    if not isinstance(largest_group, int) or groups * largest_group < rows:
        raise ValueError(f"{op}: largest_group must be an int that lets {groups} groups hold {rows} sequences")
    if (prefix_keys.dtype, prefix_values.dtype) != (key_cache.dtype, value_cache.dtype):
        raise TypeError(f"{op}: the prefixes must have the dtypes of their caches")
    if (prefix_padding_mask.dtype, prefix_lengths.dtype, group_bounds.dtype) != (torch.bool, torch.int64, torch.int64):
        raise TypeError(f"{op}: prefix_padding_mask must be bool, and prefix_lengths and group_bounds int64")
