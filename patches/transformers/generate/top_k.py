"""Two ways to filter what top-k has kept, without sorting the vocabulary. Both give stock's bits.

Top-k keeps every score that ties with the k-th, so only the values tell how many it keeps. A CPU can read that number.
An accelerator would have to sync, so there no shape depends on it.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import _VF, Tensor

Filter = Callable[[Tensor, Tensor], Tensor]
# A multiple of every CPU's vector width. A score then stays in its lane, and softmax adds in the same order.
BLOCK = 64


def is_narrower(width: int, k: int) -> bool:
    return 2 * k <= width // BLOCK


def peaks_of(scores: Tensor) -> Tensor:
    """The largest value in each whole block of each row."""
    rows, width = scores.shape
    return scores[:, : width - width % BLOCK].view(rows, width // BLOCK, BLOCK).amax(-1)


def columns_of(peaks: Tensor, count: int, width: int) -> Tensor:
    """For each row, in order: those of its `count` highest blocks, and those that make no whole block."""
    blocks = peaks.topk(count).indices.sort().values
    columns = blocks[..., None] * BLOCK + _VF.arange(BLOCK, device=peaks.device)
    rest = _VF.arange(width - width % BLOCK, width, device=peaks.device)
    return _VF.cat([columns.flatten(1), rest.expand(len(peaks), -1)], 1)


def columns_of_the_best(scores: Tensor, k: int) -> Tensor:
    """They include all that top-k keeps, since the k-th score is at least the k-th peak."""
    peaks = peaks_of(scores)
    may_stay = (peaks >= peaks.topk(k).values[:, -1:]) & (peaks > -math.inf)
    return columns_of(peaks, max(k, int(may_stay.sum(-1).max())), scores.shape[1])


def on_the_best(filters: Sequence[Filter], input_ids: Tensor, scores: Tensor, k: int) -> Tensor:
    """Runs stock's own filters, of which top-k is the first, on a few blocks of each row."""
    if scores.amax().isnan():  # which top-k keeps, whatever its block
        for each in filters:
            scores = each(input_ids, scores)
        return scores
    columns = columns_of_the_best(scores, k)
    best, width = scores.gather(1, columns), scores.shape[1]
    for each in filters:
        before, best = best, each(input_ids, best)
        # A CPU's sort is not stable: its order of ties depends on the whole row, so only that sort can tell it.
        if len(rows := _rows_with_a_split_tie(before, best)):
            whole = each(input_ids, _widened(before[rows], columns[rows], width))
            best[rows] = whole.gather(1, columns[rows])
    return _widened(best, columns, width)


def _rows_with_a_split_tie(before: Tensor, after: Tensor) -> Tensor:
    is_dropped = after == -math.inf
    least_kept = after.masked_fill(is_dropped, math.inf).amin(-1, keepdim=True)
    return (is_dropped & (before == least_kept)).any(-1).nonzero()[:, 0]


def _widened(best: Tensor, columns: Tensor, width: int) -> Tensor:
    return best.new_full((len(best), width), -math.inf).scatter_(1, columns, best)


def top_k_then_top_p(scores: Tensor, k: int, top_p: float) -> Tensor:
    """Builds the sorted row from the top k: first -inf, then the further ties with the k-th, and then those k."""
    best = scores.topk(k).values
    dropped = _count(scores < best[:, -1:])
    positions = _VF.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    ordered = best[:, -1:].expand_as(scores).masked_fill(positions < dropped, -math.inf)
    ordered[:, -k:] = best.flip(-1)
    # At the full width, since a device's rounding depends on it.
    sums = ordered.softmax(-1).cumsum(-1)
    cut = _count(sums[:, :-1] <= 1 - top_p).maximum(dropped)
    least = ordered.gather(1, cut.long())
    lower = scores < least
    # An accelerator's sort is stable, which a probe confirms. So a cut within a tie drops its first tokens.
    return scores.masked_fill(lower | _first(scores == least, cut - _count(lower)), -math.inf)


def _count(mask: Tensor) -> Tensor:
    return mask.sum(-1, keepdim=True, dtype=torch.int32)


def _first(mask: Tensor, counts: Tensor) -> Tensor:
    """So many of each row's true values. It counts in blocks, since a GPU scans a few long rows slowly."""
    rows, width = mask.shape
    within = mask.view(rows, -1, math.gcd(width, 128)).cumsum(-1, dtype=torch.int32)
    totals = within[..., -1]
    left = counts - totals.cumsum(-1, dtype=torch.int32) + totals
    return mask & (within <= left[..., None]).view(rows, width)
