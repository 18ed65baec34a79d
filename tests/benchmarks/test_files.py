"""Result files, and what is made of them."""

import copy
import json
import os
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from accel._cli import main
from accel._models import RELEASED
from accel._support._log import Unavailable
from accel.benchmarks.runner import report, result_file
from accel.benchmarks.runner.compare import compare
from accel.benchmarks.runner.result_file import Results, Row
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites import parts
from helpers import TESTS

COMMITTED = sorted((TESTS.parent / "benchmarks/results").glob("*.json"))


@pytest.fixture
def run():
    step = {"tokens": 1000, "flops": 50e12, "peak_tflops": 100, "peak_bytes": 2e9}
    rows = [
        Row("ops", "swiglu", "big", "stock", [4e-3, 8e-3, 4e-3], {"bytes": 1e8, "host_seconds": 2e-5}),
        Row("ops", "swiglu", "big", "liger", failure="out of memory"),
        Row("ops", "swiglu", "big", "accel", [1e-3, 2e-3, 1e-3], {"bytes": 1e8, "host_seconds": 1e-5}),
        Row("ops", "swiglu", "big", "copy", [4e-3, 8e-3, 4e-3], {"bytes": 5e8}),
        Row("models", "prefill", "short", "stock", [4.0], step),
        Row("models", "prefill", "short", "accel", [2.0], step),
        Row("models", "prefill", "long", "stock", [6.0], step),
        Row("models", "prefill", "long", "accel", [2.0], step),
        Row("counts", "layer", "short", "stock", metrics={"launches": 200}),
        Row("counts", "layer", "short", "accel", metrics={"launches": 50}),
    ]
    return Results("accel bench", "2026-01-01", {"device": "cpu: Zen™"}, {"accel": "0"}, rows, complete=True)


def test_the_table(run):
    text = re.sub(r"  +", " | ", report.as_text(run))
    assert "accel | 1.00 ms | 50% | 4.00x | 80% | 10.0 us" in text
    assert "125 GB/s" in text
    assert "liger was not measured (swiglu, big): out of memory" in text
    assert "accel | 2.00 s | 1 round | 2.00x | 500.0 | 2.0 GB | 25 | 25.0%" in text


def test_the_legend_explains_what_the_tables_show_and_nothing_else(run):
    terms = [line.split("  ")[1] for line in report.as_text(run).partition("\nLegend\n")[2].splitlines()[1:]]
    assert len(terms) == len(set(terms))
    assert {"stock", "accel", "copy", "speed-up", "MFU", "launches"} <= set(terms)
    assert not {"liger", "host syncs", "first token"} & set(terms)


