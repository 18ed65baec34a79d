"""The one-token steps of one call of `generate`, and when a graph of them is worth capturing."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._internal import (
    record,
)
from accel.patches.transformers.generate.cache import InPlaceCache
from accel.patches.transformers.generate.guards import StepGuard
from accel.patches.transformers.generate.prompts import Prefixes
from accel.patches.transformers.generate.replays import Capture, Inputs, Replays
from accel.patches.transformers.generate.step import run_step
from accel.plugin import Refusal, Unavailable

_LEAST_ROOM = 256  # tokens
_STEPS_BEFORE_CAPTURE = 6  # many answers are a word long
_STEPS_TO_REPAY_CAPTURE = 8
_LEAST_ROWS = 8  # on an accelerator, where fewer take about as long, since all are bound by reading the weights


@dataclass(frozen=True)
class Length:
    """How many steps a call takes after its prefill, as far as its settings tell."""

    least: int
    most: int

    @classmethod
    def of(cls, config: Any, criteria: Any, prompt: int) -> "Length":
        most = (config.max_length or 1 << 30) - prompt - 1
        kinds = {type(each).__name__ for each in criteria} - {"MaxLengthCriteria"}
        before_eos = min(most, (config.min_length or 0) - prompt - 1)
        return cls(most if not kinds else before_eos if kinds == {"EosTokenCriteria"} else 0, most)


class Decoder:
    """Runs `model`, a text model, on the cache that it is moved to."""

    def __init__(self, guard: StepGuard, model: Any, device: torch.device, length: Length) -> None:
        self.guard, self.model, self.device, self.length = guard, model, device, length
        self.source: Any = None
        self.prefixes: Prefixes | None = None
        self.steps = self._moved_at = 0
        self.replays = Replays(model, device)
        self.cache: InPlaceCache | None = None

    def move_to(self, source: Any, prefixes: Prefixes | None = None) -> None:
        if source is not self.source:
            self.replays.drop()
            self.source, self.prefixes, self.cache, self._moved_at = source, prefixes, None, self.steps

    def size_for(self, rows: int) -> float:
        """Of a step for so many rows. On an accelerator there are few sizes, since each needs a graph of its own."""
        if self.device.type == "cpu":
            return rows
        is_too_late = self.replays.use_graphs and self.length.most - self.steps <= _STEPS_TO_REPAY_CAPTURE
        return math.inf if is_too_late else max(_LEAST_ROWS, 1 << (rows - 1).bit_length())

    def can_run_ahead(self, may_spoil_the_cache: bool) -> bool:
        """Whether there is another step, and it is likely to be a replay that can be taken back."""
        cache, capture = self.cache, self.replays.capture
        if not (cache and capture and capture.is_trusted and self.steps < self.length.most):
            return False
        return not capture.draws and (may_spoil_the_cache or not cache.recurrent)

    def replay(self, inputs: Inputs, attention_mask: Tensor | None) -> Any:
        """The model's output, or None if no graph is trusted with this step."""
        cache, capture = self.cache, self.replays.trusted_with(inputs)
        if not (cache and capture and cache.has_room()):
            return None
        # An eager step would overwrite the replay's keys and values, so the device need not wait for the comparison.
        # The CPU would gain nothing by that, and would crash on memory that has been freed.
        can_be_undone = not (cache.recurrent or capture.draws or self.device.type == "cpu")
        if not (can_be_undone or self._is_unchanged(cache, capture)):
            return None
        cache.prepare(attention_mask)
        output = capture.replay(inputs)
        if can_be_undone and not self._is_unchanged(cache, capture):
            return None
        cache.show(cache.length + 1)
        self._advance(cache, "replayed_steps")
        return output

    def run(self, inputs: Inputs, attention_mask: Tensor | None) -> Any:
        """The model's output from an eager step. Raises `Unavailable` if the step is left to stock."""
        if refusal := self.guard.why_not(self.model, self.source, inputs):
            raise Unavailable(refusal)
        self.replays.drop_if_outdated(inputs, self._has_room)
        cache = self._cache_with_room()
        cache.prepare(attention_mask)
        output = self.replays.run(partial(run_step, self.model, cache), inputs, cache, self._is_worth_capturing(cache))
        self._advance(cache, "eager_steps")
        return output

    def close(self, take_back_a_step: bool, drop_room: bool) -> None:
        self.replays.drop()
        cache, self.cache = self.cache, None
        if cache and take_back_a_step:
            cache.show(cache.length - 1)
            record.counters["generate"].subtract(replayed_steps=1, row_steps=cache.rows)
        if cache and drop_room:
            cache.drop_room()

    def _is_unchanged(self, cache: InPlaceCache, capture: Capture) -> bool:
        is_replaced = self.guard.why_not_the_code(self.model, self.source)
        return not is_replaced and cache.is_in_place() and capture.model.holds()

    def _has_room(self) -> bool:
        return bool(self.cache and self.cache.has_room() and self.cache.is_in_place())

    def _advance(self, cache: InPlaceCache, kind: str) -> None:
        cache.length += 1
        self.steps += 1
        record.counters["generate"].update({kind: 1, "row_steps": cache.rows})

    def _cache_with_room(self) -> InPlaceCache:
        if self.cache and self._has_room():
            return self.cache
        self.cache = None
        room = _LEAST_ROOM + self.steps // 2
        if self.steps < self.length.most:
            room = min(room, self.length.most - self.steps)
        try:
            self.cache = InPlaceCache(self.source, room, self.prefixes)
        except torch.OutOfMemoryError:
            raise Unavailable(
                Refusal("failed", "the device", "has too little free memory to preallocate the KV cache")
            ) from None
        return self.cache

    def _is_worth_capturing(self, cache: InPlaceCache) -> bool:
        left = min(self.length.most - self.steps, cache.capacity - cache.length)
        if not self.replays.use_graphs or left <= _STEPS_TO_REPAY_CAPTURE:
            return False
        if self.length.least - self.steps > _STEPS_TO_REPAY_CAPTURE:
            return self.steps > 0
        # On the CPU, each row that finishes ends a graph.
        return self.steps + 1 - (self._moved_at if self.device.type == "cpu" else 0) >= _STEPS_BEFORE_CAPTURE
