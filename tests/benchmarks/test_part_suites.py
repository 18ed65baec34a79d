"""The loss, experts and batching suites in this process, and the counts of whole steps."""

import pytest
import torch

from accel._models import tiny_model
from accel._models._released import RELEASED
from accel._support._log import Unavailable
from accel.benchmarks import batching_suite, count_suite, part_suites
from accel.benchmarks.race import _largest_error
from accel.benchmarks.subject import Subject
from helpers import kernel_calls, on_demand

CPU = torch.device("cpu")


def tiny(model_type):
    return Subject.of("tiny", tiny_model.describe(model_type), 32, torch.float32)


def assert_agrees(case, contender):
    stock = case.warm_up("stock").answers
    with kernel_calls("cpu") as calls:
        assert _largest_error(case.warm_up(contender).answers, stock) < 1e-4
    assert bool(calls) == (contender == "accel")
    assert case.turn(contender).seconds > 0


@pytest.mark.parametrize(
    ("index", "contender"), [(0, "accel"), (1, "accel"), (2, "accel"), (0, "pytorch"), on_demand(0, "compiled")]
)
def test_the_loss(index, contender):
    if contender == "pytorch" and not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        pytest.skip("this release has none")
    assert_agrees(part_suites.loss_cases(tiny("qwen3_vl"), CPU)[index], contender)


@pytest.mark.parametrize("contender", ["accel", "stock-eager"])
@pytest.mark.parametrize("index", range(3))
def test_the_experts(index, contender):
    part_suites._block.cache_clear()  # building one is what patches
    part_suites._current.clear()
    description = tiny_model.describe("qwen3_vl_moe")
    description["text_config"]["mlp_only_layers"] = []
    assert_agrees(part_suites.experts_cases(Subject.of("tiny", description, 32, torch.float32), CPU)[index], contender)


def test_a_dense_model_has_no_experts_to_time():
    with pytest.raises(Unavailable, match="tiny has no experts"):
        part_suites.experts_cases(tiny("qwen3_vl"), CPU)


def test_packing_wastes_little_and_keeps_ranks_level():
    metrics = batching_suite.PlanningCase(20_000).warm_up("accel").metrics
    assert metrics["waste"] < 0.03
    assert metrics["imbalance"] < 0.05


@pytest.mark.on_demand
@pytest.mark.parametrize(("model", "metric", "most"), [("8B", "peak_bytes", 27e9), ("30B-A3B", "bytes_moved", 150e9)])
def test_counts_of_a_whole_step(model, metric, most):
    subject = Subject.of(model, RELEASED[f"Qwen3-VL-{model}"], 4096, torch.bfloat16)
    metrics = count_suite.CountCase("training step", subject, CPU).turn("accel-fused").metrics
    assert most / 2 < metrics[metric] <= most
    assert metrics["host_syncs"] <= 10
