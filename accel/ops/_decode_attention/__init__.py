"""Attention for the new tokens of each row, over a cache that is written in place.

The lengths are tensors, so one plan and one graph serve every step.
"""

from torch import _VF, Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, autocast
from accel.ops._attention.sdpa_kernels import sdpa
from accel.ops._decode_attention import samples, validation
from accel.ops._decode_attention.layout import NewTokens, by_token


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
        q: [rows, heads, head_dim] or [rows, tokens, heads, head_dim], and so is the result. Token i is written at
            `position` + i, and sees no key after its own. Several of q's heads may share one of k and v.
        k: Like q, with kv_heads, in its cache's dtype. Under autocast that may be wider than q's. Keys and values
            are then rounded to q's dtype as they are read.
        v: Likewise.
        key_cache: [rows, kv_heads, capacity, head_dim], contiguous, and finite everywhere.
        value_cache: Likewise.
        key_padding_mask: [rows, capacity], and true where a key is hidden. It leaves some key for each token, and none
            before the row's start or after its last new token, so a kernel may go by the mask alone or skip those.
        starts: [rows], in int64.
        position: [1] for all rows, or [rows], in int64.
        scale: Of the scores.
    """
    (q,) = autocast(q)
    result: Tensor = dispatch(
        DECODE_ATTENTION, q, k, v, key_cache, value_cache, key_padding_mask, starts, position, scale
    )
    return result


def shared_decode_attention(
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
    """`decode_attention`, where each row also attends to a prefix that its group of rows holds once.

    Args:
        q: As in `decode_attention`.
        k: Likewise.
        v: Likewise.
        key_cache: Likewise, for the row's own keys, which follow the prefix.
        value_cache: Likewise.
        key_padding_mask: Likewise. It leaves the new tokens.
        starts: Likewise.
        position: Likewise. It does not count the prefix.
        prefix_keys: [groups, kv_heads, longest, head_dim], left-aligned, contiguous, and finite everywhere. It has
            its cache's dtype, and is only read.
        prefix_values: Likewise.
        prefix_padding_mask: [rows, longest], and true where a key is hidden, as all are from the group's length on.
            So a kernel may go by the mask alone or stop there. A row may see nothing of its prefix.
        prefix_lengths: [groups], in int64. A length may be 0.
        group_bounds: [groups + 1], in int64, from 0 to rows and never decreasing. Group g has the rows from
            `group_bounds[g]` up to `group_bounds[g + 1]`, which may be none.
        largest_group: No group has more rows. It may be more than there are.
        scale: Of the scores.
    """
    (q,) = autocast(q)
    own = q, k, v, key_cache, value_cache, key_padding_mask, starts, position
    prefix = prefix_keys, prefix_values, prefix_padding_mask, prefix_lengths, group_bounds, largest_group
    result: Tensor = dispatch(SHARED_DECODE_ATTENTION, *own, *prefix, scale)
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
    _write(key_cache, k, position)
    _write(value_cache, v, position)
    return _attend(q, key_cache, value_cache, NewTokens.hidden_keys(q, key_padding_mask, position), scale)


def _shared_reference(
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
    _write(key_cache, k, position)
    _write(value_cache, v, position)
    groups = (_VF.arange(len(q), device=q.device)[:, None] >= group_bounds[1:-1]).sum(1)
    keys = _VF.cat([prefix_keys.index_select(0, groups), key_cache], 2)
    values = _VF.cat([prefix_values.index_select(0, groups), value_cache], 2)
    hidden = NewTokens.hidden_keys(q, key_padding_mask, position)
    hidden = _VF.cat([prefix_padding_mask[:, None].expand(-1, hidden.shape[1], -1), hidden], 2)
    return _attend(q, keys, values, hidden, scale)


def _write(cache: Tensor, new: Tensor, position: Tensor) -> None:
    new = by_token(new).transpose(1, 2)
    tokens = new.shape[2]
    if position.shape[0] == tokens == 1:
        cache.index_copy_(2, position, new)
    else:
        positions = position[:, None] + _VF.arange(tokens, device=position.device)
        cache.scatter_(2, positions[:, None, :, None].expand(new.shape), new)


def _attend(q: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """The heads that share a key head become the queries of one, so that no key is repeated."""
    keys, values, visible = keys.to(q.dtype), values.to(q.dtype), ~hidden[:, None]
    grouped = q.unflatten(-2, (keys.shape[1], -1))
    if q.dim() == 3:
        return sdpa(grouped, keys, values, visible, scale, False).flatten(1, 2)
    tokens, group = q.shape[1], grouped.shape[3]
    visible = visible.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3)
    out = sdpa(grouped.transpose(1, 2).flatten(2, 3), keys, values, visible, scale, False)
    return _VF.unflatten(out, 2, (tokens, group)).transpose(1, 2).flatten(2, 3)


DECODE_ATTENTION = register_op(
    Op(
        name="decode_attention",
        reference=_reference,
        validate=validation.validate,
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
SHARED_DECODE_ATTENTION = register_op(
    Op(
        name="shared_decode_attention",
        reference=_shared_reference,
        validate=validation.validate_shared,
        differentiable=(),
        writes=DECODE_ATTENTION.writes,
        indices=(*DECODE_ATTENTION.indices, "prefix_padding_mask", "prefix_lengths", "group_bounds"),
        uses_sdpa=True,
        optional=True,
        traits=samples.shared_traits,
        probe=samples.shared_probe,
        samples=samples.shared_usual,
        bad_inputs=samples.shared_bad,
        workloads=samples.shared_workloads,
    )
)
