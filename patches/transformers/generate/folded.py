"""The cache of a call under `compact`, while it holds less than stock's: no finished rows, and shared prompts once.

The steps run on an ordinary cache of their own, with the own keys of the rows that go on. Meanwhile the layers of the
caller's cache have no tensors. Whoever reaches for one gets them all back, as stock has them, and the folding ends.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from accel._internal import send
from accel.patches.transformers.caches import CACHE_NAMES, attending, is_recurrent
from accel.patches.transformers.generate.prompts import Prefixes, Prompts

_BY_ROW = frozenset({"keys", "values", "conv_states", "recurrent_states"})
_SHOW_THE_TENSORS = _BY_ROW | {"__dict__", "__reduce_ex__", "__deepcopy__"}
Inputs = dict[str, Any]


class Folded:
    """Takes over the tensors of `source`. With `prompts`, its keys and values are those of a compact prefill."""

    def __init__(self, source: Any, prompts: Prompts | None = None) -> None:
        keys = attending(source.layers)[0].keys
        self.lock, self.is_folded = threading.RLock(), True
        self._prompts, self.device, self._is_for_inference = prompts, keys.device, keys.is_inference()
        self._finished: list[tuple[Tensor, list[Any]]] = []  # the rows that left together, and their layers
        # Those that are empty. With strong references, only a garbage collection would free the cache.
        self._layers = dict(enumerate(map(weakref.ref, source.layers)))
        rows = [row for group in prompts.groups for row in group.rows] if prompts else list(range(len(keys)))
        self.batch_size = len(rows)
        self.rows = rows
        self._index, self._places, self.prefixes = self._indexed(rows)
        self.cache = copy.copy(source)
        """What the steps run on."""
        self.cache.layers = [self._taken_from(layer, index) for index, layer in enumerate(source.layers)]
        self._left_out = prompts.width - prompts.own_width if prompts else 0
        for index, layer in enumerate(source.layers):
            _empty(layer, self, index)

    def _taken_from(self, layer: Any, index: int) -> Any:
        if not self._prompts:
            return _changed(layer, lambda states: states)
        if is_recurrent(layer):
            return _with_rows(layer, self._index)
        own = copy.copy(layer)
        own.keys, own.values = self._prompts.take(index, layer.keys, layer.values, self._index)
        return own

    def _indexed(self, rows: list[int]) -> tuple[Tensor, Tensor, Prefixes | None]:
        """For a step on these rows: their index, the place among them of each row of the batch, and their prefixes."""
        places = {row: place for place, row in enumerate(rows)}
        of_each_row = self._indices([places.get(row, 0) for row in range(self.batch_size)])
        return self._indices(rows), of_each_row, self._prompts.prefixes_of(rows) if self._prompts else None

    def _indices(self, numbers: Sequence[int]) -> Tensor:
        return send(torch.tensor(numbers, device="cpu"), self.device)

    def stands_for(self, source: Any) -> bool:
        """Whether that is still folded, and has been given no other layers or methods."""
        layers = [reference() for reference in self._layers.values()]
        return self.is_folded and source.layers == layers and vars(source).keys() == vars(self.cache).keys()

    def length(self, index: int) -> int:
        """Of the caller's layer at `index`."""
        return int(self.cache.layers[index].keys.shape[2]) + self._left_out

    def parts(self) -> list[tuple[list[int], list[Any], int]]:
        """The rows that left together or are still running, their layers, and how many columns those leave out."""
        pieces = [*self._finished, (self._index, self.cache.layers)]
        return [(rows.tolist(), layers, self._left_out) for rows, layers in pieces]

    def keep(self, count: int, running: Sequence[bool]) -> None:
        """Leaves `count` rows in the step: all that are `running`, and finished ones to make up the number."""
        order = sorted(range(len(self.rows)), key=lambda place: not running[self.rows[place]])
        rows = [self.rows[place] for place in sorted(order[:count])]
        kept, gone = self._indices(sorted(order[:count])), self._indices(order[count:])
        with self.lock:
            if not self.is_folded:
                return
            cache, layers = copy.copy(self.cache), self.cache.layers
            cache.layers = [_with_rows(layer, kept) for layer in layers]
            leaving = self._index.index_select(0, gone), [_with_rows(layer, gone) for layer in layers]
            index, places, prefixes = self._indexed(rows)
            new = {"cache": cache, "rows": rows, "_index": index, "_places": places, "prefixes": prefixes}
            vars(self).update(new, _finished=[*self._finished, leaving])  # at once, so that no error leaves half

    def narrow(self, states: Tensor, axis: int = 0) -> Tensor:
        """From the rows of the batch to those of the step."""
        return states.index_select(axis, self._index) if states.shape[axis] == self.batch_size else states

    def narrow_inputs(self, inputs: Inputs) -> Inputs:
        """Those of the text model."""
        narrowed = {name: self.cache for name in CACHE_NAMES if inputs.get(name) is not None}
        for name, axis in [("input_ids", 0), ("inputs_embeds", 0), ("position_ids", -2)]:
            if inputs.get(name) is not None:
                narrowed[name] = self.narrow(inputs[name], axis)
        return inputs | narrowed

    def widen_output(self, output: Any, source: Any) -> Any:
        output.last_hidden_state = self.widen(output.last_hidden_state)
        for name in output.keys() & CACHE_NAMES:
            output[name] = source
        return output

    def widen(self, states: Tensor) -> Tensor:
        """And back. A finished row gets a copy of another's, so that its scores can be sampled from."""
        return states.index_select(0, self._places)

    def narrow_mask(self, mask: Tensor | None) -> Tensor | None:
        if not (self._prompts and self.prefixes):
            return None if mask is None else self.narrow(mask)
        if mask is None:
            length = attending(self.cache.layers)[0].keys.shape[2] + self._left_out
            mask = self._index.new_ones(self.batch_size, length + 1)
        return self._prompts.split_mask(self.narrow(mask), self._index, self.prefixes)

    def unfold(self) -> None:
        """Layer by layer, so that the cache is not held twice. After an error it goes on where it was."""
        with self.lock, torch.inference_mode(self._is_for_inference), torch.no_grad():
            self.is_folded = False
            pieces = [*self._finished, (self._index, self.cache.layers)]
            for index, reference in list(self._layers.items()):
                whole = _joined([(rows, layers[index]) for rows, layers in pieces], self.batch_size)
                if self._prompts and not is_recurrent(whole):
                    whole.keys, whole.values = self._prompts.whole(index, whole.keys, whole.values)
                if (layer := reference()) is not None:
                    _fill(layer, whole)
                del self._layers[index]
                for _, layers in pieces:
                    layers[index] = None


