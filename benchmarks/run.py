"""Turn the options into cases, and run them."""

import argparse
import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from accel import flops
from accel._api import _machine as machine
from accel._models._released import RELEASED, resized
from accel._splicing._patching import is_installed
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks import (
    batching_suite,
    compact_suite,
    count_suite,
    generate_suite,
    model_suite,
    op_suite,
    part_suites,
    peers,
    result_file,
    subject,
    trained_suite,
    trainers,
    vllm_suite,
)
from accel.benchmarks.profile import profile
from accel.benchmarks.race import Case, race
from accel.benchmarks.result_file import Results, Row
from accel.benchmarks.subject import Subject
from accel.benchmarks.worker import Failed, Worker

SUITES = [
    "ops",
    "models",
    "generate",
    "loss",
    "experts",
    "counts",
    "batching",
    "compact",
    "trained",
    "trainers",
    "vllm",
]
DEFAULT_SUITES = ["ops", "models"]
_ALL_TOKENS = [1, 16, 256, 4096, 32768]
_GENERATE_ROWS = [1, 8, 32]


@dataclass(frozen=True)
class _Defaults:
    model: str
    layers: int
    vocab_size: int | None
    tokens: int
    dtype: torch.dtype
    rounds: dict[str, int]
    prompt_lengths: list[int]  # this and the next are for the generate suite
    new_tokens: int
    compact_layers: int
    compact_lengths: tuple[int, int]  # of a prompt and an answer


_ON_AN_ACCELERATOR = _Defaults(
    model="Qwen3-VL-8B",
    layers=4,
    vocab_size=None,
    tokens=4096,
    dtype=torch.bfloat16,
    rounds={"ops": 15, "generate": 3, "batching": 3, "compact": 3, "vllm": 9},
    prompt_lengths=[1024, 4096],
    new_tokens=256,
    compact_layers=4,
    compact_lengths=(768, 200),
)
_ON_A_CPU = _Defaults(
    model="Qwen3-VL-2B",
    layers=1,
    vocab_size=8192,
    tokens=64,
    dtype=torch.float32,
    rounds={"ops": 7, "generate": 3, "batching": 2, "compact": 3, "trainers": 3, "vllm": 9},
    prompt_lengths=[32, 128],
    new_tokens=16,
    compact_layers=2,
    compact_lengths=(193, 32),
)
_USUAL_ROUNDS = 5
_IMPORT_SECONDS = 300
_UNTIMED = ("counts", "trained")
_SLOW_TO_START = ("generate", "compact", "trained", "trainers", "vllm")


class Plan:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, machine.choose_device(options.device)
        self.defaults = _ON_A_CPU if self.device.type == "cpu" else _ON_AN_ACCELERATOR
        self.dtype = machine.DTYPES.get(options.dtype, self.defaults.dtype)
        self.cases = {suite: self._cases(suite) for suite in SUITES if suite in (options.suites or DEFAULT_SUITES)}
        if words := options.cases:
            for cases in self.cases.values():
                cases[:] = [case for case in cases if any(word in case.name.lower() for word in words)]
            if not any(self.cases.values()):
                raise Unavailable(f"no case has {' or '.join(map(repr, words))} in its name")

    def _cases(self, suite: str) -> list[Case]:
        options = self.options
        if suite == "ops":
            names = list(RELEASED) if options.full and not options.model else [options.model or self.defaults.model]
            tokens = options.tokens or (_ALL_TOKENS if options.full else [1, 4096])
            return list(op_suite.cases(list(map(subject.describe, names)), tokens, self.device, self.dtype))
        if suite == "models":
            return [case for s in self.subjects() for case in model_suite.cases(s, self.device, self._peak())]
        if suite == "generate":
            rows, new_tokens = options.rows or _GENERATE_ROWS, options.new_tokens or self.defaults.new_tokens
            subjects = self.subjects(usual_lengths=self.defaults.prompt_lengths)
            return [case for s in subjects for case in generate_suite.cases(s, self.device, rows, new_tokens)]
        if suite == "loss":
            return [case for s in self.subjects() for case in part_suites.loss_cases(s, self.device)]
        if suite == "experts":
            subjects = self.subjects(usual="Qwen3-VL-30B-A3B")
            return [case for s in subjects for case in part_suites.experts_cases(s, self.device)]
        if suite == "trained":  # beside another suite, --model is that one's
            named = options.model if set(options.suites) == {suite} else None
            return list(trained_suite.cases(named or trained_suite.MODEL, self.device))
        if suite == "trainers":
            return list(trainers.cases(self.device, self.rounds(suite)))
        if suite == "batching":
            return batching_suite.cases(self.subjects(), self.device)
        if suite == "compact":
            prompt, answer = self.defaults.compact_lengths
            subjects = self.subjects(usual_lengths=[prompt], usual_layers=self.defaults.compact_layers)
            return [
                case for s in subjects for case in compact_suite.cases(s, options.new_tokens or answer, self.device)
            ]
        if suite == "vllm":
            if not is_installed("vllm"):
                raise Unavailable("vllm is not installed")
            return [case for s in self.subjects() for case in vllm_suite.cases(s, self.device)]
        return [case for s in self.subjects(counted=True) for case in count_suite.cases(s, self.device)]

    def subjects(
        self, counted: bool = False, usual: str = "", usual_lengths: Sequence[int] = (), usual_layers: int = 0
    ) -> list[Subject]:
        """A model that the user names is whole unless they cut it. Counts are an accelerator's, and cost no memory."""
        options, defaults = self.options, _ON_AN_ACCELERATOR if counted else self.defaults
        name = options.model or usual or defaults.model
        whole = subject.describe(name)
        layers, vocab_size = options.layers, options.vocab
        if not (options.model or counted):
            layers, vocab_size = layers or usual_layers or defaults.layers, vocab_size or defaults.vocab_size
        blocks = min(layers, whole["vision_config"]["depth"]) if layers else None
        description = resized(whole, layers=layers, blocks=blocks, vocab=vocab_size)
        label = next((known for known, released in RELEASED.items() if released is whole), Path(name).absolute().name)
        dtype = machine.DTYPES.get(options.dtype, defaults.dtype)
        # An image, its markers and some text need 16 tokens; shorter lengths are for the ops.
        lengths = dict.fromkeys(max(16, tokens) for tokens in options.tokens or usual_lengths or [defaults.tokens])
        return [Subject.of(label, description, tokens, dtype) for tokens in lengths]

    def rounds(self, suite: str) -> int:
        return 0 if suite in _UNTIMED else self.options.rounds or self.defaults.rounds.get(suite, _USUAL_ROUNDS)

    def time_limit(self, suite: str) -> float:
        return float(self.options.time_limit or (600 if suite in _SLOW_TO_START else 90))

    def _peak(self) -> float | None:
        if self.options.peak_tflops or self.dtype == torch.float32:  # the table is for half precision
            return self.options.peak_tflops  # type: ignore[no-any-return]
        try:
            return flops.peak_tflops(self.device)
        except ValueError:
            return None


