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

import accel
from accel._splicing._patching import is_installed
from accel._support._log import Unavailable
from accel.benchmarks import subject
from accel.benchmarks.evidence import accel_at_work, compaction
from accel.benchmarks.race import Turn
from accel.benchmarks.trainers._workload import SIZE, Job, Workload

_OPTIONS = {"accel-fused": {"fused_loss": True}, "accel-compact": {"fused_loss": True, "compact": True}}
_ALONE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


def cases(device: torch.device, rounds: int) -> list["TrainerCase"]:
    if device.type != "cpu":
        raise Unavailable("the trainers suite takes CPU time: pass --device cpu")
    names = [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    jobs = [job for module in modules if is_installed(module.PACKAGE) for job in module.JOBS.items()]
    if not jobs:
        raise Unavailable(f"none of {', '.join(module.PACKAGE for module in modules)} is installed")
    return [TrainerCase(name, job, rounds) for name, job in jobs]


def import_transformers() -> None:
    os.environ.update(_ALONE)  # which the hub's client reads as it is imported
    subject.import_transformers()


@dataclass(frozen=True)
class TrainerCase:
    """A trainer owns its loop. So the warm-up runs all the steps, and each turn hands over the time of one."""

    name: str
    job: Job
    rounds: int
    suite = "trainers"
    size = SIZE

    @property
    def contenders(self) -> list[str]:
        return ["stock", *_OPTIONS]

    def warm_up(self, contender: str) -> Turn:
        return _run(self, contender)[0]

    def turn(self, contender: str) -> Turn:
        return Turn(_run(self, contender)[1].pop(0))


@functools.cache
def _run(case: TrainerCase, contender: str) -> tuple[Turn, list[float]]:
    """Also the seconds of each step but the first."""
    torch.set_num_threads(1)
    if contender in _OPTIONS:
        accel.patch_all(**_OPTIONS[contender])  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory(prefix="accel-") as folder, Path(folder, "log").open("w") as log:
        os.environ.update(_ALONE, HF_DATASETS_CACHE=folder)
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log), accel_at_work(contender) as evidence:
            workload = Workload(Path(folder), steps=case.rounds + 1)
            with compaction(contender, expected=False) as shares:
                figures = case.job(workload)
    metrics = workload.metrics | shares | {"last_figure": figures[-1]}
    return Turn(None, metrics, evidence.note, [[figure] for figure in figures]), workload.seconds
