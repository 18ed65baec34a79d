"""The keys and values of earlier prompts and answers, as a tree whose branches are entries of a store.

A segment begins where its tokens part from all that was kept before, and its key is a hash of all tokens up to its
first. So a lookup hops from segment to segment, none is ever split, and any may be evicted.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from accel._internal import Store
from accel.patches.transformers.reuse.tokens import common_length


@dataclass(eq=False)
class _Segment:
    tokens: Tensor
    stops: set[int] = field(default_factory=set)
    """The lengths of the prefixes that end in it, and after which recurrent states were kept."""


@dataclass(frozen=True)
class Piece:
    """The part of a segment that serves the tokens from `start` to `end`."""

    key: Hashable
    segment: _Segment
    start: int
    end: int
    keys_and_values: Sequence[Tensor]
    """Each is [layers, heads, the segment's tokens, head_dim]."""


@dataclass(frozen=True)
class Match:
    pieces: list[Piece]
    next_key: Hashable
    """That of a segment which would begin where this ends."""

    @property
    def length(self) -> int:
        return self.pieces[-1].end if self.pieces else 0


class Prefixes:
    def __init__(self, store: Store, settings: Hashable) -> None:
        self._store, self._settings = store, settings

    def find(self, tokens: Tensor) -> Match:
        """The longest prefix that is kept."""
        pieces, start, hashed, so_far = [], 0, 0, hashlib.sha256()
        while True:
            so_far.update(tokens[hashed : start + 1].numpy().tobytes())
            hashed, key = start + 1, (self._settings, so_far.digest())
            if start == len(tokens) or not (entry := self._store.get(key)):
                break
            keys_and_values, segment = entry
            end = start + common_length(segment.tokens, tokens[start:])
            pieces.append(Piece(key, segment, start, end, keys_and_values))
            start = end
        self._touch(pieces)
        return Match(pieces, key)

    def _touch(self, pieces: Sequence[Piece]) -> None:
        """The first last, since the others are of no use without it."""
        for piece in reversed(pieces):
            self._store.get(piece.key)

    def add(self, tokens: Tensor, take: Callable[[int, int], Sequence[Tensor]], first: int = 0) -> None:
        """`take` copies the keys and values of a range of the tokens, and has none before `first`."""
        match = self.find(tokens)
        if first <= match.length < len(tokens):
            segment = _Segment(tokens[match.length :].clone())
            self._store.put(match.next_key, take(match.length, len(tokens)), segment)
            self._touch(match.pieces)

    def add_states(self, tokens: Tensor, take: Callable[[], Sequence[Tensor]]) -> None:
        """The recurrent states after `tokens`, whose keys and values have been added."""
        match = self.find(tokens)
        if match.length == len(tokens) and not self._store.get(key := (match.pieces[-1].segment, len(tokens))):
            self._store.put(key, take())
            match.pieces[-1].segment.stops.add(len(tokens))
            self._touch(match.pieces)

    def states_within(self, match: Match) -> dict[int, Sequence[Tensor]]:
        """By the length of the prefix that they follow."""
        stops = [
            (piece.segment, stop) for piece in match.pieces for stop in {*piece.segment.stops} if stop <= piece.end
        ]
        entries = {stop: self._store.get((segment, stop), touch=False) for segment, stop in stops}
        return {stop: entry[0] for stop, entry in entries.items() if entry}
