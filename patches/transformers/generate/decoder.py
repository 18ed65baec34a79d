"""The steps of one call of `generate`: eager, captured, checked against each other, and then replayed.

No graph outlives the call. So whatever changes between calls, the next one is made from the model as it then is, and a
trainer has the cache's memory back after a rollout. The price is about two eager steps for each capture.
"""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._internal import (
    Graph,
    alone,
    entered,
    graphs_for,
    is_on,
    raise_if_interruption,
    record,
    refusal_in,
    synchronize,
    warn_once,
)
from accel.patches.transformers.generate.cache import InPlaceCache
from accel.patches.transformers.generate.guards import StepGuard, why_not_replayable
from accel.patches.transformers.generate.prompts import Prefixes
from accel.patches.transformers.generate.screening import Screening
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.snapshot import Snapshot
from accel.plugin import Refusal, Unavailable, note_refusal

_LEAST_ROOM = 256  # tokens
_STEPS_BEFORE_CAPTURE = 6  # many answers are a word long
_STEPS_TO_REPAY_CAPTURE = 8
_LEAST_ROWS = 8  # on an accelerator, where fewer take about as long, since all are bound by reading the weights
_CHANGED = Refusal("replaced", "the model", "was changed in the middle of the call")
_UNSTEADY = Refusal("unsupported", "the cache or the shape of an input", "changes from step to step")
Inputs = dict[str, Any]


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


@dataclass
class _Capture:
    graph: Graph
    model: Snapshot
    screening: Screening
    is_trusted: bool = False
    draws: bool = False
    """Whether it takes random numbers, as adapters with dropout do in a trainer's rollouts."""

    def replay(self, inputs: Inputs) -> Any:
        self.graph.replay(inputs)
        output = copy.copy(self.graph.output)
        output.last_hidden_state = output.last_hidden_state.clone()
        return output


class _CpuGenerator:
    """What `torch.cpu` lacks of a device's module."""

    get_rng_state = staticmethod(lambda device: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device: torch.set_rng_state(state))