def test_the_report_charts_every_size(run, tmp_path):
    result_file.save(run, tmp_path / "my run.json")
    assert main(["bench", "--report", str(tmp_path / "my run.json")]) == 0
    markdown = (tmp_path / "my run.md").read_text()
    assert "| layer | stock | 200 |" in markdown
    for suite, labels in {"ops": {"4.00"}, "models": {"2.00", "3.00"}, "counts": {"0.25"}}.items():
        assert f"(my%20run-{suite}.svg)" in markdown
        assert labels <= set(ElementTree.parse(tmp_path / f"my run-{suite}.svg").getroot().itertext())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_whole(run, tmp_path, encoding):
    path = tmp_path / "run.json"
    result_file.save(run, path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert result_file.load(path) == run


def test_a_failed_write_leaves_the_old_file(run, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "run.json"
    result_file.save(run, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(Unavailable, match="No space left"):
        result_file.save(Results("", "", {}, {}), path)
    assert result_file.load(path) == run
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "is damaged, or is not JSON"),
        (lambda text: "", "is damaged, or is not JSON"),
        (lambda text: "[]", "is not a result file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2.*Upgrade accel"),
        (lambda text: text.replace('"rival": "liger", ', ""), "in row 2, 'rival' is missing"),
        (lambda text: text.replace("[4.0]", "[0]"), "in row 5, a time or a metric is not a valid"),
        (lambda text: text.replace("[4.0]", "[NaN]"), "in row 5, a time or a metric is not a valid"),
        (lambda text: text.replace("[4.0]", "[true]"), "in row 5, a time or a metric is not a valid"),
        (lambda text: text.replace("[4.0]", "[1e-320]"), "in row 5, a time or a metric is not a valid"),
        (lambda text: text.replace("[4.0]", f"[{10**400}]"), "in row 5, a time or a metric is not a valid"),
        (lambda text: "[" * 1_000_000, "is damaged, or is not JSON"),
        (lambda text: json.dumps(json.loads(text) | {"rows": 3}), "'rows' is missing or of the wrong type"),
        (lambda text: json.dumps(json.loads(text) | {"hardware": None}), "'hardware' is missing or of the wrong type"),
    ],
)
def test_a_bad_file_gets_one_line(run, tmp_path, capsys, damage, message):
    path = tmp_path / "run.json"
    result_file.save(run, path)
    path.write_text(damage(path.read_text()))
    assert main(["bench", "--report", str(path)]) == 2
    assert re.fullmatch(f"accel: error: .*run.json.*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("row", "change", "other_hardware", "expected"),
    [
        (2, {"seconds": [1.05e-3, 2.1e-3, 1.05e-3]}, False, None),
        (2, {"seconds": [1e-3, 1.4e-3, 3e-3]}, False, None),  # within the spread
        (2, {"seconds": [3e-3, 6e-3, 3e-3]}, False, "time 1.00 ms -> 3.00 ms"),
        (2, {"seconds": [2e-3, 4e-3, 2e-3]}, True, "speed-up over stock 4.00x -> 2.00x"),
        (0, {"seconds": [1, 1, 1]}, True, None),
        (2, {"seconds": [], "failure": "out of memory"}, False, "no longer runs: out of memory"),
        (5, {"metrics": {"peak_bytes": 3e9}}, False, "peak_bytes 2,000,000,000 -> 3,000,000,000"),
        (9, {"metrics": {"launches": 51}}, True, "launches 50 -> 51"),
    ],
)
def test_regressions(run, tmp_path, capsys, row, change, other_hardware, expected):
    new = copy.deepcopy(run)
    vars(new.rows[row]).update(change)
    new.hardware["device"] += " and more" * other_hardware
    result_file.save(run, tmp_path / "old.json")
    result_file.save(new, tmp_path / "new.json")
    assert main(["bench", "--compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")]) == bool(expected)
    assert (expected or "No regressions") in capsys.readouterr().out


def test_a_released_file_pairs_with_a_new_one(tmp_path, capsys):
    """Its sizes say "151936 words"."""
    released = TESTS / "released/first_results.json"
    subject = Subject.of("Qwen3-VL-2B", RELEASED["Qwen3-VL-2B"], 1536, torch.float32)
    cases = [parts.LossCase(name, subject, torch.device("cpu")) for name in parts.LOSSES]
    rows = [Row(parts.LOSS.name, case.name, case.size, "accel", [99.0]) for case in cases]
    result_file.save(replace(result_file.load(released), rows=rows), tmp_path / "new.json")
    assert main(["bench", "--compare", str(released), str(tmp_path / "new.json")]) == 1
    text = capsys.readouterr().out
    assert "3 compared, 0 only in the old file, 0 only in the new file." in text
    assert text.count("-> 99.0 s") == 3


def test_a_released_models_size_reads_as_todays():
    subject = Subject.of("Qwen3-VL-8B", RELEASED["Qwen3-VL-8B"], 4096, torch.bfloat16)
    stored = result_file.load(TESTS.parent / "benchmarks/results/counts.json")
    assert {row.size for row in stored.rows} == {subject.size}


def test_a_row_is_stored_as_the_first_release_stored_it(run, tmp_path):
    result_file.save(run, tmp_path / "run.json")
    new, old = map(result_file.read_json, [tmp_path / "run.json", TESTS / "released/first_results.json"])
    assert (new["version"], list(new["rows"][0])) == (old["version"], list(old["rows"][0]))


def test_files_with_nothing_in_common_do_not_pass(run):
    with pytest.raises(Unavailable, match="no case of the same size in common"):
        compare(run, Results("", "", {}, {}))


@pytest.mark.parametrize("path", COMMITTED, ids=lambda path: path.name)
def test_committed_reports_are_those_of_their_results(path, tmp_path):
    assert result_file.load(path).complete
    assert main(["bench", "--report", shutil.copy(path, tmp_path)]) == 0
    assert (tmp_path / path.name).with_suffix(".md").read_text() == path.with_suffix(".md").read_text()


