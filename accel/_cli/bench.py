"""Benchmark accel against transformers, torch.compile and other libraries."""

import argparse
import datetime
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel._api import _machine as machine
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel._support._text import printable
from accel.benchmarks.runner import BenchmarkPlan, Suite, report, result_file
from accel.benchmarks.runner.compare import compare
from accel.benchmarks.runner.implementation import all_implementations, implementation_named
from accel.benchmarks.runner.profile import profile
from accel.benchmarks.runner.run import groups_of, measure
from accel.benchmarks.runner.suite import all_suites

DESCRIPTION = """Benchmark accel on this device against stock (the code that runs without accel), torch.compile, and
other libraries that are installed, such as Liger-Kernel, vLLM and llama.cpp.

A suite is a set of cases. In each case, every implementation is first checked against stock's results, and then timed.
Models have random weights unless a suite says otherwise. The command prints tables, and saves them as a JSON file and
as a Markdown report with charts.

It exits with status 1 if accel gives a wrong result. It needs the packages of accel's `bench` extra."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = all_suites().values()
    listed = [textwrap.fill(f"  {suite.name}: {suite.help}", 78, subsequent_indent="      ") for suite in suites]
    parser.epilog = "\n".join(["suites:", *listed])
    defaults = " and ".join(suite.name for suite in suites if suite.is_default)
    add(
        "suites",
        nargs="*",
        type=_one_of(list(all_suites())),
        metavar="SUITE",
        help=f"Run these suites, which are described below (default: {defaults}).",
    )
    _add_sizes(parser.add_argument_group("the model and its inputs").add_argument)
    _add_measuring(parser.add_argument_group("what is measured").add_argument)
    instead = parser.add_argument_group("instead of benchmarking").add_mutually_exclusive_group().add_argument
    instead(
        "--profile",
        action="store_true",
        help="Trace the steps of the models suite with the profiler, and show where the time goes (default: off).",
    )
    instead(
        "--report",
        type=Path,
        metavar="FILE",
        help="Print the tables of a saved result file, and write its Markdown report beside it (default: off).",
    )
    instead(
        "--compare",
        type=Path,
        nargs=2,
        metavar=("OLD", "NEW"),
        help="List what got worse between two result files. The exit status is 1 if anything did (default: off).",
    )


def _add_sizes(add: Callable[..., Any]) -> None:
    add(
        "--model",
        help="Use the sizes of this model, with random weights. Give a name such as 8B, a checkpoint folder or a "
        "config.json. Only the trained suite, when it is the only one named, loads the weights "
        "(default: in most suites, a cut-down 2B on a CPU and a cut-down 8B on a GPU or NPU).",
    )
    add(
        "--layers",
        type=_at_least(1),
        metavar="N",
        help="Keep only N text layers and N vision blocks "
        "(default: all with --model; otherwise, in most suites, 1 on a CPU and 4 on a GPU or NPU).",
    )
    add(
        "--vocab",
        type=_at_least(16),
        metavar="N",
        help="Cut the vocabulary to N tokens (default: all of it, or in most suites 8192 on a CPU without --model).",
    )
    add(
        "--tokens",
        type=_list_of(_at_least(1)),
        metavar="N,N",
        help="Use these sequence lengths. In the jobs suite, this limits the tokens of an image instead "
        "(default: each suite has its own; the models suite uses 64 on a CPU and 4096 on a GPU or NPU).",
    )
    add(
        "--rows",
        type=_list_of(_at_least(1)),
        metavar="N,N",
        help="Use these batch sizes in the generate suite (default: 1,8,32).",
    )
    add(
        "--new-tokens",
        type=_at_least(2),
        metavar="N",
        help="Make each answer N tokens long in the generate, compact and jobs suites "
        "(default: each suite has its own; most cases of generate use 16 on a CPU and 256 on a GPU or NPU).",
    )
    add(
        "--dtype",
        type=str.lower,
        choices=machine.DTYPES,
        help="Run in this dtype (default: fp32 when timing a CPU, and bf16 otherwise).",
    )
    add(
        "--full",
        action="store_true",
        help="Run the ops suite at the sizes of every released Qwen3-VL model, and at 1 to 32768 tokens "
        "(default: one model, at 1 and 4096 tokens).",
    )


def _add_measuring(add: Callable[..., Any]) -> None:
    limits = {suite.name: suite.time_limit for suite in all_suites().values() if suite.time_limit != Suite.time_limit}
    longer = ", ".join(f"{seconds:g} in {name}" for name, seconds in limits.items())
    baselines = [name for name, implementation in all_implementations().items() if not implementation.is_yardstick]
    add(
        "--device",
        help="Run on this device, such as cpu, cuda:1 or npu (default: the first GPU or NPU, or else the CPU).",
    )
    add(
        "--baselines",
        type=_list_of(_one_of(baselines)),
        metavar="A,B",
        help=f"Run only stock and these implementations. Choose from {', '.join(baselines[1:])} "
        "(default: all that apply to a case).",
    )
    add(
        "--cases",
        type=_list_of(str.lower),
        metavar="A,B",
        help="Run only the cases whose names contain one of these words (default: all cases).",
    )
    add(
        "--rounds",
        type=_at_least(1),
        metavar="N",
        help="Time each implementation N times in each case (default: up to 15, depending on the suite).",
    )
    add(
        "--time-limit",
        type=_positive,
        metavar="SECONDS",
        help=f"Give each implementation at most this long for each case (default: {Suite.time_limit}, but {longer}).",
    )
    add(
        "--peak-tflops",
        type=_positive,
        metavar="X",
        help="Compute MFU (model FLOPs utilisation) from this peak TFLOP/s of the device "
        "(default: the peak in 16 bits, if accel knows the device).",
    )
    add(
        "--out",
        type=Path,
        metavar="FILE.json",
        help="Save the results in this new file. With --profile, name a folder for the traces instead "
        "(default: a new name in accel-results/).",
    )


def run(options: argparse.Namespace) -> int:
    if options.compare:
        text, regressed = compare(*map(result_file.load, options.compare))
        print(text)
        return int(regressed)
    if options.report:
        _show(result_file.load(options.report), options.report)
        return 0

    plan = BenchmarkPlan(options)
    fresh = Path("accel-results", f"{plan.device.type}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    named = [suite for suite in all_suites().values() if suite.name in options.suites]
    if options.profile:
        return int(profile(plan, named, options.out or fresh))

    groups = groups_of(named or [suite for suite in all_suites().values() if suite.is_default], plan)
    path = options.out or fresh.with_suffix(".json")
    if path.suffix != ".json":
        raise Unavailable(f"--out must name a .json file, not {path}")
    if path.exists():
        raise Unavailable(f"{path} exists already. Remove it, or choose another name with --out")
    require("matplotlib")  # better missed now than after the run
    try:
        measured = measure(plan, groups, path)
    except KeyboardInterrupt:
        print(f"The run was interrupted. The cases that finished are saved in {path}")
        return 130
    _show(measured, path)
    if any("flops" in row.metrics and row.seconds and "peak_tflops" not in row.metrics for row in measured.rows):
        print("MFU is not shown, since the peak TFLOP/s of this device in this dtype is unknown. Pass --peak-tflops.")
    return int(any(row.is_wrong and implementation_named(row.implementation).is_accel for row in measured.rows))


def _show(measured: result_file.Results, path: Path) -> None:
    print(report.as_text(measured), flush=True)
    markdown = path.with_name(f"{path.name.removesuffix('.json')}.md")
    report.write_markdown(measured, markdown)
    print(f"\nResult file:     {printable(str(path))}\nMarkdown report: {printable(str(markdown))}")


def _checked(parse: Callable[[str], Any], holds: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if holds(value := parse(text.strip().lower())):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert


def _one_of(choices: list[str]) -> Callable[[str], Any]:
    return _checked(str, choices.__contains__, f"one of {', '.join(choices)}")


def _at_least(least: int) -> Callable[[str], Any]:
    return _checked(int, lambda n: n >= least, f"a whole number of at least {least}")


def _list_of(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(map(convert, text.split(","))))


_positive = _checked(float, lambda x: 0 < x < math.inf, "a positive number")
