"""Measure accel against stock, torch.compile and its peers, on this device."""

import argparse
import datetime
import math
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = all_suites().values()
    listed = "; ".join(f"{suite.name}: {suite.help}" for suite in suites).replace("%", "%%")
    defaults = " ".join(suite.name for suite in suites if suite.is_default)
    longer = ", ".join(f"{suite.name} {suite.time_limit:g}" for suite in suites if suite.time_limit != Suite.time_limit)
    baselines = [name for name, implementation in all_implementations().items() if not implementation.is_yardstick]
    add("suites", nargs="*", type=_one_of(list(all_suites())), metavar="SUITE", help=f"{listed} (default: {defaults})")
    add("--device", help="npu, cuda:1, cpu and so on (default: the first accelerator, or the CPU)")
    add("--model", help="a name such as 8B, a folder or a config.json, for made-up weights; `trained` alone loads it")
    add("--layers", type=_at_least(1), metavar="N", help="keep N text layers and N vision blocks")
    add("--vocab", type=_at_least(16), metavar="N", help="cut the vocabulary to N tokens")
    add("--tokens", type=_list_of(_at_least(1)), metavar="N,N", help="the sequence lengths")
    add("--rows", type=_list_of(_at_least(1)), metavar="N,N", help="the batch sizes of generate (default: 1,8,32)")
    add("--new-tokens", type=_at_least(2), metavar="N", help="for each row of generate, or answer of compact")
    add("--dtype", type=str.lower, choices=machine.DTYPES, help="default: bf16, or fp32 when timing a CPU")
    add("--full", action="store_true", help="ops at every released model's widths and 1 to 32768 tokens")
    beside = f"what to run beside stock, of {', '.join(baselines[1:])} (default: all)"
    add("--baselines", type=_list_of(_one_of(baselines)), metavar="A,B", help=beside)
    add("--cases", type=_list_of(str.lower), metavar="A,B", help="only the cases with one of these in their names")
    add("--rounds", type=_at_least(1), metavar="N", help="how often each implementation is timed")
    add("--time-limit", type=_positive, metavar="SECONDS", help=f"for each row (default: {Suite.time_limit}; {longer})")
    add("--peak-tflops", type=_positive, metavar="X", help="the device's peak, for MFU, if accel does not know it")
    add("--out", type=Path, metavar="FILE.json", help="default: a new file in accel-results/; a folder for --profile")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--profile", action="store_true", help="trace the model's steps, and show where the time goes")
    instead("--report", type=Path, metavar="FILE", help="show a result file, and write its Markdown report beside it")
    instead("--compare", type=Path, nargs=2, metavar=("OLD", "NEW"), help="list regressions; exits with 1 if any")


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
        raise Unavailable(f"{path} exists: remove it, or choose another name")
    require("matplotlib")  # better missed now than after the run
    try:
        measured = measure(plan, groups, path)
    except KeyboardInterrupt:
        print(f"Interrupted. The finished cases are in {path}")
        return 130
    _show(measured, path)
    if any("flops" in row.metrics and row.seconds and "peak_tflops" not in row.metrics for row in measured.rows):
        print("The peak of this device in this dtype is not known. For MFU, pass --peak-tflops.")
    return int(any(row.is_wrong and implementation_named(row.implementation).is_accel for row in measured.rows))


def _show(measured: result_file.Results, path: Path) -> None:
    print(report.as_text(measured), flush=True)
    markdown = path.with_name(f"{path.name.removesuffix('.json')}.md")
    report.write_markdown(measured, markdown)
    print(f"\nResults: {printable(str(path))}\nReport: {printable(str(markdown))}")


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
