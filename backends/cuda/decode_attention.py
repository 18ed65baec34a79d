"""Flash-decoding: each row's keys are split among programs, and a second launch joins their results.

The capacity, the counts of heads and the splits are all run-time numbers, so the binaries that the first-use check
has seen serve every batch and every length.

As in SDPA's fused kernels, the weights are taken from the highest score so far, summed in fp32, and rounded to q's
dtype before they meet the values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import WARPS, Launcher, lacks_tensor_cores, power_of_two, processors, tiles
from accel.ops.layouts import allocator
from accel.plugin import Kernel, planned

_WIDEST = 256
_QUERIES = 16  # of one group, in a program: the least that `tl.dot` takes
_MOST_SPLITS = 32
_H100_PROCESSORS = 132  # where the CPU stands in for a GPU, so that launches are counted as a GPU would make them
_TILE_BYTES = 16 << 10  # of keys. Two tiles each of keys and values are in flight, in shared memory.


@triton.jit(do_not_specialize=["kv_heads", "group", "capacity", "splits"])
def decode_attention_split(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    position_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program has one split of one KV head's keys, and the queries that share that head."""
    program, query_tiles = tl.program_id(0), tl.cdiv(group, QUERIES)
    split, query_tile, cache = program % splits, program // splits % query_tiles, program // splits // query_tiles
    row, kv_head = (cache // kv_heads).to(tl.int64), (cache % kv_heads).to(tl.int64)
    key_cache_ptr += cache.to(tl.int64) * capacity * HEAD_DIM
    value_cache_ptr += cache.to(tl.int64) * capacity * HEAD_DIM
    hidden_ptr += row * capacity

    # The splits share the keys before the new one. Whatever the lengths say, no access leaves the cache.
    position = tl.minimum(tl.maximum(tl.load(position_ptr), 0), capacity - 1).to(tl.int32)
    start = tl.minimum(tl.maximum(tl.load(starts_ptr + row), 0), position).to(tl.int32)
    per_split = tl.maximum(tl.cdiv(position - start, splits * KEYS), 1) * KEYS
    first = start + split * per_split
    end = tl.minimum(first + per_split, position)

    query, column = query_tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    in_head = column < HEAD_DIM
    in_group = (query[:, None] < group) & in_head
    q = tl.load(q_ptr + row * q_stride + (kv_head * group + query[:, None]) * HEAD_DIM + column, in_group, other=0.0)

    # The new key goes with those just before it. No program reads its place in the cache.
    is_last = split == tl.minimum((position - start) // per_split, splits - 1)
    k = tl.load(k_ptr + row * k_stride + kv_head * HEAD_DIM + column, in_head, other=0.0)
    v = tl.load(v_ptr + row * v_stride + kv_head * HEAD_DIM + column, in_head, other=0.0)
    sees_new = is_last & (tl.load(hidden_ptr + position) == 0)
    if is_last & (query_tile == 0):
        tl.store(key_cache_ptr + position.to(tl.int64) * HEAD_DIM + column, k, in_head)
        tl.store(value_cache_ptr + position.to(tl.int64) * HEAD_DIM + column, v, in_head)
    new_score = tl.where(sees_new, tl.sum(q.to(tl.float32) * k.to(q.dtype).to(tl.float32), 1) * scale, -float("inf"))
    top, total, result = new_score, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, COLUMNS), tl.float32)

    # Triton prefetches the keys and values by itself, but not the mask.
    hidden = tl.load(hidden_ptr + first + tl.arange(0, KEYS), first + tl.arange(0, KEYS) < end, other=1)
    for tile in range(first, end, KEYS):
        key = tile + tl.arange(0, KEYS)
        next_hidden = tl.load(hidden_ptr + key + KEYS, key + KEYS < end, other=1)
        place, mask = key[:, None].to(tl.int64) * HEAD_DIM + column, (key[:, None] < end) & in_head
        keys = tl.load(key_cache_ptr + place, mask, other=0.0).to(q.dtype)
        values = tl.load(value_cache_ptr + place, mask, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(hidden[None, :] == 0, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # all may be hidden so far
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), values, input_precision="ieee")
        # With `+`, the compiler would make one long chain of sums, which is less exact.
        result = tl.fma(result, tl.broadcast_to(decay[:, None], result.shape), weighted)
        top, hidden = new_top, next_hidden
    if sees_new:
        weight = tl.exp(new_score - top)
        total += weight
        result += weight.to(q.dtype).to(tl.float32)[:, None] * v.to(q.dtype).to(tl.float32)

    head = cache.to(tl.int64) * group + query
    if splits == 1:
        tl.store(out_ptr + head[:, None] * HEAD_DIM + column, result / total[:, None], in_group)
    else:
        slot = head * splits + split
        tl.store(partials_ptr + slot[:, None] * HEAD_DIM + column, result, in_group)
        tl.store(stats_ptr + 2 * slot, top, query < group)
        tl.store(stats_ptr + 2 * slot + 1, total, query < group)


