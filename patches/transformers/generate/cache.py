"""Room behind the keys and values of an ordinary cache, so that a new token copies nothing.

The cache stays transformers' own, and holds views of the buffers. So it is right at every moment, and whoever crops or
reorders it only makes the next step start from new buffers. Recurrent layers are left alone, since stock
writes their states in place.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.patches.transformers.caches import attending, is_recurrent

_ALIGNMENT = 64  # tokens; kernels are then compiled once for all capacities


class InPlaceCache:
    """Moves the `layers` of a cache, whose `keys` and `values` are of one shape, into buffers with `room` to spare."""

    def __init__(self, layers: Sequence[Any], room: int) -> None:
        self.first_layer, self.recurrent = layers[0], list(filter(is_recurrent, layers))
        self.layers = layers = attending(layers)
        self._held = self._held_by_recurrent()
        self.states = [each for each in self._held if isinstance(each, Tensor)]
        rows, _, self.length, _ = layers[0].keys.shape
        self.capacity = -(-(self.length + room) // _ALIGNMENT) * _ALIGNMENT
        self.key_padding_mask = layers[0].keys.new_ones(rows, self.capacity, dtype=torch.bool)
        self.position = layers[0].keys.new_zeros(1, dtype=torch.int64)
        self.buffers: list[tuple[Tensor, Tensor]] = []
        self.views: list[tuple[Tensor, Tensor]] = []
        for layer in layers:  # each frees its old tensors before the next is copied
            self.buffers.append((self._with_room(layer.keys), self._with_room(layer.values)))
            self.views.append(self._show(layer, *self.buffers[-1]))

    def _held_by_recurrent(self) -> list[Any]:
        values = [value for layer in self.recurrent for value in vars(layer).values()]
        return [each for value in values for each in (value.values() if isinstance(value, dict) else [value])]

    def _with_room(self, states: Tensor) -> Tensor:
        rows, heads, length, head_dim = states.shape
        buffer = states.new_empty(rows, heads, self.capacity, head_dim)
        buffer[:, :, :length] = states
        buffer[:, :, length:] = 0  # a hidden NaN would still reach the sum
        return buffer

    def _show(self, layer: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        layer.keys, layer.values = views = keys.narrow(2, 0, self.length), values.narrow(2, 0, self.length)
        return views

    def has_room(self) -> bool:
        """Whether another token fits, and the layers still hold what they were given."""
        shown = zip(self.layers, self.views, strict=True)
        untouched = all(layer.keys is keys and layer.values is values for layer, (keys, values) in shown)
        untouched = untouched and all(map(operator.is_, self._held_by_recurrent(), self._held))
        return untouched and self.length < self.capacity

    def prepare(self, attention_mask: Tensor | None) -> None:
        """Tells the device where the new token goes, and what it may see."""
        self.position.fill_(self.length)
        self.key_padding_mask[:, : self.length + 1] = False if attention_mask is None else attention_mask == 0

    @contextlib.contextmanager
    def repeating_the_step(self, earlier_states: Sequence[Tensor]) -> Iterator[None]:
        """Around a replay that is not trusted yet. It may write where this step did, or where it was captured."""
        recent = [buffer.narrow(2, self.length - 1, 2) for pair in self.buffers for buffer in pair] + self.states
        saved = [states.clone() for states in recent]
        try:
            for states, values in zip(self.states, earlier_states, strict=True):
                states.copy_(values)
            yield
        finally:
            for states, values in zip(recent, saved, strict=True):
                states.copy_(values)

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self.views = [self._show(layer, *pair) for layer, pair in zip(self.layers, self.buffers, strict=True)]


def drop_room(layers: Sequence[Any]) -> None:
    """Leaves each layer with contiguous tensors and no room, as stock does."""
    for layer in attending(layers):
        layer.keys, layer.values = (_without_room(states) for states in (layer.keys, layer.values))


def _without_room(states: Tensor | None) -> Tensor | None:
    if states is None or states.untyped_storage().nbytes() == states.nbytes:
        return states
    return states.clone(memory_format=torch.contiguous_format)