class Decoder:
    """Runs `model`, a text model, on the cache that it is moved to."""

    def __init__(self, guard: StepGuard, model: Any, device: torch.device, length: Length) -> None:
        self.guard, self.model, self.device, self.length = guard, model, device, length
        self.source: Any = None
        self.prefixes: Prefixes | None = None
        self.steps = self._moved_at = 0
        self.use_graphs = is_on("decode_graph") and graphs_for(self.device.type) is not None
        # transformers builds no mask where it is given one of four dimensions.
        self.no_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device)
        self.cache: InPlaceCache | None = None
        self.capture: _Capture | None = None
        self.has_seen_a_change = False

    def move_to(self, source: Any, prefixes: Prefixes | None = None) -> None:
        if source is not self.source:
            self._drop_the_graph()
            self.source, self.prefixes, self.cache, self._moved_at = source, prefixes, None, self.steps

    def size_for(self, rows: int) -> float:
        """Of a step for so many rows. On an accelerator there are few sizes, since each needs a graph of its own."""
        if self.device.type == "cpu":
            return rows
        is_too_late = self.use_graphs and self.length.most - self.steps <= _STEPS_TO_REPAY_CAPTURE
        return math.inf if is_too_late else max(_LEAST_ROWS, 1 << (rows - 1).bit_length())

    def can_run_ahead(self, may_spoil_the_cache: bool) -> bool:
        """Whether there is another step, and it is likely to be a replay that can be taken back."""
        cache, capture = self.cache, self.capture
        if not (cache and capture and capture.is_trusted and self.steps < self.length.most):
            return False
        return not capture.draws and (may_spoil_the_cache or not cache.recurrent)

    def replay(self, inputs: Inputs, attention_mask: Tensor | None) -> Any:
        """The model's output, or None if no graph is trusted with this step."""
        cache, capture = self.cache, self.capture
        if not (cache and capture and capture.is_trusted and cache.has_room() and capture.graph.takes(inputs)):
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
        if self.capture and not self.capture.model.holds():
            self.has_seen_a_change = True
            self._go_on_eagerly(_CHANGED)
        if self.capture and not (self._has_room() and self.capture.graph.takes(inputs)):
            if not self.capture.is_trusted:  # the next would fare no better, and each costs a step
                self._go_on_eagerly(_UNSTEADY)
            self._drop_the_graph()
        cache = self._cache_with_room()
        cache.prepare(attention_mask)
        if self.capture:
            output = self._run_and_check(self.capture, cache, inputs)
        else:
            output = self._run(cache, inputs)
            if self._is_worth_capturing(cache):
                self._capture(cache, inputs)
        self._advance(cache, "eager_steps")
        return output

    def close(self, take_back_a_step: bool, drop_room: bool) -> None:
        self._drop_the_graph()
        cache, self.cache = self.cache, None
        if cache and take_back_a_step:
            cache.show(cache.length - 1)
            record.counters["generate"].subtract(replayed_steps=1, row_steps=cache.rows)
        if cache and drop_room:
            cache.drop_room()

    def _is_unchanged(self, cache: InPlaceCache, capture: _Capture) -> bool:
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
            raise Unavailable(Refusal("failed", "the device", "has no memory for room in the cache")) from None
        return self.cache

    def _run(self, cache: InPlaceCache, inputs: Inputs) -> Any:
        step = Step(self.model.layers, cache)
        with entered(step):
            output = self.model(**inputs, attention_mask=self.no_mask)
        if step.waiting and cache.recurrent:  # whose states have moved on, so that stock cannot take the step again
            raise RuntimeError("accel: a layer did not call accel's attention. Use patch_all(skip='generate')")
        if step.waiting:
            cache.show(cache.length)  # which takes back what stock's `update` has appended
            raise Unavailable(Refusal("replaced", "a layer", "did not call accel's attention"))
        return output

    def _is_worth_capturing(self, cache: InPlaceCache) -> bool:
        left = min(self.length.most - self.steps, cache.capacity - cache.length)
        if not self.use_graphs or left <= _STEPS_TO_REPAY_CAPTURE:
            return False
        if self.length.least - self.steps > _STEPS_TO_REPAY_CAPTURE:
            return self.steps > 0
        # On the CPU, each row that finishes ends a graph.
        return self.steps + 1 - (self._moved_at if self.device.type == "cpu" else 0) >= _STEPS_BEFORE_CAPTURE

    def _capture(self, cache: InPlaceCache, inputs: Inputs) -> None:
        """Comes right after an eager step of the same shapes, which has compiled and checked every kernel."""
        with alone(self.device) as company:
            started = time.perf_counter()
            if company:
                note_refusal("decode_graph", company, self.device)
            elif refusal := why_not_replayable(self.model):
                self._go_on_eagerly(refusal)
            else:
                with self._eagerly_after_a_failure("the capture"):
                    snapshot = Snapshot(self.model, self.device)
                    screening = Screening(self.model, snapshot, inputs, shares=bool(self.prefixes))
                    graph = Graph(partial(self._run, cache), inputs, self.device, screen=not screening.has_passed)
                    self.capture = _Capture(graph, snapshot, screening)
                    totals = record.counters["generate"]
                    totals["captures"] += 1
                    totals["capture_seconds"] += time.perf_counter() - started

    def _run_and_check(self, capture: _Capture, cache: InPlaceCache, inputs: Inputs) -> Any:
        """Comes one token after the capture, so that a length or an input that was baked in shows."""
        api = _CpuGenerator if self.device.type == "cpu" else getattr(torch, self.device.type)
        with self._eagerly_after_a_failure("the first replay"):
            states = [each.clone() for each in cache.states]
        seed = api.get_rng_state(self.device)
        output = self._run(cache, inputs)
        draws = not torch.equal(seed, api.get_rng_state(self.device))

        def distance_of(step: Callable[[Inputs], Any]) -> float:
            if draws:
                api.set_rng_state(seed, self.device)
            with cache.repeating_the_step(states):
                return float((step(inputs).last_hidden_state.float() - output.last_hidden_state).norm())

        with alone(self.device, rewinds=draws) as company:
            if not self.capture or note_refusal("decode_graph", company, self.device):
                return output
            with self._eagerly_after_a_failure("the first replay"), contextlib.ExitStack() as stack:
                if draws:
                    stack.callback(api.set_rng_state, api.get_rng_state(self.device), self.device)
                distance = distance_of(capture.replay)
                # The kernels are the same, so the results may differ only as much as two eager steps do.
                if distance and not distance <= 2 * distance_of(partial(self._run, cache)):
                    raise Unavailable(Refusal("failed", "the first replay", "disagreed with the eager step"))
                capture.is_trusted, capture.draws = True, draws
                capture.screening.passed()
        return output

    @contextlib.contextmanager
    def _eagerly_after_a_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            synchronize(self.device)  # raises if the device is lost, after which an NPU would drop launches silently
            self._go_on_eagerly(refusal := refusal_in(error, what))
            if self.device.type != "cpu" or refusal.cause == "failed":  # on the CPU, eager steps lose far less
                warn_once(f"generate goes on without a graph on {self.device}, since {refusal}", every_rank=True)

    def _go_on_eagerly(self, refusal: Refusal) -> None:
        self._drop_the_graph()
        self.use_graphs = False
        note_refusal("decode_graph", refusal, self.device)

    def _drop_the_graph(self) -> None:
        if self.capture:
            synchronize(self.device)  # an NPU's graph does not wait for its last replay
            self.capture = None
