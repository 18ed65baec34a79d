"""The arguments of decode attention, by name."""

import torch
from hypothesis import strategies as st

from accel._dispatch._accuracy import maker


def step(positions, capacity, *, tokens=None, kv_heads=2, heads_per_key=2, head_dim=32, dtype=torch.bfloat16):
    make, position, rows = maker("cpu", dtype), torch.tensor(positions), len(positions)
    leading = (rows, tokens) if tokens else (rows,)
    return {
        "q": make(*leading, kv_heads * heads_per_key, head_dim),
        "k": make(*leading, kv_heads, head_dim),
        "v": make(*leading, kv_heads, head_dim),
        "key_cache": make(rows, kv_heads, capacity, head_dim),
        "value_cache": make(rows, kv_heads, capacity, head_dim),
        "key_padding_mask": torch.arange(capacity) >= position[:, None] + (tokens or 1),
        "starts": torch.zeros_like(position),
        "position": position,
        "scale": head_dim**-0.5,
    }


def with_prefixes(own, sizes, lengths):
    """`sizes` and `lengths` are by group."""
    cache, longest = own["key_cache"], max(lengths) + 2
    keys, values = maker("cpu", cache.dtype, 1)(2, len(sizes), cache.shape[1], longest, cache.shape[3]).clone()
    by_row = torch.tensor(lengths).repeat_interleave(torch.tensor(sizes))
    return {name: arg for name, arg in own.items() if name != "scale"} | {
        "prefix_keys": keys,
        "prefix_values": values,
        "prefix_padding_mask": torch.arange(longest) >= by_row[:, None],
        "prefix_lengths": torch.tensor(lengths),
        "group_bounds": torch.tensor([0, *sizes]).cumsum(0),
        "largest_group": max(sizes),
        "scale": own["scale"],
    }


@st.composite
def steps(draw, *, shared):
    """In any form, with holes in the masks. The edges are those of the kernels' tiles and splits."""
    edges = st.sampled_from([0, 63, 64, 255, 256, 512]) | st.integers(0, 300)
    sizes = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3 if shared else 1).filter(sum))
    tokens, positions = draw(st.sampled_from([None, 3, 1, 17])), [draw(edges) for _ in range(sum(sizes))]
    at_one_position = draw(st.booleans())
    args = step(
        positions[:1] * len(positions) if at_one_position else positions,
        max(positions) + (tokens or 1) + draw(st.integers(0, 9)),
        tokens=tokens,
        kv_heads=draw(st.integers(1, 2)),
        heads_per_key=draw(st.sampled_from([2, 5])),
    )
    for row, position in enumerate(args["position"].tolist()):
        args["starts"][row] = start = draw(st.integers(0, position))
        args["key_padding_mask"][row, :start] = True
        args["key_padding_mask"][row, draw(edges) : position : draw(st.integers(1, 3))] = True
    if at_one_position:
        args["position"] = args["position"][:1]
    if shared:
        args = with_prefixes(args, sizes, [draw(edges) for _ in sizes])
        args["largest_group"] += draw(st.sampled_from([0, 50]))
        for mask in args["prefix_padding_mask"]:
            mask[draw(edges) : draw(edges)] = True
    return args
