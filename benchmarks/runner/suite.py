"""The record of a suite, and what the runner asks of its cases."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from accel.benchmarks.runner.columns import TIMES, Columns
from accel.benchmarks.runner.implementation import Implementation, records_in
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.resident_model import ResidentModel, kept
from accel.benchmarks.runner.subject import Subject, import_transformers
from accel.benchmarks.runner.turn import Turn


class Case(Protocol):
    """Small and picklable. A worker builds what it needs on the first turn, and again after a restart."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> str: ...
    @property
    def implementations(self) -> Sequence[str]: ...

    def warm_up(self, implementation: Implementation) -> Turn:
        """Build, compile and run once."""

    def turn(self, implementation: Implementation) -> Turn: ...


@dataclass(frozen=True)
class ModelCase:
    """The base of a case that runs a model, or a part of one."""

    name: str
    subject: Subject
    device: torch.device

    @property
    def size(self) -> str:
        return self.subject.size

    def resident(self, implementation: Implementation, **options: Hashable) -> ResidentModel:
        """Cases share a model unless their options differ."""
        return kept(ResidentModel, self.subject, implementation, self.device, **options)


@dataclass(frozen=True)
class Suite:
    name: str
    help: str
    cases: Callable[[BenchmarkPlan], Iterable[Case]]
    title: str  # of its tables
    columns: Columns = field(default_factory=TIMES.copy)
    optional_columns: Columns = field(default_factory=dict)  # a table has those in which it has a figure
    legend: Mapping[str, str] = field(default_factory=dict)  # by heading: what the column means
    in_one_table: bool = False  # otherwise each size has its own, since a model's size is too long for a column
    counts: Mapping[str, str] = field(default_factory=dict)  # if it only counts: the metrics to chart, and their labels
    order: int = 100
    is_default: bool = False
    rounds: int = 5  # 0 if it times nothing, so that the warm-up is the only turn; a case's own `rounds` come first
    rounds_on_a_cpu: int | None = None
    time_limit: float = 90  # seconds for each row
    # Loose enough for another order of rounding through a whole model, and far below what a fault gives.
    tolerance_in_half_precision: float = 0.2  # a case's own `tolerance` comes first
    # Cases of one key share their workers. Models of two sizes would not fit in a worker together.
    worker_key: Callable[[Case], Hashable] = lambda case: case.size
    in_one_process: bool = False  # otherwise each implementation has its own, since patches are global
    import_ahead: Callable[[], None] | None = import_transformers  # in all workers, outside the time limit
    traced_step: Callable[[Any, Implementation], Any] | None = None  # for --profile: a context that yields the step

    def rounds_in(self, plan: BenchmarkPlan) -> int:
        usual = plan.by_device(cpu=self.rounds_on_a_cpu or self.rounds, accelerator=self.rounds)
        return (plan.options.rounds or usual) if usual else 0


def all_suites() -> dict[str, Suite]:
    return records_in("accel.benchmarks.suites", Suite)


def suite_named(name: str) -> Suite:
    """A result file may have one that this version lacks."""
    return all_suites().get(name) or Suite(name, "", lambda plan: [], title=name)
