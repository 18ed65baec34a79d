"""Room behind the keys and values of an ordinary cache, so that a new token copies nothing.

The cache stays transformers' own, and holds views of the buffers. So it is right at every moment, and whoever crops,
reorders or replaces a part of it only makes the next step start from new buffers. Recurrent layers are left alone,
since their states are written in place anyway.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.patches.transformers.caches import attending, is_recurrent
from accel.patches.transformers.generate.prompts import Prefixes

_ALIGNMENT = 64  # tokens; kernels are then compiled once for all capacities


class LayerBuffers:
    """The keys and values of the cache's layer at `index`, with room for `capacity` tokens."""

    def __init__(self, source: Any, index: int, capacity: int) -> None:
        self._source, self.index, layer = source, index, source.layers[index]
        self.keys, self.values = _with_room(layer.keys, capacity), _with_room(layer.values, capacity)
        self._memory = _memory_of(self.keys, self.values)
        self.show(layer.keys.shape[2])

    def show(self, length: int) -> None:
        layer = self._source.layers[self.index]
        layer.keys = self._shown_keys = self.keys.narrow(2, 0, length)
        layer.values = self._shown_values = self.values.narrow(2, 0, length)
        self._shape = layer.keys.shape

    def is_shown(self) -> bool:
        layer = self._source.layers[self.index]
        return layer.keys is self._shown_keys and layer.values is self._shown_values

    def is_in_place(self) -> bool:
        """An assignment to `.data` gives the same tensor other memory."""
        keys, values = self._shown_keys, self._shown_values
        return keys.shape == values.shape == self._shape and _memory_of(keys, values) == self._memory

    def take_back(self) -> None:
        """What a hook has put in the layer since the step began."""
        if self.is_shown() and self.is_in_place():
            return
        layer = self._source.layers[self.index]
        if not layer.keys.shape == layer.values.shape == self._shape:
            raise RuntimeError(
                "accel: other code changed the shape of the KV cache during a decoding step. Use "
                "patch_all(skip='generate')"
            )
        for buffer, states in [(self.keys, layer.keys.clone()), (self.values, layer.values.clone())]:
            buffer.narrow(2, 0, self._shape[2]).copy_(states)

    def drop_room(self) -> None:
        """Leaves contiguous tensors, as stock does. Another thread may crop the cache meanwhile, and that must hold."""
        for layer in self._source.layers[self.index : self.index + 1]:
            for name, buffer in [("keys", self.keys), ("values", self.values)]:
                states = getattr(layer, name, None)
                if states is not None and states.data_ptr() == buffer.data_ptr() and states.nbytes < buffer.nbytes:
                    copy = states.clone(memory_format=torch.contiguous_format)
                    if vars(layer)[name] is states:
                        vars(layer)[name] = copy


def _with_room(states: Tensor, capacity: int) -> Tensor:
    rows, heads, length, head_dim = states.shape
    buffer = states.new_empty(rows, heads, capacity, head_dim)
    buffer[:, :, :length] = states
    buffer[:, :, length:] = 0  # a hidden NaN would still reach the sum
    return buffer


def _memory_of(keys: Tensor, values: Tensor) -> object:
    return keys.data_ptr(), values.data_ptr(), keys.stride(), values.stride()


class InPlaceCache:
    """Moves a cache, whose `keys` and `values` are all of one shape, into buffers with `room` to spare."""

    def __init__(self, source: Any, room: int, prefixes: Prefixes | None) -> None:
        self.source, self.prefixes, self._layers = source, prefixes, list(source.layers)
        self.recurrent = list(filter(is_recurrent, self._layers))
        self.slots: dict[int, list[Tensor]] = {}
        self.last: Tensor | None = None
        """These two are for a cache that can take tokens back."""
        self._held = self._held_by_recurrent()
        self.states = [each for each in self._held if isinstance(each, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self.states))
        self._is_for_inference = torch.is_inference_mode_enabled()
        self.rows, _, self.length, _ = attending(self._layers)[0].keys.shape
        self.capacity = -(-(self.length + room) // _ALIGNMENT) * _ALIGNMENT
        self.key_padding_mask = attending(self._layers)[0].keys.new_ones(self.rows, self.capacity, dtype=torch.bool)
        self.position = self.key_padding_mask.new_zeros(1, dtype=torch.int64)
        # transformers builds no mask where it is given one of four dimensions.
        self.no_mask = self.key_padding_mask.new_ones(1, 1, 1, 1)
        indices = [index for index, layer in enumerate(self._layers) if not is_recurrent(layer)]
        # Each frees its old tensors before the next is copied.
        self.buffers = [LayerBuffers(source, index, self.capacity) for index in indices]

    def _held_by_recurrent(self) -> list[Any]:
        values = [value for layer in self.recurrent for value in vars(layer).values()]
        return [each for value in values for each in (value.values() if isinstance(value, dict) else [value])]

    def has_room(self) -> bool:
        """Whether another token fits, and the cache still has the layers and tensors that it was given."""
        return (
            self.length < self.capacity
            and self._is_for_inference == torch.is_inference_mode_enabled()
            and self.source.layers == self._layers
            and all(map(LayerBuffers.is_shown, self.buffers))
            and all(map(operator.is_, self._held_by_recurrent(), self._held))
        )

    def is_in_place(self) -> bool:
        """Whether those tensors still have their memory. This is slower, so it is asked while the device is busy."""
        is_moved = list(map(Tensor.data_ptr, self.states)) != self._addresses
        return not is_moved and all(map(LayerBuffers.is_in_place, self.buffers))

    def prepare(self, attention_mask: Tensor | None) -> None:
        """Tells the device where the new token goes, and what it may see."""
        self.position.fill_(self.length)
        self.key_padding_mask[:, : self.length + 1] = False if attention_mask is None else attention_mask == 0

    @contextlib.contextmanager
    def repeating_the_step(self, earlier_states: Sequence[Tensor]) -> Iterator[None]:
        """Around a replay that is not trusted yet. It may write where this step did, or where it was captured."""
        recent = [t.narrow(2, self.length - 1, 2) for each in self.buffers for t in (each.keys, each.values)]
        recent += self.states
        saved = [states.clone() for states in recent]
        try:
            for states, values in zip(self.states, earlier_states, strict=True):
                states.copy_(values)
            yield
        finally:
            for states, values in zip(recent, saved, strict=True):
                states.copy_(values)

    def show(self, length: int) -> None:
        for each in self.buffers:
            each.show(length)

    def drop_room(self) -> None:
        while self.buffers:  # each is freed before the next is copied
            self.buffers.pop().drop_room()