def measure(plan: Plan, path: Path) -> Results:
    """The file is written after every case, so an interruption loses no finished one."""
    hardware = {"device": f"{plan.device.type}: {machine.device_name(plan.device)}", "host cores": str(os.cpu_count())}
    run = Results(plan.options.command_line, datetime.date.today().isoformat(), hardware, machine.versions())
    with require("tqdm").tqdm(total=sum(map(len, plan.cases.values())), unit="case", leave=False) as bar:
        result_file.save(run, path)
        for suite, cases in plan.cases.items():
            for group in _sharing_workers(suite, cases):
                with _workers(shared=suite == "ops") as worker_for:
                    for case in group:
                        bar.set_description(f"{suite}: {case.name}")
                        run.rows += _race(plan, case, worker_for)
                        result_file.save(run, path)
                        bar.update()
    run.complete = True
    result_file.save(run, path)
    return run


def _sharing_workers(suite: str, cases: list[Case]) -> list[list[Case]]:
    if suite == "ops":
        return [cases]
    if suite == "trainers":  # each leaves state and memory behind
        return [[case] for case in cases]
    # Models of two sizes would not fit in a worker together.
    return [[case for case in cases if case.size == size] for size in dict.fromkeys(case.size for case in cases)]


def _race(plan: Plan, case: Case, worker_for: Callable[[str], Worker]) -> list[Row]:
    counted = case.suite == "counts"
    wanted = {"stock", "copy", *(plan.options.baselines or case.contenders)}
    chosen = [contender for contender in case.contenders if contender in wanted]
    absent = {contender: peers.absence(contender, None if counted else plan.device.type) for contender in chosen}
    # A copy needs no process of its own.
    workers = {name: worker_for("stock" if name == "copy" else name) for name in chosen if not absent[name]}
    if case.suite in ("models", "generate", "loss", "experts", "compact", "trainers"):
        importer = (trainers if case.suite == "trainers" else subject).import_transformers
        with ThreadPoolExecutor() as pool:  # side by side, since importing takes longer than many a row
            pool.map(partial(_import_ahead, importer), set(workers.values()))
    rounds = plan.rounds(case.suite)
    # Loose enough for another order of rounding through a whole model, and far below what a fault gives.
    in_half_precision = 0.02 if case.suite == "ops" else 0.2
    tolerance = getattr(case, "tolerance", 1e-3 if plan.dtype == torch.float32 else in_half_precision)
    rows = {row.contender: row for row in race(case, workers, rounds, plan.time_limit(case.suite), tolerance)}
    if machine.is_stand_in(plan.device):
        for row in rows.values():
            row.forget_times()
    for contender, reason in absent.items():
        if reason:
            rows[contender] = Row(case.suite, case.name, case.size, contender, failure=reason)
    return [rows[contender] for contender in chosen]


def _import_ahead(importer: Callable[[], None], worker: Worker) -> None:
    with contextlib.suppress(Failed, TimeoutError):  # the row will say why
        worker.call(importer, seconds=_IMPORT_SECONDS)


@contextlib.contextmanager
def _workers(shared: bool) -> Iterator[Callable[[str], Worker]]:
    workers: dict[str, Worker] = {}
    try:
        yield lambda contender: workers.setdefault("" if shared else contender, Worker())
    finally:
        for worker in workers.values():
            worker.stop()


def profiles(plan: Plan, folder: Path) -> Iterator[tuple[str, bool]]:
    """Each summary, or the reason for its absence, and whether it succeeded."""
    if machine.is_stand_in(plan.device):
        raise Unavailable(f"{plan.device} is a stand-in, so it has no times to profile")
    for model in plan.subjects():
        yield f"{model.size}, on {machine.device_name(plan.device)}", True
        for contender in plan.options.baselines or ["stock", "accel"]:
            with _workers(shared=True) as worker_for:
                for case in model_suite.cases(model, plan.device, None):
                    try:
                        if reason := peers.absence(contender, plan.device.type):
                            raise Failed(reason)
                        arguments = case, contender, folder / str(model.tokens)
                        yield worker_for(contender).call(profile, *arguments, seconds=plan.time_limit("models")), True
                    except (Failed, TimeoutError) as error:
                        yield f"{case.name}, {contender}: {str(error) or 'over the time limit'}", False