@triton.jit(do_not_specialize=["splits"])
def decode_attention_join(
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    slot, mask = head * splits + split, (split[:, None] < splits) & (column[None, :] < HEAD_DIM)
    partials = tl.load(partials_ptr + slot[:, None] * HEAD_DIM + column[None, :], mask, other=0.0)
    tops = tl.load(stats_ptr + 2 * slot, split < splits, other=-float("inf"))
    totals = tl.load(stats_ptr + 2 * slot + 1, split < splits, other=0.0)
    weights = tl.exp(tops - tl.max(tops, 0))
    result = tl.sum(partials * weights[:, None], 0) / tl.sum(totals * weights, 0)
    tl.store(out_ptr + head * HEAD_DIM + column, result, column < HEAD_DIM)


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


def _plan(q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, scale: float) -> DecodePlan:
    rows, kv_heads, capacity, head_dim = key_cache.shape
    heads, group, columns = rows * q.shape[1], q.shape[1] // kv_heads, max(16, power_of_two(head_dim))
    keys = min(64, _TILE_BYTES // (columns * max(t.itemsize for t in (q, k, v))))
    programs = rows * kv_heads * tiles(group, _QUERIES)
    splits = _count_splits(programs, tiles(capacity, keys), q.device)
    shared = {"splits": splits, "HEAD_DIM": head_dim, "COLUMNS": columns}
    split = Launcher(
        decode_attention_split,
        programs * splits,
        scale=float(scale),
        kv_heads=kv_heads,
        group=group,
        capacity=capacity,
        q_stride=q.stride(0),
        k_stride=k.stride(0),
        v_stride=v.stride(0),
        QUERIES=_QUERIES,
        KEYS=keys,
        num_stages=3,
        num_warps=2 * WARPS if q.dtype == torch.float32 else WARPS,  # which has no tensor cores, and would spill
        **shared,
    )
    join = Launcher(decode_attention_join, heads, SPLITS=_MOST_SPLITS, **shared) if splits > 1 else None
    scratch = partial(torch.empty, heads * splits if join else 0, dtype=torch.float32, device=q.device)
    return DecodePlan(split, join, partial(scratch, head_dim), partial(scratch, 2), allocator(q, q.dtype))


def _has_dense_rows(x: Tensor) -> bool:
    return x[0].is_contiguous()


@planned(_plan, q=_has_dense_rows, k=_has_dense_rows, v=_has_dense_rows)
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


def _refuses(q: Tensor, *rest: Tensor) -> str | None:
    if q.dim() == 4 or len(rest[-2]) > 1:
        return "it takes one token at one position"
    if q.shape[2] > _WIDEST:
        return f"heads wider than {_WIDEST} do not fit in shared memory"
    return lacks_tensor_cores(q.device)


KERNEL = Kernel("decode_attention", decode_attention_forward, refuses=_refuses)
