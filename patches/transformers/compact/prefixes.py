"""Which samples of a batch begin alike. All of it runs on the device, and the host waits once, for the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from accel._internal import send
from accel.patches.transformers.compact.rows import chained, digest, earlier_equals, numbered, running_total


@dataclass(frozen=True)
class Tokens:
    """All that the tokens of a batch bring to the layers. Two are equal if all of it is, bit for bit or in value."""

    real: Tensor
    """[rows, length], and false at padding."""
    values: Sequence[Tensor]
    """Each is [rows, length, width]."""
    visual: Tensor
    """[rows, length], and true at the tokens of images and videos."""
    visual_values: Sequence[Tensor]
    """Each is [visual tokens, width]."""


class _Samples(NamedTuple):
    places: Tensor
    """[samples, depth]: the tokens of each in order, as places in the flattened batch. Any may follow its last."""
    lengths: Tensor
    owners: Tensor
    """For each place in the flattened batch, its sample."""
    ranks: Tensor
    """And how many of that one's tokens come before it."""


def _rows(real: Tensor) -> _Samples:
    owners = numbered(len(real), real.device)[:, None].expand_as(real)
    places, ranks = _true_first(real) + owners * real.shape[1], (running_total(real) - 1).clamp(min=0)
    return _Samples(places, real.sum(1, dtype=torch.int32), owners.flatten(), ranks.flatten())


def _packed(lengths: Sequence[int], device: torch.device) -> _Samples:
    depth, total = sorted(lengths)[-2], sum(lengths)  # no two have more in common
    counts = torch.tensor(lengths, dtype=torch.int32, device="cpu")
    starts, owners = running_total(counts) - counts, torch.repeat_interleave(counts)
    places = (starts[:, None] + numbered(depth, "cpu")).clamp(max=total - 1)
    ranks = (numbered(total, "cpu") - starts[owners]).clamp(max=depth - 1)
    return _Samples(*(send(each, device) for each in (places, counts, owners, ranks)))


def find_prefixes(tokens: Tokens, packed: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """For each sample: an earlier one that begins most like it, and how many real tokens the two begin with.

    `packed` has the lengths of the samples, unless each row is one.
    """
    device = tokens.real.device
    places, lengths, owners, ranks = _packed(packed, device) if packed else _rows(tokens.real)
    count, depth = places.shape
    digests = sum(digest(value.flatten(0, 1)) * (2 * i + 1) for i, value in enumerate(tokens.values))
    parents = _most_alike(digests[places], lengths)  # type: ignore[index]

    # A sample's nth real token is compared with its parent's. Padding may be compared with anything.
    counterparts = places.flatten()[parents[owners] * depth + ranks]
    shared = torch.where(_equal_to(tokens, counterparts)[places], depth, numbered(depth, device)).amin(1)
    return parents, shared.minimum(lengths).minimum(lengths[parents]) * (parents < numbered(count, device))


def _true_first(mask: Tensor) -> Tensor:
    """Along the last axis: the indices at which the mask is true, in order, and then the others."""
    return (~mask).float().sort(stable=True).indices.int()  # an NPU sorts only floats on its AI cores


def _most_alike(digests: Tensor, lengths: Tensor) -> Tensor:
    """By digests alone. A false match only costs some sharing, since the tokens themselves are compared afterwards."""
    rows, length = digests.shape
    row_numbers, depths = numbered(rows, digests.device), numbered(length, digests.device)[:, None]
    is_real = depths < lengths
    # For each depth and row, an earlier row that is the same so far. Padding matches nothing.
    matches = earlier_equals(torch.where(is_real, chained(digests).T, -1 - row_numbers))
    deepest = torch.where(is_real & (matches != row_numbers), depths, 0).amax(0)
    return matches.flatten()[deepest * rows + row_numbers]


def _equal_to(tokens: Tokens, counterparts: Tensor) -> Tensor:
    """For each token of the flattened batch, whether it equals the one that `counterparts` names."""
    visual = tokens.visual.flatten()
    equal = visual == visual[counterparts]
    for value in tokens.values:
        equal &= _equal_rows(value.flatten(0, 1), counterparts)
    if not tokens.visual_values or not (count := len(tokens.visual_values[0])):
        return equal
    numbers = (running_total(visual) - 1).clamp(0, count - 1)
    others = numbers[counterparts[_true_first(visual)[:count]]]
    for value in tokens.visual_values:
        equal &= _equal_rows(value.to(visual.device), others)[numbers] | ~visual
    return equal


def _equal_rows(rows: Tensor, others: Tensor) -> Tensor:
    return (rows == rows.index_select(0, others)).all(1)
