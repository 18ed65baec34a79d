"""A prefill that begins where its prompts part from those of earlier calls, and whose result is kept for later ones.

The caller's cache is filled with copies, and the text model runs on the remaining columns, as in a second turn.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._internal import allowance, record, shrink
from accel.patches.transformers.caches import (
    attending,
    cache_in,
    is_recurrent,
    set_recurrent_length,
    states_of,
    tokens_in,
)
from accel.patches.transformers.compact.guards import TextGuard
from accel.patches.transformers.generate.guards import why_not_the_states
from accel.patches.transformers.packing.mask import Continued, PackedMask
from accel.patches.transformers.reuse.prefixes import Prefixes
from accel.patches.transformers.reuse.state import State
from accel.patches.transformers.reuse.tokens import read_prompts
from accel.plugin import Refusal, Unavailable, note_refusal

_LEAST_SHARE = 0.1  # of the prompt's length, for which it pays to copy a prefix, or to part a prefill in two
_PADDED_ALONE = Refusal(
    "unsupported",
    "a batch of one sequence",
    "has padding, which some releases of transformers let into the recurrent state (remove the padding)",
)
NO_MEMORY = Refusal("failed", "the device", "has too little free memory for a copy of the KV cache")
_TOO_LONG = Refusal(
    "no gain", "a prompt", "needs more KV cache than the budget for reuse holds, so only its beginning is kept"
)
Pick = Callable[[Tensor, int, int], Tensor]  # from a layer's keys or values, those of a row's tokens in a range


class Prefill:
    """Looks the prompts up. Raises `Unavailable` if they are not of a kind that is kept."""

    def __init__(self, guard: TextGuard, model: Any, inputs: Mapping[str, Any], state: State) -> None:
        self.model, self.state, self.is_recurrent = model, state, any(map(is_recurrent, cache_in(inputs).layers))
        self.prompts, weights = read_prompts(guard, model, inputs, state.digests())
        tokens = tokens_in(inputs)
        self.prefixes = Prefixes(state.store(weights), (state.settings, tokens.dtype))
        self.device, self.length = tokens.device, self.prompts.length
        self._paddings = self.prompts.paddings
        if self.is_recurrent and len(self._paddings) == 1 and self._paddings[0]:
            raise Unavailable(_PADDED_ALONE)
        self._matches = list(map(self.prefixes.find, self.prompts.rows))
        # The last token has to run, for its logits.
        ends = [padding + match.length for padding, match in zip(self._paddings, self._matches, strict=True)]
        self._known = min(*ends, self.length - 1)
        self._states: list[Sequence[Tensor]] = []
        self.start = self._latest_state() if self.is_recurrent else self._known
        """The first column that is computed."""
        if self.start - min(self._paddings) < _LEAST_SHARE * max(map(len, self.prompts.rows)):
            self.start = 0

    def _latest_state(self) -> int:
        """The last column at which all rows can resume."""
        rows = zip(self._paddings, map(self.prefixes.states_within, self._matches), strict=True)
        by_column = [{padding + stop: each for stop, each in states.items()} for padding, states in rows]
        common = [column for column in by_column[0] if column <= self._known and all(column in r for r in by_column)]
        if column := max(common, default=0):
            self._states = [states[column] for states in by_column]
        return column

    def beats_compact(self) -> bool:
        """A resumed prefill computes each row's remaining columns, where `compact` computes shared ones once."""
        if self.is_recurrent and len(self._matches) == 1:
            return True
        return bool(self.start) and len(self._matches) * (self.length - self.start) < self.prompts.distinct_tokens()

    def run(self, inputs: Mapping[str, Any]) -> Any:
        cache = cache_in(inputs)
        if self.start:
            self._fill(cache)
        start, stop = self.start, self._place_for_a_state()
        self.count(start)
        self._matches, self._states = [], []  # which would keep evicted entries alive
        if stop:
            self.model(**self._columns(inputs, start, stop))
            self.keep(cache, stop)
        output = self.model(**(self._columns(inputs, stop or start, self.length) if stop or start else inputs))
        self.keep(cache, self.length)
        return output

    def count(self, start: int) -> None:
        hits = sum(max(start - padding, 0) for padding in self._paddings)
        record.counters["reuse"].update(token_hits=hits, tokens_prefilled=sum(map(len, self.prompts.rows)) - hits)

    def _place_for_a_state(self) -> int:
        """Where a later prompt is likely to part: after the last image, or where this one parted from another.

        The prompt's own end seldom serves, since a chat template rewrites that part in the next turn.
        """
        stop = min(max(self._known, min(self.prompts.ends_of_media)), self.length - 1)
        pays = stop - self.start >= _LEAST_SHARE * (self.length - self.start) and stop > max(self._paddings)
        return stop if self.is_recurrent and pays else 0

    def _fill(self, cache: Any) -> None:
        pieces = [piece for match in self._matches for piece in match.pieces]
        try:
            keys, values = (self._gathered(like, which) for which, like in enumerate(pieces[0].keys_and_values))
        except torch.OutOfMemoryError:
            note_refusal("reuse", NO_MEMORY)
            shrink(self.device, 0)
            self.start = 0
            return
        keys_and_values = zip(keys, values, strict=True)
        states = (torch.stack(each) for each in zip(*self._states, strict=True))
        for index, layer in enumerate(cache.layers or keys):  # a cache made without a config has no layers yet
            if not is_recurrent(layer):
                cache.update(*next(keys_and_values), index)
                continue
            cache.update_conv_state(next(states), index)
            cache.update_recurrent_state(next(states), index)
        set_recurrent_length(cache, self.start)

    def _gathered(self, like: Tensor, which: int) -> Tensor:
        """[layers, rows, heads, columns, head_dim], with zeros at padding."""
        layers, heads, _, width = like.shape
        new = like.new_zeros if any(self._paddings) else like.new_empty
        whole = new(layers, len(self._matches), heads, self.start, width)
        for row, (padding, match) in enumerate(zip(self._paddings, self._matches, strict=True)):
            for piece in match.pieces:
                target = whole[:, row, :, padding + piece.start : padding + piece.end]
                target.copy_(piece.keys_and_values[which][:, :, : target.shape[2]])
        return whole

    def _columns(self, inputs: Mapping[str, Any], start: int, stop: int) -> dict[str, Any]:
        """The text model's inputs for a range of columns, which follow those in the cache."""
        part = dict(inputs)
        axes = {"input_ids": 1, "inputs_embeds": 1, "visual_pos_masks": 1, "position_ids": -1, "cache_position": -1}
        for name, axis in (axes | {"mm_token_type_ids": 1}).items():
            if inputs.get(name) is not None:
                part[name] = inputs[name].narrow(axis, start, stop - start)
        if inputs.get("visual_pos_masks") is not None and inputs.get("deepstack_visual_embeds"):
            numbers = self.prompts.visual_numbers(start, stop).to(self.device)
            part["deepstack_visual_embeds"] = [
                level.index_select(0, numbers) for level in inputs["deepstack_visual_embeds"]
            ]
        has_a_mask = inputs.get("attention_mask") is not None
        part["attention_mask"] = inputs["attention_mask"][:, :stop] if has_a_mask else None
        # Stock's SDPA would take a mask here, and with it a slower kernel than for the whole prompt.
        if self.model.config._attn_implementation == "sdpa" and not (self.is_recurrent or any(self._paddings)):
            part["attention_mask"] = PackedMask(Continued(len(self._paddings), stop - start, stop, self.device))
        return part

    def keep(self, cache: Any, stop: int, compact_tokens: Tensor | None = None) -> None:
        """The prompts up to the column `stop`. After a compact prefill, the cache has the `compact_tokens`."""
        if note_refusal("reuse", why_not_the_states(cache, len(self.model.layers))):
            self.state.has_changed = True  # so that no answer is kept either
        if not self.state.holds():
            return
        for row, (padding, tokens) in enumerate(zip(self._paddings, self.prompts.rows, strict=True)):
            if compact_tokens is None:
                pick = functools.partial(by_column, row, padding)
            else:
                pick = functools.partial(_by_token, compact_tokens[row, padding:])
            self.keep_row(tokens[: stop - padding], cache.layers, row, pick)

    def keep_row(
        self, tokens: Tensor, layers: Sequence[Any], row: int, pick: Pick, first: int = 0, with_states: bool = True
    ) -> None:
        """The `layers` have the row's tokens from `first` on. `with_states`, they have none after these."""
        both = [[getattr(layer, name) for layer in attending(layers)] for name in ("keys", "values")]
        size = sum(states[0, :, 0].nbytes for each in both for states in each)
        fitting = tokens[: allowance(self.device) // size]  # or its end would evict its beginning
        note_refusal("reuse", _TOO_LONG if len(fitting) < len(tokens) else None)
        try:
            self.prefixes.add(fitting, lambda *span: [torch.stack([pick(t, *span) for t in e]) for e in both], first)
            if self.is_recurrent and with_states:
                self.prefixes.add_states(tokens, lambda: [states[row].clone() for states in _states_in(layers)])
        except torch.OutOfMemoryError:
            note_refusal("reuse", NO_MEMORY)


def by_column(row: int, offset: int, states: Tensor, start: int, end: int) -> Tensor:
    return states[row, :, offset + start : offset + end]


def _by_token(compact_tokens: Tensor, states: Tensor, start: int, end: int) -> Tensor:
    return states[0].index_select(1, compact_tokens[start:end])


def _states_in(layers: Sequence[Any]) -> list[Tensor]:
    return [states for layer in layers if is_recurrent(layer) for states in states_of(layer)]