@pytest.mark.parametrize("implementation", ["accel", "accel-fused", "liger"])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"seconds": [1.0]}, {"failure": "wrong result: 0.9"}, "no longer runs: wrong result: 0.9"),
        ({"seconds": [1.0]}, {"seconds": [2.0]}, "speed-up over stock 4.00x -> 2.00x"),
        ({"failure": "out of memory"}, {"failure": "wrong result: 0.9"}, "wrong result: 0.9"),
        (None, {"failure": "wrong result: 0.9"}, "wrong result: 0.9"),
        ({"failure": "wrong result: 0.8"}, {"failure": "wrong result: 0.9"}, None),
        (None, {"failure": "out of memory"}, None),
    ],
)
def test_every_row_of_accels_is_compared_and_no_peers(implementation, old, new, expected):
    def results(device, fields):
        rows = [Row("models", "step", "s", implementation, **fields)] if fields else []
        return Results("", "", {"device": device}, {}, [Row("models", "step", "s", "stock", [4.0]), *rows])

    expected = None if implementation == "liger" else expected
    text, regressed = compare(results("one", old), results("another", new))
    assert regressed == bool(expected)
    assert text.endswith(f"{implementation}  {expected}" if expected else "No regressions.")


def everywhere(text):
    """Results with `text` in every field that holds any."""
    rows = [Row(text, text, text, implementation, [1.0], note=text) for implementation in ("stock", text)]
    return Results(text, text, {text: text}, {text: text}, [*rows, Row(text, text, text, "accel", [1.0])], True)


def test_control_codes_are_spelled_out(tmp_path, capsys):
    results, old, new = everywhere("a\x1b[2J\x9b\r\n\0\u202e\ud800b"), tmp_path / "old.json", tmp_path / "new.json"
    result_file.save(results, old)
    results.rows[-1].failure = results.command
    result_file.save(results, new)
    assert main(["bench", "--report", str(new)]) == 0
    assert main(["bench", "--compare", str(old), str(new)]) == 1
    (chart,) = tmp_path.glob("*.svg")
    shown = [capsys.readouterr().out, "".join(ElementTree.parse(chart).getroot().itertext())]
    for text in [*shown, (tmp_path / "new.md").read_text()]:
        assert text.replace("\n", "").isprintable()
        assert r"a\x1b[2J\x9b\r\n\x00\u202e\ud800b" in text


@pytest.mark.parametrize(
    "text", ["_a|b\\|c `d` *e* __f__ ~~g~~ $A_$B <b>&amp; ![](x) [y](z) 模型 #", "1. a", "- a", "[a]: b", "``"]
)
def test_markup_stays_text(tmp_path, text):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    report.write_markdown(everywhere(text), tmp_path / "run.md")
    page = ElementTree.fromstring(f"<page>{parser.render((tmp_path / 'run.md').read_text())}</page>")
    shown = {tag: ["".join(each.itertext()) for each in page.iter(tag)] for tag in ("h2", "li", "td")}
    assert shown["h2"] == [f"{text}: {text}", "Legend"]
    assert shown["li"][2] == f"{text}: {text}"
    assert shown["li"][-1] == f"Note on {text} ({text}): {text}"
    assert shown["td"][:7] == [text, "stock", "1.00 s", "1 round", "1.00x", "", text]
    assert len(list(page.iter("img"))) == 1
    (chart,) = tmp_path.glob("*.svg")
    assert list(ElementTree.parse(chart).getroot().itertext()).count(text) == 2  # the case, and the legend


def test_each_suite_has_a_chart_of_its_own_and_the_rows_are_grouped_a_fixed_number_of_times(tmp_path, monkeypatch):
    rows = [Row("a" + "/" * n, "case", "size", "stock", [1.0]) for n in range(20)]
    groupings, cases = [], Results.cases
    monkeypatch.setattr(Results, "cases", lambda self: groupings.append(self) or cases(self))
    monkeypatch.setattr(report, "_chart", lambda bars, axis: "<svg/>")
    report.write_markdown(Results("", "", {}, {}, rows), tmp_path / "run.md")
    assert (len(list(tmp_path.glob("*.svg"))), len(groupings)) == (20, 2)
