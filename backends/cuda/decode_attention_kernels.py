"""Flash-decoding: each row's keys are split among programs, and a second launch joins their results.

A prefix that a group of rows shares is split among further programs of the first launch, which take the queries of
all those rows together.

The capacity, the counts of heads, tokens and groups, and the splits are all run-time numbers, so the binaries that
the first-use check has seen serve every batch and every length. Whatever the lengths say, no access leaves a tensor.

As in SDPA's fused kernels, the weights are taken from the highest score so far, summed in fp32, and rounded to q's
dtype before they meet the values.
"""

import triton
import triton.language as tl


@triton.jit
def _load_clamped(pointer: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), least), most).to(tl.int32)


@triton.jit
def _load_tile(
    ptr: tl.tensor, offsets: tl.tensor, exists: tl.tensor, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(ptr + offsets[:, None] + column, exists[:, None] & (column < HEAD_DIM), other=0.0)


@triton.jit
def _store_tile(ptr: tl.tensor, rows: tl.tensor, tile: tl.tensor, exists: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(ptr + rows[:, None].to(tl.int64) * HEAD_DIM + column, tile, exists[:, None] & (column < HEAD_DIM))


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a tile of keys to each query's highest score so far, sum of weights, and weighted sum of values."""
    scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee") * scale
    scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # all may be hidden so far
    weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
    total = total * decay + tl.sum(weights, 1)
    weights, values = weights.to(q.dtype), values.to(q.dtype)
    if q.dtype == tl.float32:  # one long chain of sums would show in the result, and `+` compiles to one
        weighted = tl.dot(weights, values, input_precision="ieee")
        result = tl.fma(result, tl.broadcast_to(decay[:, None], result.shape), weighted)
    else:
        result = tl.dot(weights, values, result * decay[:, None])
    return new_top, total, result


@triton.jit
def _store_partial(
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    slot: tl.tensor,
    exists: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Slots are counted by KV head, row, token, head and split, so that a tile's take no division to find."""
    _store_tile(partials_ptr, slot, result, exists, HEAD_DIM)
    tl.store(stats_ptr + 2 * slot, top, exists)
    tl.store(stats_ptr + 2 * slot + 1, total, exists)


@triton.jit
def _split_of_prefix(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    heads_per_key: tl.tensor,
    longest: tl.tensor,
    query_tiles: tl.tensor,
    splits: tl.tensor,
    all_splits: tl.tensor,
    q_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One split of one KV head of a prefix, for a group's queries, which are counted by row, token and head."""
    # If a group needs several tiles of queries, their programs run side by side and meet in the L2 cache.
    program = tl.program_id(0)
    query_tile, split, prefix = program % query_tiles, program // query_tiles % splits, program // query_tiles // splits
    group, kv_head = prefix // kv_heads, prefix % kv_heads
    first_row = _load_clamped(bounds_ptr + group, 0, rows)
    queries = (_load_clamped(bounds_ptr + group + 1, first_row, rows) - first_row) * tokens * heads_per_key
    if query_tile * QUERIES < queries:
        keys_ptr += prefix.to(tl.int64) * longest * HEAD_DIM
        values_ptr += prefix.to(tl.int64) * longest * HEAD_DIM
        length = _load_clamped(lengths_ptr + group, 0, longest)
        per_split = tl.cdiv(length, splits * KEYS) * KEYS
        end = tl.minimum((split + 1) * per_split, length)

        query = query_tile * QUERIES + tl.arange(0, QUERIES)
        token, head = first_row * tokens + query // heads_per_key, kv_head * heads_per_key + query % heads_per_key
        q = _load_tile(q_ptr, token.to(tl.int64) * q_stride + head * HEAD_DIM, query < queries, HEAD_DIM, COLUMNS)
        masks = hidden_ptr + tl.minimum(token // tokens, rows - 1).to(tl.int64)[:, None] * longest
        top, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
        result = tl.zeros((QUERIES, COLUMNS), tl.float32)
        for tile in range(split * per_split, end, KEYS):
            key = tile + tl.arange(0, KEYS)
            hidden = tl.load(masks + key[None, :], key[None, :] < end, other=1)
            keys = _load_tile(keys_ptr, key.to(tl.int64) * HEAD_DIM, key < end, HEAD_DIM, COLUMNS)
            values = _load_tile(values_ptr, key.to(tl.int64) * HEAD_DIM, key < end, HEAD_DIM, COLUMNS)
            top, total, result = _attend(q, keys, values, hidden == 0, scale, top, total, result)
        slot = (
            ((kv_head * rows + first_row).to(tl.int64) * tokens * heads_per_key + query) * all_splits
            + all_splits
            - splits
            + split
        )
        _store_partial(partials_ptr, stats_ptr, slot, query < queries, top, total, result, HEAD_DIM)


_COUNTS = ["rows", "tokens", "kv_heads", "heads_per_key", "capacity", "splits", "position_stride"]
_COUNTS += ["longest", "prefix_query_tiles", "prefix_splits", "prefix_programs"]


@triton.jit(do_not_specialize=_COUNTS)
def decode_attention_split(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    position_ptr: tl.tensor,
    prefix_keys_ptr: tl.tensor,
    prefix_values_ptr: tl.tensor,
    prefix_hidden_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    group_bounds_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    heads_per_key: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    position_stride: tl.tensor,
    longest: tl.tensor,
    prefix_query_tiles: tl.tensor,
    prefix_splits: tl.tensor,
    prefix_programs: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    ONE_TOKEN: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PREFIX_QUERIES: tl.constexpr,
    PREFIX_KEYS: tl.constexpr,
) -> None:
    """After those of the prefixes, a program has one split of one KV head of a row, and the queries that share it."""
    program, all_splits = tl.program_id(0) - prefix_programs, splits + prefix_splits
    if ONE_TOKEN:
        tokens = 1
    if prefix_keys_ptr is not None:  # noqa: SIM102, since this one is for the compiler
        if program < 0:
            _split_of_prefix(
                q_ptr, prefix_keys_ptr, prefix_values_ptr, prefix_hidden_ptr, prefix_lengths_ptr, group_bounds_ptr,
                partials_ptr, stats_ptr, scale, rows, tokens, kv_heads, heads_per_key, longest, prefix_query_tiles,
                prefix_splits, all_splits, q_stride, HEAD_DIM, COLUMNS, PREFIX_QUERIES, PREFIX_KEYS,
            )  # fmt: skip
            return
    query_tiles = tl.cdiv(tokens * heads_per_key, QUERIES)
    split, query_tile, cache = program % splits, program // splits % query_tiles, program // splits // query_tiles
    row, kv_head = (cache // kv_heads).to(tl.int64), (cache % kv_heads).to(tl.int64)
    key_cache_ptr += cache.to(tl.int64) * capacity * HEAD_DIM
    value_cache_ptr += cache.to(tl.int64) * capacity * HEAD_DIM
    k_ptr += row * tokens * k_stride + kv_head * HEAD_DIM
    v_ptr += row * tokens * v_stride + kv_head * HEAD_DIM
    hidden_ptr += row * capacity

    # The splits share the keys before the new ones.
    position = _load_clamped(position_ptr + row * position_stride, 0, capacity - tokens)
    start = _load_clamped(starts_ptr + row, 0, position)
    per_split = tl.maximum(tl.cdiv(position - start, splits * KEYS), 1) * KEYS
    first = start + split * per_split
    end = tl.minimum(first + per_split, position)

    query = query_tile * QUERIES + tl.arange(0, QUERIES)
    if ONE_TOKEN:
        token, head = row, kv_head * heads_per_key + query
    else:
        token, head = row * tokens + query // heads_per_key, kv_head * heads_per_key + query % heads_per_key
    is_query = query < tokens * heads_per_key
    q = _load_tile(q_ptr, token * q_stride + head * HEAD_DIM, is_query, HEAD_DIM, COLUMNS)
    top, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, COLUMNS), tl.float32)

    # The new keys go with those just before them. No program reads their places in the cache.
    is_last = split == tl.minimum((position - start) // per_split, splits - 1)
    writes = is_last & (query_tile == 0)
    if ONE_TOKEN:  # which needs no tile of its own
        column = tl.arange(0, COLUMNS)[None, :]
        k = tl.load(k_ptr + column, column < HEAD_DIM, other=0.0)
        v = tl.load(v_ptr + column, column < HEAD_DIM, other=0.0)
        sees_new = is_last & (tl.load(hidden_ptr + position) == 0)
        if writes:
            tl.store(key_cache_ptr + position.to(tl.int64) * HEAD_DIM + column, k, column < HEAD_DIM)
            tl.store(value_cache_ptr + position.to(tl.int64) * HEAD_DIM + column, v, column < HEAD_DIM)
        new_score = tl.where(sees_new, tl.sum(q.to(tl.float32) * k.to(q.dtype).to(tl.float32), 1) * scale, top)
        top = new_score

    # Triton prefetches the keys and values by itself, but not the mask.
    hidden = tl.load(hidden_ptr + first + tl.arange(0, KEYS), first + tl.arange(0, KEYS) < end, other=1)
    for tile in range(first, end, KEYS):
        key = tile + tl.arange(0, KEYS)
        next_hidden = tl.load(hidden_ptr + key + KEYS, key + KEYS < end, other=1)
        keys = _load_tile(key_cache_ptr, key.to(tl.int64) * HEAD_DIM, key < end, HEAD_DIM, COLUMNS)
        values = _load_tile(value_cache_ptr, key.to(tl.int64) * HEAD_DIM, key < end, HEAD_DIM, COLUMNS)
        top, total, result = _attend(q, keys, values, hidden[None, :] == 0, scale, top, total, result)
        hidden = next_hidden

    if ONE_TOKEN:
        if sees_new:
            weight = tl.exp(new_score - top)
            total += weight
            result += weight.to(q.dtype).to(tl.float32)[:, None] * v.to(q.dtype).to(tl.float32)
    else:
        for tile in tl.range(0, tl.where(is_last, tokens, 0), 16, num_stages=1):
            new = tile + tl.arange(0, 16)
            k = _load_tile(k_ptr, new.to(tl.int64) * k_stride, new < tokens, HEAD_DIM, COLUMNS)
            v = _load_tile(v_ptr, new.to(tl.int64) * v_stride, new < tokens, HEAD_DIM, COLUMNS)
            _store_tile(key_cache_ptr, position + new, k, writes & (new < tokens), HEAD_DIM)
            _store_tile(value_cache_ptr, position + new, v, writes & (new < tokens), HEAD_DIM)
            is_shown = tl.load(hidden_ptr + position + new, new < tokens, other=1) == 0
            visible = is_shown[None, :] & (new[None, :] <= (query // heads_per_key)[:, None])
            top, total, result = _attend(q, k, v, visible, scale, top, total, result)

    if all_splits == 1:
        _store_tile(out_ptr, token * kv_heads * heads_per_key + head, result / total[:, None], is_query, HEAD_DIM)
    else:
        slot = ((kv_head * rows + row) * tokens * heads_per_key + query) * all_splits + split
        _store_partial(partials_ptr, stats_ptr, slot, is_query, top, total, result, HEAD_DIM)


@triton.jit(do_not_specialize=["kv_heads", "heads_per_key", "splits"])
def decode_attention_join(
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    kv_heads: tl.tensor,
    heads_per_key: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query, split, column = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    slot, mask = query.to(tl.int64) * splits + split, (split[:, None] < splits) & (column[None, :] < HEAD_DIM)
    partials = tl.load(partials_ptr + slot[:, None] * HEAD_DIM + column[None, :], mask, other=0.0)
    tops = tl.load(stats_ptr + 2 * slot, split < splits, other=-float("inf"))
    totals = tl.load(stats_ptr + 2 * slot + 1, split < splits, other=0.0)
    weights = tl.exp(tops - tl.max(tops, 0))
    result = tl.sum(partials * weights[:, None], 0) / tl.sum(totals * weights, 0)
    queries_per_key = tl.num_programs(0) // kv_heads
    kv_head, token = query // queries_per_key, query % queries_per_key // heads_per_key
    head = (token * kv_heads + kv_head) * heads_per_key + query % heads_per_key
    tl.store(out_ptr + head.to(tl.int64) * HEAD_DIM + column, result, column < HEAD_DIM)
