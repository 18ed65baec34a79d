"""Which images or videos of a batch are equal, pixel for pixel."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from accel.patches.transformers.compact.rows import chained, digest, earlier_equals, numbered

Grid = tuple[int, ...]


@dataclass(frozen=True)
class Media:
    """The images of a batch, or its videos."""

    pixels: Tensor
    grids: Sequence[Grid]

    @property
    def patches(self) -> list[int]:
        return [math.prod(grid) for grid in self.grids]

    @property
    def groups(self) -> list[list[int]]:
        """The numbers of those that have one grid, and so may be equal."""
        by_grid = collections.defaultdict(list)
        for number, grid in enumerate(self.grids):
            by_grid[grid].append(number)
        return [group for group in by_grid.values() if len(group) > 1]


def first_equals(*media: Media) -> list[list[int]]:
    """For each item of each, the first one there that equals it. The host waits once for all. Some must have groups."""
    found = []
    for each in media:
        items = each.pixels.split(each.patches)
        found += [_within(torch.stack([items[number] for number in group])) for group in each.groups]
    places = iter(torch.cat(found).tolist())
    firsts = [list(range(len(each.grids))) for each in media]
    for each, its_firsts in zip(media, firsts, strict=True):
        for group in each.groups:
            for number in group:
                its_firsts[number] = its_firsts[group[next(places)]]
    return firsts


def _within(items: Tensor) -> Tensor:
    """For each of [items, patches, width]: the index of an earlier one that equals it, or else its own."""
    digests = chained(digest(items.flatten(0, 1)).view(len(items), -1))[:, -1]
    places = numbered(len(items), items.device)
    candidates = earlier_equals(digests)
    is_equal = (items == items.index_select(0, candidates)).flatten(1).all(1)
    return torch.where(is_equal, candidates, places)


def rows_among_distinct(firsts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """On the host: for each row of all the items, which have `sizes`, its place among those of the distinct ones."""
    kept = [size * (first == number) for number, (first, size) in enumerate(zip(firsts, sizes, strict=True))]
    starts = [0, *accumulate(kept)]
    return torch.cat([starts[first] + numbered(sizes[first], "cpu") for first in firsts])
