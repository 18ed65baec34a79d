"""The keys and values of prompts that rows share, held once for each group of rows.

A row's keys are its group's prefix and then its own. The caller's mask and cache still go by the columns of the batch,
so this also keeps the column that each key came from.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import send


@dataclass(frozen=True)
class Prefixes:
    """What the rows of a step attend to before their own keys, as `shared_decode_attention` takes it."""

    states: Mapping[int, tuple[Tensor, Tensor]]
    """The keys and values, by the index of their layer."""
    padding_mask: Tensor
    lengths: Tensor
    group_bounds: Tensor
    largest_group: int

    def of_layer(self, index: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int]:
        return *self.states[index], self.padding_mask, self.lengths, self.group_bounds, self.largest_group


@dataclass(frozen=True)
class Group:
    rows: list[int]
    length: int
    """Of the prefix that they have in common."""

    @property
    def saved(self) -> int:
        return (len(self.rows) - 1) * self.length


def find_groups(lengths: Sequence[int], parents: Sequence[int], shared: Sequence[int]) -> list[Group]:
    """Those that save the most, given that each row begins with `shared` tokens of its parent's.

    Rows are joined in the order of how much they share. So a common system prompt does not merge groups that each share
    far more. A row keeps its last token to itself, since transformers takes an empty cache for a new one.
    """
    best = {row: [Group([row], length - 1)] for row, length in enumerate(lengths)}  # by the first of the joined rows
    first = list(range(len(lengths)))
    for row in sorted((row for row, count in enumerate(shared) if count), key=lambda row: -shared[row]):
        head, other = sorted((first[row], first[parents[row]]))
        apart = best[head] + best.pop(other)
        rows = sorted(each for group in apart for each in group.rows)
        joined = Group(rows, min(shared[row], *(group.length for group in apart)))
        best[head] = [joined] if joined.saved > sum(group.saved for group in apart) else apart
        first = [head if each == other else each for each in first]
    return [group for groups in best.values() for group in groups]


class Prompts:
    """Of a batch whose tokens are `real`, on the host, and whose compact token at each position is in `tokens`."""

    def __init__(self, groups: Sequence[Group], real: Tensor, tokens: Tensor) -> None:
        self.groups, self.width, device = groups, real.shape[1], tokens.device
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        group_of = {row: number for number, group in enumerate(groups) for row in group.rows}
        self._group_of = [group_of[row] for row in range(len(real))]
        lengths = torch.tensor([group.length for group in groups], device="cpu")
        in_prefix, in_all = lengths[self._group_of, None], real.sum(1, keepdim=True)
        self._longest, own = int(lengths.max()), int((in_all - in_prefix).max())

        # A prefix begins at the first slot, and a row's own tokens end at the last, where its answer goes on.
        ranks = (real.cumsum(1) - 1).clamp(min=0)
        slots = torch.where(ranks < in_prefix, ranks, ranks + self._longest + own - in_all)
        columns = torch.full((len(real), self._longest + own), -1, device="cpu")
        rows, real_columns = real.nonzero(as_tuple=True)
        columns[rows, slots[real]] = real_columns
        self._slots, self._columns, self._lengths = (send(t, device) for t in (slots, columns + 1, lengths))

        # An empty slot gets the token of the last column, which is hidden and finite.
        tokens = pad(tokens, (1, 0)).gather(1, self._columns.where(self._columns > 0, self.width))
        self._prefix_tokens = tokens[self.index([group.rows[0] for group in groups]), : self._longest]
        self._own_tokens = tokens[:, self._longest :]
        self.own_width = own

    def index(self, numbers: Sequence[int]) -> Tensor:
        return send(torch.tensor(numbers, device="cpu"), self._slots.device)

    def take(self, layer: int, keys: Tensor, values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps the prefixes of a layer's compact tokens, and returns the own keys and values of `rows`."""
        self.states[layer] = _picked(keys, self._prefix_tokens), _picked(values, self._prefix_tokens)
        own = self._own_tokens.index_select(0, rows)
        return _picked(keys, own), _picked(values, own)

    def prefixes_of(self, rows: Sequence[int]) -> Prefixes:
        """`rows` are in the order of their groups."""
        counts = Counter(self._group_of[row] for row in rows)
        bounds = self.index([0, *accumulate(counts[number] for number in range(len(self.groups)))])
        mask = bounds.new_ones(len(rows), self._longest, dtype=torch.bool)
        return Prefixes(self.states, mask, self._lengths, bounds, max(counts.values()))

    def split_mask(self, mask: Tensor, rows: Tensor, prefixes: Prefixes) -> Tensor:
        """Of the caller's `mask` for `rows`, gives `prefixes` their part and returns the rest."""
        by_slot = pad(mask[:, : self.width], (1, 0)).gather(1, self._columns.index_select(0, rows))
        torch.eq(by_slot[:, : self._longest], 0, out=prefixes.padding_mask)
        return torch.cat([by_slot[:, self._longest :], mask[:, self.width :]], 1)

    def whole(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values as stock has them, given the own ones of all rows."""
        prefix_keys, prefix_values = self.states[layer]
        return self._by_column(prefix_keys, keys), self._by_column(prefix_values, values)

    def _by_column(self, prefix: Tensor, own: Tensor) -> Tensor:
        both = torch.cat([prefix.index_select(0, self.index(self._group_of)), own], 2)
        answers = torch.arange(self._longest + self.own_width, both.shape[2], device=own.device)
        slots = torch.cat([self._slots, answers.expand(len(own), -1)], 1)
        return both.gather(2, slots[:, None, :, None].expand(-1, own.shape[1], -1, own.shape[3]))


def _picked(states: Tensor, tokens: Tensor) -> Tensor:
    """From [1, heads, compact tokens, head_dim] to [rows, heads, slots, head_dim], given `tokens` of [rows, slots]."""
    picked = states[0].index_select(1, tokens.flatten())
    return picked.view(len(picked), *tokens.shape, picked.shape[-1]).transpose(0, 1).contiguous()
