"""A job with a model: one run that is counted and checked, and timed runs. Each starts with nothing kept."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch

import accel
from accel.benchmarks.runner import Implementation, ModelCase, Turn, accel_at_work, timed
from accel.benchmarks.suites.jobs.counting import counting
from accel.benchmarks.suites.jobs.inputs import Pictures

IMPLEMENTATIONS = ("stock", "accel", "accel-reuse", "accel-uint8", "accel-reuse-uint8")


class Job(NamedTuple):
    model: Any
    run: Callable[[], object]
    outcome: Callable[[], Turn]
    """After the run: its answers, and any counts of its own."""


@contextlib.contextmanager
def nothing_kept() -> Iterator[None]:
    """Afterwards too, since the next implementation needs the memory."""
    accel.reuse.clear()
    try:
        yield
    finally:
        accel.reuse.clear()


@dataclass(frozen=True)
class JobCase(ModelCase):
    pictures: Pictures
    new_tokens: int
    rounds: int
    """With 0, the run that is counted is also the one that is timed."""
    implementations: tuple[str, ...] = IMPLEMENTATIONS
    only_generates: ClassVar[bool] = True

    @property
    def is_exact(self) -> bool:
        """Whether the tokens have to be stock's. In half precision or TF32, rounding decides between close ones."""
        return self.device.type == "cpu" and self.subject.dtype == torch.float32

    @property
    def tolerance(self) -> float:
        return 1e-4 if self.is_exact else 0.2

    def set_up(self, implementation: Implementation, checked: bool = False) -> contextlib.AbstractContextManager[Job]:
        """All that is not timed. Only a job that is `checked` needs an outcome."""
        raise NotImplementedError

    def shortened(self) -> "JobCase":
        """A job that calls the same kernels at little cost."""
        small = replace(self.pictures, count=min(self.pictures.count, 2), width=64, height=64)
        return replace(self, pictures=small)

    def warm_up(self, implementation: Implementation) -> Turn:
        accel.reset_status()  # or a fallback that an earlier case had would not be noted
        with accel_at_work(implementation, generating=self.only_generates) as evidence:
            if not self.rounds:
                self.shortened().turn(implementation)
            with self.set_up(implementation, checked=True) as job, nothing_kept(), counting(job.model) as counts:
                seconds, _ = timed(job.run, self.device)
        result = job.outcome()
        if not self.only_generates:  # the passes for log-probs would count too
            del counts["tokens_prefilled"]
        return Turn(None if self.rounds else seconds, counts | result.metrics, evidence.note, result.answers)

    def turn(self, implementation: Implementation) -> Turn:
        with self.set_up(implementation) as job, nothing_kept():
            return Turn(timed(job.run, self.device)[0])
