"""What runs a suite and reports on it. These are the names that most suites need."""

from accel.benchmarks.runner.evidence import accel_at_work
from accel.benchmarks.runner.implementation import Implementation
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.suite import ModelCase, Suite
from accel.benchmarks.runner.turn import Turn, sample, timed

__all__ = ["BenchmarkPlan", "Implementation", "ModelCase", "Suite", "Turn", "accel_at_work", "sample", "timed"]
