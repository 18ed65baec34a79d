"""Which frames each rank encodes. No frame attends to another, so the tower needs no communication."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

Grid = tuple[int, int, int]  # frames, and the height and width of each in patches
Shares = list[list[Grid]]  # by rank


def patches(grids: Iterable[Grid]) -> int:
    return sum(frames * height * width for frames, height, width in grids)


def divide(grids: Sequence[Grid], ranks: int) -> Shares:
    """Consecutive frames, so that a share of the pixels is a view. None is above the mean by more than a frame."""
    shares: Shares = [[] for _ in range(ranks)]
    total, start = patches(grids), 0
    for frames, height, width in grids:
        size = height * width
        middles = (start + frame * size + size // 2 for frame in range(frames))
        for rank, count in Counter(middle * ranks // total for middle in middles).items():
            shares[rank].append((count, height, width))
        start += frames * size
    return shares


def rows(shares: Shares, rank: int) -> slice:
    """Of the pixels."""
    start = patches(itertools.chain(*shares[:rank]))
    return slice(start, start + patches(shares[rank]))
