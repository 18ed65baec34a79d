"""The benchmark's cases, at tiny sizes. Nothing here asserts a speed."""

import pytest
import torch

from accel._models import tiny_model
from accel.benchmarks import batching_suite
from accel.benchmarks.race import _largest_error
from accel.benchmarks.subject import Subject


def test_the_shares_of_a_plan_worked_by_hand(monkeypatch):
    monkeypatch.setattr(batching_suite, "rates", lambda config: (0.5, 0))
    lengths, patches = torch.tensor([4096, 1024] * 8), torch.tensor([0, 2048] * 7 + [0, 6144])
    batches = [[index, index + 1] for index in range(0, 16, 2)]
    packed, padded = (batching_suite._metrics(batches, lengths, patches, padded) for padded in (False, True))
    # In units of 1024 tokens: seven batches of 6 and one of 8, or when padded of 9 and 11.
    assert packed == pytest.approx({"waste": 1 - 50 / 64, "imbalance": 64 / 50 - 1})
    assert padded == pytest.approx({"waste": 1 - 50 / 74, "imbalance": 88 / 74 - 1})


def test_planning():
    case = batching_suite.PlanningCase(5000)
    ours, stock = case.warm_up("accel").metrics, case.warm_up("stock").metrics
    assert ours["waste"] < 0.03 < stock["waste"]
    assert ours["imbalance"] < 0.05 < stock["imbalance"]


def test_both_contenders_make_the_same_update():
    (*_, case) = batching_suite.cases(
        [Subject.of("tiny", tiny_model.describe(), 64, torch.float32)], torch.device("cpu")
    )
    stock, ours = case.warm_up("stock"), case.warm_up("accel")
    assert _largest_error(ours.answers, stock.answers) < 1e-4
    assert ours.metrics == stock.metrics
    assert case.turn("accel").seconds
