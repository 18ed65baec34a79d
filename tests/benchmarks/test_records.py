"""A suite or an implementation is one file, which the runner finds."""

import re
import subprocess
import sys

import pytest

from accel._cli import main, new_parser
from accel.benchmarks.runner import result_file
from accel.benchmarks.runner.implementation import records_in
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.result_file import Results, Row
from accel.benchmarks.runner.run import implementations_of
from accel.benchmarks.runner.suite import Suite, all_suites
from helpers import run_python

NEW_SUITE = """
from accel.benchmarks.runner import Suite, Turn
from accel.benchmarks.runner.columns import TIMES, metric


class Sum:
    name = "two and two"
    size = "small"
    implementations = ("stock",)

    def warm_up(self, implementation):
        return Turn(metrics={"beads": 4}, answers=[[4.0]])

    def turn(self, implementation):
        return Turn(6.0)


COLUMNS = TIMES | {"beads": metric("beads", str)}
SUITE = Suite("sums", "100% arithmetic", lambda plan: [Sum()], title="Sums", columns=COLUMNS, rounds=2)
"""
NEW_IMPLEMENTATION = """
from accel.benchmarks.runner import Implementation, Turn

ABACUS = Implementation(
    "abacus",
    "#123456",
    joins=lambda suite, case: suite == "sums",
    warm_up=lambda case: Turn(metrics={"beads": 7}, answers=[[4.0]]),
    turn=lambda case: Turn(2.0),
)
"""
# A script, so that the workers extend the paths too.
ACCEL_WITH_BOTH = """
import sys
from pathlib import Path

from accel.benchmarks import implementations, suites

suites.__path__.append(str(Path(__file__).with_name("more_suites")))
implementations.__path__.append(str(Path(__file__).with_name("more_implementations")))

if __name__ == "__main__":
    from accel._cli import main, new_parser

    main(["bench", "sums", "--device=cpu", "--baselines=abacus", "--out=run.json"])
    new_parser().parse_args(["bench", "--help"])
"""


def test_a_new_suite_and_a_new_implementation_are_one_file_each(tmp_path, capsys):
    files = {"more_suites/sums.py": NEW_SUITE, "more_implementations/abacus.py": NEW_IMPLEMENTATION}
    for name, text in (files | {"run.py": ACCEL_WITH_BOTH}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    out = " ".join(subprocess.check_output([sys.executable, "run.py"], cwd=tmp_path, text=True).split())
    assert "sums: 100% arithmetic" in out
    assert "compiled, abacus, hub-" in out
    table = "Sums: small case implementation time spread speed-up beads two and two stock 6.00 s 0% 1.00x 4"
    assert f"{table} abacus 2.00 s 0% 3.00x 7" in out
    assert "#123456" in (tmp_path / "run-sums.svg").read_text()
    assert [len(row.seconds) for row in result_file.load(tmp_path / "run.json").rows] == [2, 2]

    assert main(["bench", "--report", str(tmp_path / "run.json")]) == 0  # here, where neither is known
    assert re.search(r"abacus +2.00 s +0% +3.00x", capsys.readouterr().out)


def test_a_variant_of_accel_that_this_version_lacks_is_still_compared(tmp_path):
    for name, fields in {"old": {"seconds": [1.0]}, "new": {"failure": "out of memory"}}.items():
        rows = [Row("later", "case", "size", "accel-later", **fields)]
        result_file.save(Results("", "", {}, {}, rows), tmp_path / name)
    assert main(["bench", "--compare", str(tmp_path / "old"), str(tmp_path / "new")]) == 1


def test_two_records_of_one_name_are_refused(tmp_path, monkeypatch):
    (tmp_path / "twins").mkdir()
    for name in ("one", "two"):
        (tmp_path / f"twins/{name}.py").write_text(NEW_SUITE)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"twins\.two has a second Suite named 'sums'"):
        records_in("twins", Suite)


def test_finding_the_records_imports_no_heavy_library():
    out, _ = run_python("""
        import sys
        from accel._cli import new_parser

        new_parser()
        print(*{"transformers", "peft", "liger_kernel", "vllm", "triton", "matplotlib"} & sys.modules.keys())
    """)
    assert not out.strip()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("models --dtype fp32", "stock compiled hub-kernels liger liger-tuned accel"),
        ("models --dtype bf16", "stock stock-fp32 compiled hub-kernels liger liger-tuned accel"),
        ("generate", "stock compiled liger liger-tuned vllm accel accel-no-graph copy"),
        ("experts", "stock stock-eager liger accel"),
        ("compact", "stock liger-tuned accel-fused accel-compact"),
    ],
)
def test_who_runs_in_a_case_on_a_cpu(arguments, expected):
    options = new_parser().parse_args(["bench", *arguments.split(), "--device=cpu"])
    suite = all_suites()[options.suites[0]]
    first, *_ = suite.cases(BenchmarkPlan(options))
    assert [implementation.name for implementation in implementations_of(suite, first)] == expected.split()


@pytest.mark.parametrize("name", [name for name in all_suites() if name not in ("vllm", "trainers")])
def test_every_case_lists_stock_and_only_implementations_that_exist(name):
    plan = BenchmarkPlan(new_parser().parse_args(["bench", name, "--device=cpu"]))
    suite = all_suites()[name]
    assert {implementations_of(suite, case)[0].name for case in suite.cases(plan)} == {"stock"}