def _changed(layer: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a cache's layer, with each tensor that has rows changed."""
    new = copy.copy(layer)
    vars(new).update({name: tree_map_only(Tensor, change, vars(layer)[name]) for name in _BY_ROW & vars(layer).keys()})
    return new


def _with_rows(layer: Any, rows: Tensor) -> Any:
    return _changed(layer, lambda states: states.index_select(0, rows))


def _joined(pieces: Sequence[tuple[Tensor, Any]], batch_size: int) -> Any:
    """One layer from those of several sets of rows. The last is the longest, and the others end in zeros."""
    whole = _changed(pieces[-1][1], lambda states: states.new_zeros(batch_size, *states.shape[1:]))
    for rows, layer in pieces:
        for states, part in zip(_tensors(whole), _tensors(layer), strict=True):
            states[:, :, : part.shape[2]].index_copy_(0, rows, part)
    return whole


def _tensors(layer: Any) -> list[Tensor]:
    found = tree_leaves([vars(layer).get(name) for name in sorted(_BY_ROW)])
    return [each for each in found if each is not None]


def _empty(layer: Any, folded: Folded, index: int) -> None:
    held = vars(layer)
    held["accel_folded"] = folded, index
    layer.__class__ = _emptied(layer.__class__)
    for name in _BY_ROW & held.keys():
        del held[name]


def _fill(layer: Any, whole: Any) -> None:
    held = object.__getattribute__(layer, "__dict__")
    held.update(vars(whole))
    object.__setattr__(layer, "__class__", type(whole))
    held.pop("accel_folded", None)


@functools.cache
def _emptied(kind: Any) -> Any:
    class FoldedLayer(kind):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in _SHOW_THE_TENSORS:
                _unfold(self)
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            _unfold(self)
            object.__setattr__(self, name, value)

        def get_seq_length(self) -> Any:
            folded, index = _folding_of(self)
            if folded and not is_recurrent(self):
                with folded.lock:
                    if folded.is_folded:
                        return folded.length(index)
            return kind.get_seq_length(self)

    return FoldedLayer


def _folding_of(layer: Any) -> tuple[Folded | None, int]:
    """None if another thread has just unfolded it."""
    return getattr(layer, "accel_folded", (None, 0))


def _unfold(layer: Any) -> None:
    folded, _ = _folding_of(layer)
    if folded:
        folded.unfold()
