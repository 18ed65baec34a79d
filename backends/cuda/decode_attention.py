"""How decode attention is cut into programs, and launched."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from accel.backends.cuda.decode_attention_kernels import decode_attention_join, decode_attention_split
from accel.backends.cuda.launch import WARPS, Launcher, lacks_tensor_cores, power_of_two, processors, tiles
from accel.ops.layouts import NewTokens, allocator
from accel.plugin import Kernel, planned

_WIDEST = 256
_FEW_QUERIES = 16  # in a program for one token of one row: the least that `tl.dot` takes
_MANY_QUERIES = 64  # for several tokens or rows. Tensor cores take that many in less time than the keys take to load.
_MOST_SPLITS = 32
_H100_PROCESSORS = 132  # where the CPU stands in for a GPU, so that launches are counted as a GPU would make them
_TILE_BYTES = 16 << 10  # of keys. Two tiles each of keys and values are in flight, in shared memory.


@dataclass(frozen=True)
class DecodePlan:
    split: Launcher
    join: Launcher | None
    new_partials: Callable[[], Tensor]
    new_stats: Callable[[], Tensor]
    """For each partial result, its greatest score and the sum of its weights."""
    new_out: Callable[[], Tensor]


def _count_splits(programs: int, key_tiles: int, device: torch.device) -> int:
    """Up to two programs for each SM, which all run at once."""
    count = processors(device) if device.type == "cuda" else _H100_PROCESSORS
    return max(1, min(2 * count // programs, key_tiles, _MOST_SPLITS))


def _count_many_queries(columns: int, q: Tensor, k: Tensor, v: Tensor) -> int:
    """As many as leave registers for the rest. In fp32 there are no tensor cores, so more would gain nothing."""
    if q.dtype == torch.float32:
        return _FEW_QUERIES
    if columns <= 128:
        return _MANY_QUERIES
    return _FEW_QUERIES if torch.float32 in (k.dtype, v.dtype) else _MANY_QUERIES // 2


def _plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    position: Tensor,
    scale: float,
    prefix_keys: Tensor | None = None,
    largest_group: int = 0,
) -> DecodePlan:
    rows, kv_heads, capacity, head_dim = key_cache.shape
    tokens, heads_per_key, columns = NewTokens.count(q), q.shape[-2] // kv_heads, max(16, power_of_two(head_dim))
    keys = min(64, _TILE_BYTES // (columns * max(t.itemsize for t in (q, k, v))))
    many = _count_many_queries(columns, q, k, v)
    keys_for_many = min(keys, 32)  # more would spill
    queries, own_keys = (_FEW_QUERIES, keys) if tokens == 1 else (many, keys_for_many)
    programs = rows * kv_heads * tiles(tokens * heads_per_key, queries)
    splits = _count_splits(programs, tiles(capacity, own_keys), q.device)

    longest = prefix_query_tiles = prefix_programs = prefix_splits = 0
    if prefix_keys is not None:
        groups, _, longest, _ = prefix_keys.shape
        prefix_query_tiles = tiles(min(largest_group, rows) * tokens * heads_per_key, many)
        prefix_programs, splits = groups * kv_heads * prefix_query_tiles, min(splits, _MOST_SPLITS // 2)
        prefix_splits = min(
            _count_splits(prefix_programs, tiles(longest, 2 * keys_for_many), q.device), _MOST_SPLITS - splits
        )

    sizes = {"kv_heads": kv_heads, "heads_per_key": heads_per_key, "HEAD_DIM": head_dim, "COLUMNS": columns}
    split = Launcher(
        decode_attention_split,
        prefix_programs * prefix_splits + programs * splits,
        scale=float(scale),
        rows=rows,
        tokens=tokens,
        capacity=capacity,
        splits=splits,
        position_stride=int(len(position) > 1),
        longest=longest,
        prefix_query_tiles=prefix_query_tiles,
        prefix_splits=prefix_splits,
        prefix_programs=prefix_programs * prefix_splits,
        q_stride=NewTokens.stride(q),
        k_stride=NewTokens.stride(k),
        v_stride=NewTokens.stride(v),
        ONE_TOKEN=tokens == 1,
        QUERIES=queries,
        KEYS=own_keys,
        PREFIX_QUERIES=many,
        PREFIX_KEYS=keys_for_many,
        num_stages=3,
        num_warps=2 * WARPS if q.dtype == torch.float32 else WARPS,  # which has no tensor cores, and would spill
        **sizes,
    )
    heads, parts = q.shape[:-1].numel(), splits + prefix_splits
    join = Launcher(decode_attention_join, heads, splits=parts, SPLITS=_MOST_SPLITS, **sizes) if parts > 1 else None
    scratch = partial(torch.empty, heads * parts if join else 0, dtype=torch.float32, device=q.device)
    return DecodePlan(split, join, partial(scratch, head_dim), partial(scratch, 2), allocator(q, q.dtype))


_planned = planned(_plan, q=NewTokens.are_dense, k=NewTokens.are_dense, v=NewTokens.are_dense)


@_planned
def decode_attention_forward(
    plan: DecodePlan,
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
    partials, stats, out = plan.new_partials(), plan.new_stats(), plan.new_out()
    plan.split.launch(
        q=q,
        k=k,
        v=v,
        key_cache=key_cache,
        value_cache=value_cache,
        hidden=key_padding_mask,
        starts=starts,
        position=position,
        partials=partials,
        stats=stats,
        out=out,
    )
    if plan.join:
        plan.join.launch(partials=partials, stats=stats, out=out)
    return out


@_planned
def shared_decode_attention_forward(
    plan: DecodePlan,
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
) -> Tensor:
    partials, stats, out = plan.new_partials(), plan.new_stats(), plan.new_out()
    plan.split.launch(
        q=q,
        k=k,
        v=v,
        key_cache=key_cache,
        value_cache=value_cache,
        hidden=key_padding_mask,
        starts=starts,
        position=position,
        prefix_keys=prefix_keys,
        prefix_values=prefix_values,
        prefix_hidden=prefix_padding_mask,
        prefix_lengths=prefix_lengths,
        group_bounds=group_bounds,
        partials=partials,
        stats=stats,
        out=out,
    )
    assert plan.join  # a prefix is a split of its own
    plan.join.launch(partials=partials, stats=stats, out=out)
    return out


def _refuses(q: Tensor, *_: object) -> str | None:
    if q.shape[-1] > _WIDEST:
        return f"a head dimension above {_WIDEST} does not fit in shared memory"
    return lacks_tensor_cores(q.device)


KERNEL = Kernel("decode_attention", decode_attention_forward, refuses=_refuses)
SHARED_KERNEL = Kernel("shared_decode_attention", shared_decode_attention_forward, refuses=_refuses)
