"""The benchmark's cases, at tiny sizes. Nothing here asserts a speed."""

import pytest
import torch

from accel._models import tiny_model
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites import batching


def test_the_shares_of_a_plan_worked_by_hand(monkeypatch):
    monkeypatch.setattr(batching, "rates", lambda config: (0.5, 0))
    lengths, patches = torch.tensor([4096, 1024] * 8), torch.tensor([0, 2048] * 7 + [0, 6144])
    batches = [[index, index + 1] for index in range(0, 16, 2)]
    packed, padded = (batching._metrics(batches, lengths, patches, padded) for padded in (False, True))
    # In units of 1024 tokens: seven batches of 6 and one of 8, or when padded of 9 and 11.
    assert packed == pytest.approx({"waste": 1 - 50 / 64, "imbalance": 64 / 50 - 1})
    assert padded == pytest.approx({"waste": 1 - 50 / 74, "imbalance": 88 / 74 - 1})


def test_planning():
    case = batching.PlanningCase(5000)
    ours, stock = case.warm_up(ACCEL).metrics, case.warm_up(STOCK).metrics
    assert ours["waste"] < 0.03 < stock["waste"]
    assert ours["imbalance"] < 0.05 < stock["imbalance"]


def test_both_implementations_make_the_same_update():
    tiny = Subject.of("tiny", tiny_model.describe(), 64, torch.float32)
    case = batching.TrainingCase("training", tiny, torch.device("cpu"))
    stock, ours = case.warm_up(STOCK), case.warm_up(ACCEL)
    assert _largest_error(ours.answers, stock.answers) < 1e-4
    assert ours.metrics == stock.metrics
    assert case.turn(ACCEL).seconds


@pytest.mark.parametrize("implementation", [STOCK, ACCEL], ids=["padded", "packed"])
def test_the_batches_are_on_the_device(implementation):
    tiny = Subject.of("tiny", tiny_model.describe(), 64, torch.float32)
    batches, _ = batching._batches(batching.TrainingCase("training", tiny, torch.device("meta")), implementation)
    assert {batch["input_ids"].device.type for batch in batches} == {"meta"}
