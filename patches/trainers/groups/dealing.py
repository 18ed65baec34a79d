"""Deals rows into parts, such as ranks or micro-batches, so that few prompts are computed twice."""

import collections
import heapq
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

Part = list[int]  # the numbers of its rows
_ATTENTION_EQUALS_THE_REST = 24_000  # tokens in a row, in FLOPs at a hidden size of about 4096


class Row(NamedTuple):
    group: Hashable
    """Equal for rows that have the same prompt."""
    prompt: int
    length: int
    """With the prompt."""


class Rows:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)
        self.all = list(range(len(self.rows)))

    def groups(self, part: Iterable[int]) -> list[Part]:
        """In the order of their first rows."""
        return alike(part, lambda number: self.rows[number].group)

    def tokens(self, part: Iterable[int]) -> int:
        return sum(self.rows[number].length for number in part)

    def shared(self, *parts: Part) -> int:
        """The tokens that repeat a prompt of their own part."""
        return sum((len(group) - 1) * self.rows[group[0]].prompt for part in parts for group in self.groups(part))

    def work(self, part: Part) -> float:
        """With each prompt once."""
        repeats = sum((len(group) - 1) * _work(self.rows[group[0]].prompt) for group in self.groups(part))
        return sum(_work(self.rows[number].length) for number in part) - repeats

    def deal(self, part: Part, count: int) -> list[Part]:
        """Into `count` parts of one size, and of about equal work. The count must divide the rows."""
        size = len(part) // count
        parts: list[Part] = [[] for _ in range(count)]
        loads = [0.0] * count
        waiting: list[tuple[int, float, Part]] = []

        def wait(piece: Part) -> None:  # the piece with the most rows, and then the heaviest, comes first
            heapq.heappush(waiting, (-len(piece), -self.work(piece), piece))

        for group in self.groups(part):
            wait(sorted(group, key=lambda number: -self.rows[number].length))
        while waiting:
            piece = heapq.heappop(waiting)[2]
            room = [min(size - len(each), len(piece)) for each in parts]
            best = min(range(count), key=lambda index: (-room[index], loads[index]))
            taken, left = piece[: room[best]], piece[room[best] :]
            parts[best] += taken
            loads[best] += self.work(taken)
            if left:
                wait(left)
        return parts


def _work(tokens: int) -> float:
    return tokens * (1 + tokens / _ATTENTION_EQUALS_THE_REST)


@dataclass(frozen=True)
class Budget:
    """What a micro-batch of any number of rows may hold. Each row fits on its own."""

    rows: Rows
    distinct_tokens: int
    all_tokens: int

    def fewest(self, part: Part) -> list[Part]:
        pieces = self._pieces(part)
        distinct = self.rows.tokens(part) - self.rows.shared(*pieces)
        count = max(-(-distinct // self.distinct_tokens), -(-self.rows.tokens(part) // self.all_tokens))
        while not (parts := self._balanced(pieces, count)):
            count += 1
        return parts

    def spread(self, parts: list[Part], count: int) -> list[Part]:
        """The same rows in `count` parts, none empty. The heaviest comes first, so that the ranks are busy together."""
        parts = self._balanced(self._pieces(joined(parts)), count) or parts
        parts = [part for part in parts if part]
        while len(parts) < count:
            heaviest = max((part for part in parts if len(part) > 1), key=self.rows.work)
            parts.remove(heaviest)
            groups = self.rows.groups(heaviest)
            middle = len(joined(groups[: len(groups) // 2])) or len(heaviest) // 2
            parts += [joined(groups)[:middle], joined(groups)[middle:]]
        return sorted(parts, key=self.rows.work, reverse=True)

    def _fits(self, part: Part) -> bool:
        tokens = self.rows.tokens(part)
        return tokens <= self.all_tokens and tokens - self.rows.shared(part) <= self.distinct_tokens

    def _pieces(self, part: Part) -> list[Part]:
        """The groups, cut where they do not fit. The heaviest comes first."""
        pieces: list[Part] = []
        for first, *rest in self.rows.groups(part):
            pieces.append([first])
            for number in rest:
                if self._fits([*pieces[-1], number]):
                    pieces[-1].append(number)
                else:
                    pieces.append([number])
        return sorted(pieces, key=self.rows.work, reverse=True)

    def _balanced(self, pieces: list[Part], count: int) -> list[Part]:
        """Each piece goes to the lightest part that has room. Empty if one finds none."""
        parts: list[Part] = [[] for _ in range(count)]
        loads = [0.0] * count
        for piece in pieces:
            lightest_first = sorted(range(count), key=loads.__getitem__)
            best = next((index for index in lightest_first if self._fits(parts[index] + piece)), None)
            if best is None:
                return []
            parts[best] += piece
            loads[best] += self.rows.work(piece)
        return parts


def joined(parts: Iterable[Part]) -> Part:
    return list(chain.from_iterable(parts))


def cut(part: Part, size: int) -> list[Part]:
    return [part[start : start + size] for start in range(0, len(part), size)]


def alike(part: Iterable[int], key: Callable[[int], Hashable]) -> list[Part]:
    found = collections.defaultdict(list)
    for number in part:
        found[key(number)].append(number)
    return list(found.values())


def inverse(order: Part) -> Part:
    return sorted(range(len(order)), key=order.__getitem__)
