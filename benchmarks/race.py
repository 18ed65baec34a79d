"""Measure the contenders of one case in turns, so that they share the machine's good and bad moments."""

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
    """From a contender's first turn: samples of its results, to check against stock's."""


class Case(Protocol):
    """Small and picklable. A worker builds what it needs on the first turn, and again after a restart."""

    @property
    def suite(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> str: ...
    @property
    def contenders(self) -> list[str]: ...

    def warm_up(self, contender: str) -> Turn:
        """Build, compile and run once."""

    def turn(self, contender: str) -> Turn: ...


def sample(*results: Tensor) -> list[list[float]]:
    """A few thousand values from all over each tensor."""
    samples = []
    for result in results:
        stride = result.numel() // 4096 | 1  # odd, so that it reaches every column
        samples.append(result.detach().flatten()[::stride].float().cpu().tolist())
    return samples


def race(case: Case, workers: Mapping[str, Worker], rounds: int, time_limit: float, tolerance: float) -> list[Row]:
    """`workers` has each contender's, stock's first. Each row may take `time_limit` seconds in all."""
    rows = {contender: Row(case.suite, case.name, case.size, contender) for contender in workers}
    readings: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    time_left = dict.fromkeys(workers, time_limit)

    def ask(contender: str, step: Callable[[str], Turn]) -> Turn:
        row = rows[contender]
        workers[contender].start()
        start = time.monotonic()
        try:
            turn: Turn = workers[contender].call(step, contender, seconds=time_left[contender])
        except (Failed, TimeoutError) as error:
            reason = str(error) or f"over the time limit of {time_limit:g} s"
            if row.seconds:
                row.note = f"stopped after {len(row.seconds)} of {rounds} rounds: {reason}"
            else:
                row.failure, row.metrics = reason, {}
            del time_left[contender]
            return Turn()
        took = time.monotonic() - start
        time_left[contender] -= took
        for name, value in turn.metrics.items():
            readings[contender, name].append(value)
            row.metrics[name] = statistics.median_low(readings[contender, name])
        row.note = turn.note or row.note
        if turn.seconds:
            row.seconds.append(float(f"{turn.seconds:.4g}"))
            if took > time_left[contender]:  # stopping now keeps the worker, and all that it has compiled
                del time_left[contender]
        return turn

    answers = {contender: ask(contender, case.warm_up).answers for contender in workers}
    expected = answers["stock"] or answers.get("stock-fp32") or answers.get("stock-no-cudnn")
    answered = [contender for contender in time_left if answers[contender]]
    for contender in answered:
        if not expected:
            rows[contender].note = "unchecked, since stock could not run"
        elif not (error := _largest_error(answers[contender], expected)) <= tolerance:
            rows[contender].failure, rows[contender].metrics = f"wrong result: {error:.1e} from stock's", {}
            del time_left[contender]
        elif answers[contender] is not expected:
            rows[contender].metrics["error"] = float(f"{error:.2g}")
    for round_ in range(rounds):
        order = list(time_left)
        for contender in order[::-1] if round_ % 2 else order:
            ask(contender, case.turn)
    return list(rows.values())


def _largest_error(answers: list[Any], expected: list[Any]) -> float:
    if list(map(len, answers)) != list(map(len, expected)):
        return torch.inf
    errors = [relative_error(torch.tensor(a), torch.tensor(b)) for a, b in zip(answers, expected, strict=True)]
    return float(torch.tensor(errors).max())  # which, unlike Python's, keeps a NaN
