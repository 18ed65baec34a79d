"""Run the cases of some suites, and keep their results."""

import collections
import contextlib
import datetime
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel._api import _machine as machine
from accel._dispatch._accuracy import relative_error
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.runner import result_file
from accel.benchmarks.runner.implementation import Implementation, all_implementations
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.result_file import STOCK, Results, Row
from accel.benchmarks.runner.suite import Case, Suite
from accel.benchmarks.runner.turn import Turn
from accel.benchmarks.runner.worker import Failed, Worker

Groups = list[tuple[Suite, list[Case]]]  # of cases that share their workers
_IMPORT_SECONDS = 300


def groups_of(suites: Sequence[Suite], plan: BenchmarkPlan) -> Groups:
    """The cases that the plan asks for."""
    words = plan.options.cases
    groups: dict[Hashable, tuple[Suite, list[Case]]] = {}
    for suite in suites:
        for case in suite.cases(plan):
            if not words or any(word in case.name.lower() for word in words):
                _, cases = groups.setdefault((suite.name, suite.worker_key(case)), (suite, []))
                cases.append(case)
    if words and not groups:
        raise Unavailable(f"no case has {' or '.join(map(repr, words))} in its name")
    return list(groups.values())


def implementations_of(suite: Suite, case: Case) -> list[Implementation]:
    """Those that the case lists, and those that join it."""
    listed = [all_implementations()[name] for name in case.implementations]
    return [each for each in all_implementations().values() if each in listed or each.joins(suite.name, case)]


def measure(plan: BenchmarkPlan, groups: Groups, path: Path) -> Results:
    """The file is written after every case, so an interruption loses no finished one."""
    hardware = {"device": f"{plan.device.type}: {machine.device_name(plan.device)}", "host cores": str(os.cpu_count())}
    run = Results(plan.options.command_line, datetime.date.today().isoformat(), hardware, machine.versions())
    with require("tqdm").tqdm(total=sum(len(cases) for _, cases in groups), unit="case", leave=False) as bar:
        result_file.save(run, path)
        for suite, cases in groups:
            with workers_of(suite) as worker_for:
                for case in cases:
                    bar.set_description(f"{suite.name}: {case.name}")
                    run.rows += _rows_of(plan, suite, case, worker_for)
                    result_file.save(run, path)
                    bar.update()
    run.complete = True
    result_file.save(run, path)
    return run


def _rows_of(
    plan: BenchmarkPlan, suite: Suite, case: Case, worker_for: Callable[[Implementation], Worker]
) -> list[Row]:
    wanted = [STOCK, *(plan.options.baselines or all_implementations())]
    rows: dict[Implementation, Row] = {}
    for implementation in implementations_of(suite, case):
        if implementation.name in wanted or implementation.is_yardstick:
            absence = implementation.why_absent(None if suite.counts else plan.device.type)
            rows[implementation] = Row(suite.name, case.name, case.size, implementation.name, failure=absence or "")
    workers = {implementation: worker_for(implementation) for implementation, row in rows.items() if not row.failure}
    if suite.import_ahead:
        with ThreadPoolExecutor() as pool:  # side by side, since importing takes longer than many a row
            pool.map(partial(_import_ahead, suite.import_ahead), set(workers.values()))
    tolerance = getattr(case, "tolerance", 1e-3 if plan.dtype == torch.float32 else suite.tolerance_in_half_precision)
    rounds = getattr(case, "rounds", suite.rounds_in(plan))
    race(case, rows, workers, rounds, plan.options.time_limit or suite.time_limit, tolerance)
    if machine.is_stand_in(plan.device):
        for row in rows.values():
            row.forget_times()
    return list(rows.values())


def _import_ahead(importer: Callable[[], None], worker: Worker) -> None:
    with contextlib.suppress(Failed, TimeoutError):  # the row will say why
        worker.call(importer, seconds=_IMPORT_SECONDS)


@contextlib.contextmanager
def workers_of(suite: Suite) -> Iterator[Callable[[Implementation], Worker]]:
    workers: dict[str, Worker] = {}
    try:
        yield lambda it: workers.setdefault(STOCK if suite.in_one_process or it.is_yardstick else it.name, Worker())
    finally:
        for worker in workers.values():
            worker.stop()


def race(
    case: Case,
    rows: Mapping[Implementation, Row],
    workers: Mapping[Implementation, Worker],
    rounds: int,
    time_limit: float,
    tolerance: float,
) -> None:
    """The implementations take turns, so that they share the machine's good and bad moments.

    Fills the row of each that has a worker. Each may take `time_limit` seconds in all.
    """
    readings: dict[tuple[Implementation, str], list[float]] = collections.defaultdict(list)
    time_left = dict.fromkeys(workers, time_limit)

    def ask(implementation: Implementation, first: bool = False) -> Turn:
        row = rows[implementation]
        worker = workers[implementation]
        worker.start()
        start = time.monotonic()
        try:
            turn: Turn = worker.call(_take_turn, case, implementation, first, seconds=time_left[implementation])
        except (Failed, TimeoutError) as error:
            reason = str(error) or f"the time limit of {time_limit:g} s ran out (--time-limit raises it)"
            if row.seconds:
                row.note = f"it stopped after {len(row.seconds)} of {rounds} rounds: {reason}"
            else:
                row.failure, row.metrics = reason, {}
            del time_left[implementation]
            return Turn()
        took = time.monotonic() - start
        time_left[implementation] -= took
        for name, value in turn.metrics.items():
            readings[implementation, name].append(value)
            row.metrics[name] = statistics.median_low(readings[implementation, name])
        row.note = turn.note or row.note
        if turn.seconds:
            row.seconds.append(float(f"{turn.seconds:.4g}"))
            if took > time_left[implementation]:  # stopping now keeps the worker, and all that it has compiled
                del time_left[implementation]
        return turn

    answers = {implementation: ask(implementation, first=True).answers for implementation in workers}
    expected = next((answers[each] for each in workers if each.is_reference and answers[each]), None)
    answered = [implementation for implementation in workers if answers[implementation]]
    for implementation in answered:
        if not expected:
            rows[implementation].note = "its results were not checked, since stock could not run"
        elif not (error := _largest_error(answers[implementation], expected)) <= tolerance:
            rows[implementation].failure = f"wrong result: it differs from stock by {error:.1e}"
            rows[implementation].metrics = {}
            rows[implementation].seconds = []  # of a warm-up that was timed
            time_left.pop(implementation, None)
        elif answers[implementation] is not expected:
            rows[implementation].metrics["error"] = float(f"{error:.2g}")
    for round_ in range(rounds):
        order = list(time_left)
        for implementation in order[::-1] if round_ % 2 else order:
            ask(implementation)


def _take_turn(case: Case, implementation: Implementation, first: bool) -> Turn:
    if its_own := implementation.warm_up if first else implementation.turn:
        return its_own(case)
    return case.warm_up(implementation) if first else case.turn(implementation)


def _largest_error(answers: list[Any], expected: list[Any]) -> float:
    if list(map(len, answers)) != list(map(len, expected)):
        return torch.inf
    errors = [relative_error(torch.tensor(a), torch.tensor(b)) for a, b in zip(answers, expected, strict=True)]
    return float(torch.tensor(errors).max())  # which, unlike Python's, keeps a NaN
