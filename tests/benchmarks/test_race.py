from accel.benchmarks.runner.result_file import Row
from accel.benchmarks.runner.run import race
from accel.benchmarks.runner.worker import Worker
from scripted_case import Scripted, ScriptedCase


def run(*names, rounds=3, time_limit=60):
    implementations = [Scripted("stock", is_reference=True), *map(Scripted, names)]
    rows = {each: Row("a suite", "scripted", "small", each.name) for each in implementations}
    worker = Worker()
    try:
        race(ScriptedCase(), rows, dict.fromkeys(rows, worker), rounds, time_limit, tolerance=1e-3)
    finally:
        worker.stop()
    return {row.implementation: row for row in rows.values()}


def test_implementations_take_turns_and_those_that_fail_cost_no_other_result():
    rows = run("killed", "greedy", "broken", "wrong", "nan", "short", "accel")
    assert (rows["stock"].seconds, rows["accel"].seconds) == ([1, 4, 5], [2, 3, 6])
    assert rows["accel"].metrics == {"turn": 3, "error": 0}
    assert {implementation: row.failure for implementation, row in rows.items() if not row.seconds} == {
        "killed": "its process was killed, probably for lack of memory",
        "greedy": "out of memory",
        "broken": "ImportError: no such kernel",
        "wrong": "wrong result: it differs from stock by 1.0e-02",
        "nan": "wrong result: it differs from stock by nan",
        "short": "wrong result: it differs from stock by inf",
    }


def test_a_row_ends_at_its_time_limit_and_keeps_its_finished_rounds():
    rows = run("stuck", "fading", time_limit=3)
    assert rows["stuck"].failure == "the time limit of 3 s ran out (--time-limit raises it)"
    assert rows["fading"].seconds == [2]
    assert rows["fading"].note == "it stopped after 1 of 3 rounds: RuntimeError: worn out"
    assert len(rows["stock"].seconds) == 3
