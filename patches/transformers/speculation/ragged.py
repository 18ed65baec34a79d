"""Steps of a few tokens on a cache whose rows each have their own length, so that taking tokens back moves a number."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from accel._internal import record, refusal_in, send
from accel.patches.transformers.caches import cached_length, is_recurrent, set_recurrent_length, states_of, tokens_in
from accel.patches.transformers.generate.cache import InPlaceCache
from accel.patches.transformers.generate.guards import StepGuard
from accel.patches.transformers.generate.replays import Inputs, Replays
from accel.patches.transformers.generate.step import run_step
from accel.plugin import Unavailable

_LEAST_ROOM = 256  # tokens
_recording = threading.Lock()
Slots = dict[int, list[Tensor]]


class RaggedCache(InPlaceCache):
    """`length` is that of its longest row. `mask` is the prompt's."""

    def __init__(self, source: Any, room: int, mask: Tensor | None, slots: Slots) -> None:
        super().__init__(source, room, None)
        self.slots = slots
        """By the index of a recurrent layer: its convolution's and its recurrent states, each [rows, slots, ...].

        A step begins from the slot in `last`, and writes the states after its nth token to the nth slot."""
        self.states = tree_leaves(slots)
        self.last = self.position.new_zeros(self.rows)
        self._columns = torch.arange(self.capacity, device=self.position.device)
        self._padding = torch.zeros_like(self.key_padding_mask)
        if mask is not None:
            self._padding[:, : mask.shape[1]] = mask == 0

    def locate(self, lengths: Tensor, last: Tensor, width: int) -> None:
        """Tells the device where each row's new tokens go. This is a part of the graph."""
        self.position, self.last = lengths, last
        self.key_padding_mask = self._padding | (self._columns >= lengths[:, None] + width)

    @contextlib.contextmanager
    def repeating_the_step(self, earlier_states: Sequence[Tensor]) -> Iterator[None]:
        """It writes the same keys and values again."""
        saved = [states.clone() for states in self.states]
        try:
            _copy(self.states, earlier_states)
            yield
        finally:
            _copy(self.states, saved)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class RaggedDecoder:
    """Runs `model`, a text model that has passed its `guard`, on the cache that its prefill has filled.

    Args:
        mask: The prefill's attention mask.
        positions: The position ids of its last column, from which each row counts on.
        widest: The most tokens that a step has for each row.
        may_change: Whether code that accel does not know runs between the steps.
    """

    def __init__(
        self,
        guard: StepGuard,
        model: Any,
        cache: Any,
        mask: Tensor | None,
        positions: Tensor,
        widest: int,
        may_change: bool,
    ) -> None:
        self.guard, self.model, self.source, self.device = guard, model, cache, positions.device
        self._mask, self._widest, self._may_change = mask, widest, may_change
        self._start, rows = int(cached_length(cache)), positions.shape[-2]
        self.offsets = positions + 1 - self._start
        """What is added to a column to give its position ids."""
        self.lengths, self._last = [self._start] * rows, [0] * rows
        self._slots = {index: [_slotted(t, widest) for t in states] for index, states in self._own_states().items()}
        self._saved: dict[int, list[Tensor]] = {}
        self._cache: RaggedCache | None = None
        self._replays: dict[int, Replays] = collections.defaultdict(partial(Replays, model, self.device))
        self.is_near_the_end = False
        """Whether too few steps can follow to repay a capture."""

    def _own_states(self) -> Slots:
        return {index: states_of(layer) for index, layer in enumerate(self.source.layers) if is_recurrent(layer)}

    def step(self, inputs: Inputs, hidden_layers: Sequence[int] = ()) -> Any:
        """The model's output for the ids or embeddings in `inputs`, which follow each row's accepted tokens.

        Its `hidden_states` are those at the indices `hidden_layers`. No token counts until it is accepted.
        """
        tokens = tokens_in(inputs)
        width = tokens.shape[1]
        cache, replays = self._cache_with_room(width), self._replays[width]
        cache.length = max(self.lengths)
        inputs = inputs | {"places": send(torch.tensor([self.lengths, self._last], device="cpu"), self.device)}
        record.counters["generate"].update(row_steps=len(tokens))
        try:
            step = partial(self._run, cache, width, hidden_layers)
            return replays.take(step, inputs, cache, self._may_change, not self.is_near_the_end)
        except Unavailable as error:  # stock cannot take over rows of several lengths
            reason = refusal_in(error, "the step")
            raise RuntimeError(
                f"accel: speculative decoding cannot continue, since {reason}. Use patch_all(skip='speculation')"
            ) from error

    def _run(self, cache: RaggedCache, width: int, hidden_layers: Sequence[int], inputs: Inputs) -> Any:
        if self._may_change and (refusal := self.guard.why_not(self.model, self.source, {})):
            raise Unavailable(refusal)
        inputs = dict(inputs)
        lengths, last = inputs.pop("places")
        cache.locate(lengths, last, width)
        inputs["position_ids"] = self.offsets + (lengths[:, None] + torch.arange(width, device=self.device))
        inputs[self.guard.cache_name] = self.source
        return recording(partial(run_step, self.model, cache), inputs, hidden_layers)

    def _cache_with_room(self, width: int) -> RaggedCache:
        longest = max(self.lengths)
        if self._cache and longest + width <= self._cache.capacity:
            return self._cache
        self._leave_the_buffers(longest)
        room = _LEAST_ROOM + self._widest + (longest - self._start) // 2
        self._cache = RaggedCache(self.source, room, self._mask, self._slots)
        return self._cache

    def accept(self, counts: Sequence[int]) -> None:
        """For each row, how many of the latest step's tokens stay. Only a row that has finished may keep none."""
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        self._last = [max(count - 1, 0) for count in counts]

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """All that is accepted inside is taken back."""
        lengths, slots = self.lengths, tree_leaves(self._slots)
        if slots:
            rows, last = send(torch.tensor([range(len(lengths)), self._last], device="cpu"), self.device)
        saved = [states[rows, last] for states in slots]
        yield
        _copy([states[:, 0] for states in slots], saved)
        self.lengths, self._last = lengths, [0] * len(lengths)

    def save_states(self, row: int) -> None:
        """Sets aside the recurrent states after a row's accepted tokens, since later steps write over its slots."""
        self._saved[row] = [slots[row, self._last[row]].clone() for slots in tree_leaves(self._slots)]

    def restore_states(self) -> None:
        """The next step begins from those that are set aside."""
        for row, saved in self._saved.items():
            _copy([slots[row, 0] for slots in tree_leaves(self._slots)], saved)
            self._last[row] = 0

    def close(self, length: int | None = None) -> None:
        """Leaves an ordinary cache of that `length`, with the states that are set aside. Or else the prefill's."""
        cache = self._cache
        self._leave_the_buffers(length or self._start)
        if cache:
            cache.drop_room()
        if length is None:
            return
        for row, saved in self._saved.items():
            _copy([own[row] for own in tree_leaves(self._own_states())], saved)
        set_recurrent_length(self.source, length)

    def _leave_the_buffers(self, length: int) -> None:
        for replays in self._replays.values():
            replays.drop()
        if self._cache:
            self._cache.show(length)
        self._cache = None


def _slotted(states: Tensor, count: int) -> Tensor:
    slots = states.new_zeros(len(states), count, *states.shape[1:])
    slots[:, 0] = states
    return slots


def recording(run: Callable[[Inputs], Any], inputs: Inputs, hidden_layers: Sequence[int]) -> Any:
    """The output of a text model, whose `hidden_states` are those at these indices."""
    if not hidden_layers:
        return run(inputs)
    # transformers 4 records them by wrapping the layers, so two threads would get each other's.
    with _recording if sys.modules["transformers"].__version__.startswith("4.") else contextlib.nullcontext():
        output = run(inputs | {"output_hidden_states": True})
    output.hidden_states = tuple(output.hidden_states[index] for index in hidden_layers)
    return output
