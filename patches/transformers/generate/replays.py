"""One kind of step within a call: eager, captured, checked against an eager one, and then replayed.

No graph outlives the call. So whatever changes between calls, the next one is made from the model as it then is, and a
trainer has the cache's memory back after a rollout. The price is about two eager steps for each capture.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from accel._internal import (
    Graph,
    alone,
    graphs_for,
    is_on,
    raise_if_interruption,
    record,
    refusal_in,
    synchronize,
    warn_once,
)
from accel.patches.transformers.generate.guards import why_not_replayable
from accel.patches.transformers.generate.screening import Screening
from accel.patches.transformers.snapshot import Snapshot
from accel.plugin import Refusal, Unavailable, note_refusal

_STEPS_BEFORE_CAPTURE = 3  # for `take`
_CHANGED = Refusal("replaced", "the model", "was changed during a call of generate")
_UNSTEADY = Refusal("unsupported", "the cache or the shape of an input", "changes from one decoding step to the next")
Inputs = dict[str, Any]
Run = Callable[[Inputs], Any]  # whose output has a `last_hidden_state`


class Buffers(Protocol):
    """What a step writes to."""

    states: list[Tensor]
    """Those that it reads first, so that to repeat it needs their earlier values."""
    prefixes: Any

    def repeating_the_step(self, earlier_states: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]: ...


@dataclass
class Capture:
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
        if output.hidden_states is not None:
            output.hidden_states = tuple(map(Tensor.clone, output.hidden_states))
        return output


class _CpuGenerator:
    """What `torch.cpu` lacks of a device's module."""

    get_rng_state = staticmethod(lambda device: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device: torch.set_rng_state(state))


class Replays:
    """Of a step of `model`."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.use_graphs = is_on("decode_graph") and graphs_for(device.type) is not None
        self.capture: Capture | None = None
        self.has_seen_a_change, self._steps = False, 0

    def trusted_with(self, inputs: Inputs) -> Capture | None:
        capture = self.capture
        return capture if capture and capture.is_trusted and capture.graph.takes(inputs) else None

    def drop_if_outdated(self, inputs: Inputs, has_room: Callable[[], bool]) -> None:
        """Before an eager step. `has_room` tells whether its buffers will be those of the capture."""
        if self.capture and not self.capture.model.holds():
            self.has_seen_a_change = True
            self._go_on_eagerly(_CHANGED)
        if self.capture and not (has_room() and self.capture.graph.takes(inputs)):
            if not self.capture.is_trusted:  # the next would fare no better, and each costs a step
                self._go_on_eagerly(_UNSTEADY)
            self.drop()

    def run(self, step: Run, inputs: Inputs, buffers: Buffers, is_worth_capturing: bool) -> Any:
        """An eager step, which also makes the graph or checks it."""
        if self.capture:
            return self._run_and_check(self.capture, step, inputs, buffers)
        output = step(inputs)
        if self.use_graphs and is_worth_capturing:
            self._capture(step, inputs, shares=bool(buffers.prefixes))
        return output

    def take(self, step: Run, inputs: Inputs, buffers: Buffers, may_change: bool, may_capture: bool = True) -> Any:
        """A step on the same buffers and shapes, replayed if it can be. The model is watched if it `may_change`."""
        capture = self.trusted_with(inputs)
        self._steps += 1
        if capture and (not may_change or capture.model.holds()):
            record.counters["generate"]["replayed_steps"] += 1
            return capture.replay(inputs)
        record.counters["generate"]["eager_steps"] += 1
        self.drop_if_outdated(inputs, lambda: True)
        return self.run(step, inputs, buffers, may_capture and self._steps >= _STEPS_BEFORE_CAPTURE)

    def _capture(self, step: Run, inputs: Inputs, shares: bool) -> None:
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
                    screening = Screening(self.model, snapshot, inputs, shares)
                    graph = Graph(step, inputs, self.device, screen=not screening.has_passed)
                    self.capture = Capture(graph, snapshot, screening)
                    totals = record.counters["generate"]
                    totals["captures"] += 1
                    totals["capture_seconds"] += time.perf_counter() - started

    def _run_and_check(self, capture: Capture, step: Run, inputs: Inputs, buffers: Buffers) -> Any:
        """Comes one token after the capture, so that a length or an input that was baked in shows."""
        api = _CpuGenerator if self.device.type == "cpu" else getattr(torch, self.device.type)
        with self._eagerly_after_a_failure("the first replay"):
            states = [each.clone() for each in buffers.states]
        seed = api.get_rng_state(self.device)
        output = step(inputs)
        draws = not torch.equal(seed, api.get_rng_state(self.device))

        def distance_of(again: Run) -> float:
            if draws:
                api.set_rng_state(seed, self.device)
            with buffers.repeating_the_step(states):
                return float((again(inputs).last_hidden_state.float() - output.last_hidden_state).norm())

        with alone(self.device, rewinds=draws) as company:
            if not self.capture or note_refusal("decode_graph", company, self.device):
                return output
            with self._eagerly_after_a_failure("the first replay"), contextlib.ExitStack() as stack:
                if draws:
                    stack.callback(api.set_rng_state, api.get_rng_state(self.device), self.device)
                distance = distance_of(capture.replay)
                # The kernels are the same, so the results may differ only as much as two eager steps do.
                if distance and not distance <= 2 * distance_of(step):
                    raise Unavailable(
                        Refusal(
                            "failed", "the first replay", "of the graph gave a different result from the eager step"
                        )
                    )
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
                warn_once(f"generate continues without a graph on {self.device}, since {refusal}", every_rank=True)

    def _go_on_eagerly(self, refusal: Refusal) -> None:
        self.drop()
        self.use_graphs = False
        note_refusal("decode_graph", refusal, self.device)

    def drop(self) -> None:
        if self.capture:
            synchronize(self.device)  # an NPU's graph does not wait for its last replay
            self.capture = None
