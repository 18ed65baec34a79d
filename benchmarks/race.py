"""Measure the rivals of one case in turns, so that they share the machine's good and bad moments."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from accel._dispatch._accuracy import relative_error
from accel.benchmarks.result_file import Row
from accel.benchmarks.worker import Failed, Worker


@dataclass(frozen=True)
class Turn:
    seconds: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    note: str = ""
    answers: list[list[float]] = field(default_factory=list)
    """From a rival's first turn: samples of its results, to check against stock's."""


class Case(Protocol):
    """Small and picklable. A worker builds what it needs on the first turn, and again after a restart."""

    @property
    def suite(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> str: ...
    @property
    def rivals(self) -> list[str]: ...

    def warm_up(self, rival: str) -> Turn:
        """Build, compile and run once."""

    def turn(self, rival: str) -> Turn: ...


def sample(*results: Tensor) -> list[list[float]]:
    """A few thousand values from all over each tensor. The step is odd, so that it visits every column."""
    return [t.detach().flatten()[:: t.numel() // 4096 | 1].float().cpu().tolist() for t in results]


def race(case: Case, workers: Mapping[str, Worker], rounds: int, time_limit: float, tolerance: float) -> list[Row]:
    """`workers` has each rival's, stock's first. Each row may take `time_limit` seconds in all."""
    rows = {rival: Row(case.suite, case.name, case.size, rival) for rival in workers}
    readings: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    time_left = dict.fromkeys(workers, time_limit)

    def ask(rival: str, step: Callable[[str], Turn]) -> Turn:
        row = rows[rival]
        workers[rival].start()
        start = time.monotonic()
        try:
            turn: Turn = workers[rival].call(step, rival, seconds=time_left[rival])
        except (Failed, TimeoutError) as error:
            reason = str(error) or f"over the time limit of {time_limit:g} s"
            if row.seconds:
                row.note = f"stopped after {len(row.seconds)} of {rounds} rounds: {reason}"
            else:
                row.failure, row.metrics = reason, {}
            del time_left[rival]
            return Turn()
        took = time.monotonic() - start
        time_left[rival] -= took
        for name, value in turn.metrics.items():
            readings[rival, name].append(value)
            row.metrics[name] = statistics.median_low(readings[rival, name])
        row.note = turn.note or row.note
        if turn.seconds:
            row.seconds.append(float(f"{turn.seconds:.4g}"))
            if took > time_left[rival]:  # stopping now keeps the worker, and all that it has compiled
                del time_left[rival]
        return turn

    answers = {rival: ask(rival, case.warm_up).answers for rival in workers}
    expected = answers["stock"] or answers.get("stock-fp32")
    for rival in [rival for rival in time_left if answers[rival]]:
        if not expected:
            rows[rival].note = "unchecked, since stock could not run"
        elif not (error := _largest_error(answers[rival], expected)) <= tolerance:
            rows[rival].failure, rows[rival].metrics = f"wrong result: {error:.1e} from stock's", {}
            del time_left[rival]
    for round_ in range(rounds):
        order = list(time_left)
        for rival in order[::-1] if round_ % 2 else order:
            ask(rival, case.turn)
    return list(rows.values())


def _largest_error(answers: list[Any], expected: list[Any]) -> float:
    if list(map(len, answers)) != list(map(len, expected)):
        return torch.inf
    errors = [relative_error(torch.tensor(a), torch.tensor(b)) for a, b in zip(answers, expected, strict=True)]
    return float(torch.tensor(errors).max())  # which, unlike Python's, keeps a NaN
