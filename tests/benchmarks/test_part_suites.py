"""The loss, experts and batching suites in this process, and the counts of whole steps."""

import pytest
import torch

from accel._cli import new_parser
from accel._models import tiny_model
from accel._models._released import RELEASED
from accel._support._log import Unavailable
from accel.benchmarks.implementations.ours import ACCEL, ACCEL_FUSED
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import BenchmarkPlan
from accel.benchmarks.runner.implementation import implementation_named
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites import batching, counts, parts
from helpers import kernel_calls, on_demand

CPU = torch.device("cpu")


def tiny(model_type):
    return Subject.of("tiny", tiny_model.describe(model_type), 32, torch.float32)


def assert_agrees(case, name):
    implementation = implementation_named(name)
    stock = case.warm_up(STOCK).answers
    with kernel_calls("cpu") as calls:
        assert _largest_error(case.warm_up(implementation).answers, stock) < 1e-4
    assert bool(calls) == implementation.is_accel
    assert case.turn(implementation).seconds > 0


@pytest.mark.parametrize(
    ("index", "implementation"), [(0, "accel"), (1, "accel"), (2, "accel"), (0, "pytorch"), on_demand(0, "compiled")]
)
def test_the_loss(index, implementation):
    if implementation == "pytorch" and not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        pytest.skip("this release has none")
    assert_agrees(parts.LossCase(parts.LOSSES[index], tiny("qwen3_vl"), CPU), implementation)


@pytest.mark.parametrize("implementation", ["accel", "stock-eager"])
@pytest.mark.parametrize("name", ["forward + backward", "forward", "one token"])
def test_the_experts(name, implementation):
    description = tiny_model.describe("qwen3_vl_moe")
    description["text_config"]["mlp_only_layers"] = []
    assert_agrees(parts.ExpertsCase(name, Subject.of("tiny", description, 32, torch.float32), CPU), implementation)


def test_a_dense_model_has_no_experts_to_time():
    with pytest.raises(Unavailable, match="2B has no experts"):
        parts.EXPERTS.cases(BenchmarkPlan(new_parser().parse_args(["bench", "--device=cpu", "--model=2B"])))


def test_packing_wastes_little_and_keeps_ranks_level():
    metrics = batching.PlanningCase(20_000).warm_up(ACCEL).metrics
    assert metrics["waste"] < 0.03
    assert metrics["imbalance"] < 0.05


@pytest.mark.on_demand
@pytest.mark.parametrize(("model", "metric", "most"), [("8B", "peak_bytes", 27e9), ("30B-A3B", "bytes_moved", 150e9)])
def test_counts_of_a_whole_step(model, metric, most):
    subject = Subject.of(model, RELEASED[f"Qwen3-VL-{model}"], 4096, torch.bfloat16)
    metrics = counts.CountCase("training step", subject, CPU).turn(ACCEL_FUSED).metrics
    assert most / 2 < metrics[metric] <= most
    assert metrics["host_syncs"] <= 10
