"""Which images or videos of a batch are equal, pixel for pixel."""

import collections
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from accel._compact._rows import chained, digest

Grid = tuple[int, ...]


def first_equals(pixels: Tensor, grids: Sequence[Grid]) -> list[int]:
    """For each, the first one that equals it. The host waits once, and only if two are of one size."""
    items = pixels.split([math.prod(grid) for grid in grids])
    by_grid = collections.defaultdict(list)
    for number, grid in enumerate(grids):
        by_grid[grid].append(number)
    groups = [group for group in by_grid.values() if len(group) > 1]
    firsts = list(range(len(grids)))
    if groups:
        found = torch.cat([_within(torch.stack([items[number] for number in group])) for group in groups])
        for group, places in zip(groups, found.cpu().split(list(map(len, groups))), strict=True):
            for number, place in zip(group, places.tolist(), strict=True):
                firsts[number] = group[place]
    return firsts


def _within(items: Tensor) -> Tensor:
    """Of [items, patches, width]."""
    digests = chained(digest(items.flatten(0, 1)).view(len(items), -1))[:, -1]
    places = torch.arange(len(items), device=items.device)
    candidates = torch.where(digests[:, None] == digests, places, len(items)).amin(1)
    is_equal = (items == items.index_select(0, candidates)).flatten(1).all(1)
    return torch.where(is_equal, candidates, places)


def rows_among_distinct(firsts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """On the host: for each row of all the items, which have `sizes`, its place among those of the distinct ones."""
    kept = [size * (first == number) for number, (first, size) in enumerate(zip(firsts, sizes, strict=True))]
    starts = [0, *accumulate(kept)]
    return torch.cat([torch.arange(starts[first], starts[first] + sizes[first], device="cpu") for first in firsts])
