"""The steps of one call of `generate`: eager, captured, checked against each other, and then replayed.

Nothing outlives the call. So whatever changes between calls, the next graph is made from the model as it then is, and a
trainer has all its memory back after a rollout. The price is about two eager steps for each capture.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel._decode._baked import Snapshot, why_not_replayable
from accel._decode._cache import InPlaceCache, compact
from accel._decode._graph import GRAPHS, Graph, Inputs, alone
from accel._decode._step import Step, stepping
from accel._support._log import Unavailable, describe, note_fallback, raise_if_interruption, warn_once

_LEAST_ROOM = 256  # tokens
_STEPS_BEFORE_CAPTURE = 2  # many answers are a word long
_STEPS_TO_REPAY_CAPTURE = 8

totals: dict[str, Any] = defaultdict(int)  # for `status().decoding`


class Decoder:
    """Runs `model`, a text model, on the `layers` of its cache, for `most_steps` or so."""

    def __init__(self, model: Any, layers: Sequence[Any], most_steps: int, *, use_graphs: bool) -> None:
        self.model, self.layers, self.most_steps, self.steps = model, layers, most_steps, 0
        self.device: torch.device = layers[0].keys.device
        self.use_graphs = use_graphs and self.device.type in GRAPHS
        # transformers builds no mask where it is given one of four dimensions.
        self.no_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device)
        self.cache: InPlaceCache | None = None
        self.graph: Graph | None = None
        self.snapshot: Snapshot | None = None
        """Of the model that the graph was checked against. Until there is one, the graph is not trusted."""

    def replay(self, inputs: Inputs, attention_mask: Tensor | None) -> Any:
        """The model's output, or None if no graph is trusted with this step."""
        if not (self.cache and self.graph and self.snapshot and self.cache.has_room() and self.graph.takes(inputs)):
            return None
        self.cache.prepare(attention_mask)
        output = _replayed(self.graph, inputs)
        if not self.snapshot.holds():  # an eager step will overwrite what the replay has put in the cache
            self._go_on_eagerly("the model was changed in the middle of the call")
            return None
        self.cache.advance(1)
        self.steps += 1
        totals["replayed_steps"] += 1
        return output

    def run(self, inputs: Inputs, attention_mask: Tensor | None) -> Any:
        """The model's output from an eager step. Raises `Unavailable` if the step is left to stock."""
        if not (self.cache and self.cache.has_room()):
            self.graph = self.snapshot = self.cache = None
            self.cache = self._new_cache()
        self.cache.prepare(attention_mask)
        if self.graph and not self.snapshot and self.graph.takes(inputs):
            output = self._run_and_check(self.graph, inputs)
        else:
            self.graph = self.snapshot = None
            output = self._run(inputs)
            if self._is_worth_capturing(self.cache):
                self._capture(inputs)
        self.cache.advance(1)
        self.steps += 1
        totals["eager_steps"] += 1
        return output

    def close(self) -> None:
        self.graph = self.snapshot = self.cache = None
        compact(self.layers)

    def _new_cache(self) -> InPlaceCache:
        room = _LEAST_ROOM + self.steps // 2
        if self.steps < self.most_steps:
            room = min(room, self.most_steps - self.steps)
        try:
            return InPlaceCache(self.layers, room)
        except torch.OutOfMemoryError:
            raise Unavailable("there is no memory for room in the cache") from None

    def _run(self, inputs: Inputs) -> Any:
        assert self.cache
        step = Step(self.model.layers, self.cache)
        with stepping(step):
            output = self.model(**inputs, attention_mask=self.no_mask)
        if step.waiting:
            self.cache.advance(0)  # which takes back what stock's `update` has appended
            raise Unavailable("a layer did not call accel's attention")
        return output

    def _is_worth_capturing(self, cache: InPlaceCache) -> bool:
        left = min(self.most_steps - self.steps, cache.capacity - cache.length)
        return self.use_graphs and self.steps + 1 >= _STEPS_BEFORE_CAPTURE and left > _STEPS_TO_REPAY_CAPTURE

    def _capture(self, inputs: Inputs) -> None:
        """Comes right after an eager step of the same shapes, which has compiled and checked every kernel."""
        with alone(self.device) as is_alone:
            if not is_alone:
                note_fallback("decode_graph", self.device, "another call was generating on the device")
                return
            started = time.perf_counter()
            if reason := why_not_replayable(self.model):
                self._go_on_eagerly(reason)
                return
            try:
                self.graph = Graph(self._run, inputs, self.device)
            except Exception as error:
                raise_if_interruption(error)
                self._go_on_eagerly(f"the capture failed: {describe(error)}", warn=True)
                return
            totals["captures"] += 1
            totals["capture_seconds"] += time.perf_counter() - started

    def _run_and_check(self, graph: Graph, inputs: Inputs) -> Any:
        """Comes one token after the capture, so that a length or an input that was baked in shows."""
        api = getattr(torch, self.device.type)
        with alone(self.device) as is_alone:
            if not is_alone:
                self.graph = None
                return self._run(inputs)
            seed = api.get_rng_state(self.device)  # adapters drop out in a trainer's rollouts

            def from_the_seed() -> Any:
                api.set_rng_state(seed, self.device)
                return self._run(inputs)

            try:
                replayed = _replayed(graph, inputs)
            except Exception as error:
                raise_if_interruption(error)
                self._go_on_eagerly(f"the first replay failed: {describe(error)}", warn=True)
                return from_the_seed()
            output = from_the_seed()
            # The kernels are the same, so the results may differ only as much as two eager steps do.
            distance = _distance(replayed, output)
            if distance and not distance <= 2 * _distance(again := from_the_seed(), output):
                self._go_on_eagerly("the first replay disagreed with the eager step", warn=True)
                return again
        if reason := why_not_replayable(self.model):
            self._go_on_eagerly(reason)
        else:
            self.snapshot = Snapshot(self.model)
        return output

    def _go_on_eagerly(self, reason: str, *, warn: bool = False) -> None:
        self.use_graphs, self.graph, self.snapshot = False, None, None
        note_fallback("decode_graph", self.device, reason)
        if warn:
            warn_once(f"generate goes on without a graph on {self.device}, since {reason}", every_rank=True)


def _replayed(graph: Graph, inputs: Inputs) -> Any:
    graph.replay(inputs)
    output = copy.copy(graph.output)
    output.last_hidden_state = output.last_hidden_state.clone()
    return output


def _distance(first: Any, second: Any) -> float:
    return float((first.last_hidden_state.float() - second.last_hidden_state.float()).norm())
