"""Real trainers for a few steps on a small model. Each has a module here, with its `PACKAGE` and its `JOBS`."""

import contextlib
import functools
import importlib
import os
import pkgutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from accel._splicing._patching import is_installed
from accel._support._log import Unavailable
from accel.benchmarks.runner import BenchmarkPlan, Implementation, Suite, Turn, accel_at_work
from accel.benchmarks.runner.columns import ERROR, PEAK_MEMORY, TIMES, metric
from accel.benchmarks.runner.subject import OFFLINE, import_offline
from accel.benchmarks.suites.trainers._workload import SIZE, Job, Workload


def _cases(plan: BenchmarkPlan) -> list["TrainerCase"]:
    if plan.device.type != "cpu":
        raise Unavailable("the trainers suite runs only on a CPU. Pass --device cpu")
    names = [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    jobs = [job for module in modules if is_installed(module.PACKAGE) for job in module.JOBS.items()]
    if not jobs:
        raise Unavailable(
            f"the trainers suite needs one of {', '.join(each.PACKAGE for each in modules)}, and none is installed"
        )
    return [TrainerCase(name, job, SUITE.rounds_in(plan)) for name, job in jobs]


@dataclass(frozen=True)
class TrainerCase:
    """A trainer owns its loop. So the warm-up runs all the steps, and each turn hands over the time of one."""

    name: str
    job: Job
    rounds: int
    size = SIZE
    implementations = ("stock", "accel-fused", "accel-compact")

    def warm_up(self, implementation: Implementation) -> Turn:
        return _run(self, implementation)[0]

    def turn(self, implementation: Implementation) -> Turn:
        return Turn(_run(self, implementation)[1].pop(0))


@functools.cache
def _run(case: TrainerCase, implementation: Implementation) -> tuple[Turn, list[float]]:
    """Also the seconds of each step but the first."""
    torch.set_num_threads(1)
    implementation.patch_process("qwen3_vl")
    with tempfile.TemporaryDirectory(prefix="accel-") as folder, Path(folder, "log").open("w") as log:
        os.environ.update(OFFLINE, HF_DATASETS_CACHE=folder)
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log), accel_at_work(implementation) as turn:
            workload = Workload(Path(folder), steps=case.rounds + 1)
            figures = case.job(workload)
    turn.metrics |= workload.metrics | {"last_figure": figures[-1]}
    turn.answers = [[figure] for figure in figures]
    return turn, workload.seconds


SUITE = Suite(
    "trainers",
    "Time training steps in the trainers that are installed, such as TRL. This runs only on a CPU.",
    _cases,
    title="Trainer steps, measured in CPU time on one thread",
    columns={
        **TIMES,
        "peak process memory": PEAK_MEMORY,
        "last loss (GRPO: gradient norm)": metric("last_figure", "{:#.6g}".format),
        "difference": ERROR,
    },
    rounds=3,
    time_limit=600,
    worker_key=lambda case: case.name,  # each leaves state and memory behind
    import_ahead=import_offline,
)
