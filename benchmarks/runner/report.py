"""A result file as tables for the terminal, and as Markdown with charts."""

import io
import os
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any
from urllib.parse import quote

from accel._api._machine import STAND_IN
from accel._support._runtime import require
from accel._support._text import markdown, markdown_code, printable, table
from accel.benchmarks.runner.columns import LEGEND, SPEED_UP_OVER, TIMES, Columns, duration, metric, size, speed_up_over
from accel.benchmarks.runner.implementation import all_implementations, implementation_named
from accel.benchmarks.runner.result_file import STOCK, CaseRows, Results, write_atomically
from accel.benchmarks.runner.suite import Suite, suite_named

Bars = dict[str, dict[str, float]]  # by case, then by implementation
Table = tuple[str, list[list[str]], list[str]]  # the title, the rows with the header first, and the notes

_STYLE = {
    "text.parse_math": False,  # a dollar sign in a name is no formula
    "text.usetex": False,
    # Text as text, and no random id: the same results give the same small file.
    "svg.fonttype": "none",
    "svg.hashsalt": "accel",
}
# By metric: the last columns, which a table has only if one of its rows has the figure.
_OPTIONAL: dict[str, tuple[str, Callable[[float], str]]] = {
    "device_seconds": ("device time", duration),
    "capture_seconds": ("graph capture", duration),
    "replayed": ("steps replayed", "{:.0%}".format),
    "syncs_in_model": ("syncs in model", "{:.0f}".format),
    "cache_bytes_copied": ("KV cache copied", size),
    "tokens_saved": ("tokens saved", "{:.0%}".format),
    "patches_saved": ("image patches saved", "{:.0%}".format),
}


def as_text(results: Results) -> str:
    return "\n\n".join([_section("Run", _facts(results), []), *starmap(_section, _tables(results))])


def _section(title: str, rows: Sequence[Sequence[str]], notes: list[str]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    return "\n  ".join([table(printable(title), cells), *map(printable, notes)])


def write_markdown(results: Results, path: Path) -> None:
    """The charts go beside it."""
    lines = ["# accel bench", "", *(f"- {markdown(name)}: {markdown_code(value)}" for name, value in _facts(results))]
    charts: dict[Path, str] = {}
    suites: dict[str, dict[tuple[str, str], CaseRows]] = {}
    for (name, case, case_size), rows_of_case in results.cases().items():
        suites.setdefault(name, {})[printable(case), printable(case_size)] = rows_of_case
    for name, cases in suites.items():
        suite = suite_named(name)
        if bars := _bars(suite, cases):
            name = "".join(filter(str.isalnum, name))[:32]
            chart = path.with_name(f"{path.stem}-{name}.svg")
            if chart in charts:  # two suites that differ only in what was left out
                chart = chart.with_stem(f"{chart.stem}-{len(charts)}")
            axis = (
                "count relative to stock (lower is better)"
                if suite.counts
                else "speed-up over stock (higher is better)"
            )
            charts[chart] = _chart(bars, axis)
            lines += ["", f"![{name}: {axis}]({quote(os.fsencode(chart.name))})"]
    for title, cells, notes in _tables(results):
        header, *body = (list(map(markdown, row)) for row in cells)
        rows = [header, ["---"] * len(header), *body]
        lines += ["", f"## {markdown(title)}", "", *(f"| {' | '.join(row)} |" for row in rows)]
        lines += ["", *(f"- {markdown(note)}" for note in notes)] if notes else []
    for file, text in (charts | {path: "\n".join(lines) + "\n"}).items():
        write_atomically(file, text)


def _facts(results: Results) -> list[tuple[str, str]]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    facts = [("command", results.command), ("date", results.date), *results.hardware.items(), ("versions", versions)]
    return facts + ([] if results.complete else [("incomplete", "the run was interrupted")])


def _bars(suite: Suite, cases: dict[tuple[str, str], CaseRows]) -> Bars:
    bars: Bars = {}
    one_size = len({case_size for _, case_size in cases}) == 1
    for (case, case_size), rows in cases.items():
        if not (stock := rows.get(STOCK)):
            continue
        its_size = "" if one_size else f"\n{textwrap.fill(case_size, 60)}"
        for count, label in suite.counts.items():
            if whole := stock.metrics.get(count):
                shares = {name: row.metrics[count] / whole for name, row in rows.items() if count in row.metrics}
                bars[f"{case}: {label}{its_size}"] = shares
        if stock.seconds:
            ratios = {name: row.speed_up_over(stock) for name, row in rows.items()}
            bars[case + its_size] = {n: x for n, x in ratios.items() if x and not implementation_named(n).is_yardstick}
    return bars


def _chart(bars: Bars, axis_label: str) -> str:
    svg = io.StringIO()
    with require("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the viewer's fonts draw the text
        _figure(bars, axis_label).savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _figure(bars: Bars, axis_label: str) -> Any:
    names = list(dict.fromkeys(name for group in bars.values() for name in group if name != STOCK))
    thickness = 0.8 / max(1, len(names))
    figure = require("matplotlib.figure").Figure(
        (9, 1.2 + len(bars) * (0.15 + 0.14 * max(2, len(names)))), layout="constrained"
    )
    axes = figure.subplots()
    for place, name in enumerate(names):
        points = [
            (row - 0.4 + (place + 0.5) * thickness, group[name])
            for row, group in enumerate(bars.values())
            if name in group
        ]
        drawn = axes.barh(*zip(*points, strict=True), thickness, color=implementation_named(name).colour)
        axes.bar_label(drawn, fmt="%.2f", fontsize=7, padding=2)
    stock = axes.axvline(1, color=implementation_named(STOCK).colour, linestyle="--", linewidth=1)
    axes.set_yticks(range(len(bars)), list(bars), fontsize=8)
    axes.set(xlabel=axis_label, ylim=(len(bars) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    # Named outright, since matplotlib would leave out a label that starts with an underscore.
    handles, labels = [stock, *axes.containers], [STOCK, *map(printable, names)]
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure


def _tables(results: Results) -> Iterator[Table]:
    """The last one is the legend."""
    legend: list[tuple[str, str]] = []
    device = results.hardware.get("device", "")
    groups: dict[tuple[str, str], list[CaseRows]] = {}
    for (name, _, case_size), rows in results.cases().items():
        groups.setdefault((name, "" if suite_named(name).in_one_table else case_size), []).append(rows)
    for (name, case_size), cases in groups.items():
        suite = suite_named(name)
        title = suite.title
        columns = _columns(suite, cases)
        if suite.counts:
            title += " for an NPU" if device.startswith("npu") else " for a CUDA GPU"
        elif STAND_IN in device:
            title = f"{title.partition(',')[0]}, not timed, since the device is only a stand-in for a real card"
            every_row = [(row, rows) for rows in cases for row in rows.values()]
            columns = {heading: cell for heading, cell in columns.items() if any(cell(*pair) for pair in every_row)}
        title, cells, notes = _table(title, case_size, columns, cases)
        yield title, cells, notes
        filled = [heading for heading, *figures in zip(*cells, strict=True) if any(figures)]
        legend += [(heading, _meaning(suite, heading)) for heading in filled]
    ran = dict.fromkeys(row.implementation for row in results.rows if not row.failure)
    legend = [*((name, implementation_named(name).help) for name in ran), *legend]
    if entries := [[term, meaning] for term, meaning in dict.fromkeys(legend) if meaning]:
        yield "Legend", [["term", "meaning"], *entries], []


def _meaning(suite: Suite, heading: str) -> str:
    if heading.startswith(SPEED_UP_OVER):
        return f"The time of {heading.removeprefix(SPEED_UP_OVER)} divided by this implementation's time."
    return suite.legend.get(heading) or LEGEND.get(heading, "")


def _columns(suite: Suite, cases: list[CaseRows]) -> Columns:
    columns = suite.columns
    for name, implementation in all_implementations().items():
        if implementation.is_reference and name != STOCK and any(name in rows and rows[name].seconds for rows in cases):
            columns = TIMES | speed_up_over(name) | columns
    every_row = [(row, rows) for rows in cases for row in rows.values()]
    columns = columns | {name: cell for name, cell in suite.optional_columns.items() if any(starmap(cell, every_row))}
    metrics = {name for rows in cases for row in rows.values() for name in row.metrics}
    return columns | {heading: metric(name, show) for name, (heading, show) in _OPTIONAL.items() if name in metrics}


def _table(title: str, case_size: str, columns: Columns, cases: list[CaseRows]) -> Table:
    cells = [["case", "implementation", *columns]]
    notes: dict[tuple[str, str], list[str]] = {}
    for rows in cases:
        first = next(iter(rows.values()))
        label = case = first.case if case_size else f"{first.case}, {first.size}"
        for row in rows.values():
            if row.failure or row.note:
                start = f"{row.implementation} was not measured" if row.failure else f"Note on {row.implementation}"
                notes.setdefault((start, row.failure or row.note), []).append(case)
            if not row.failure:
                cells.append([label, row.implementation, *(cell(row, rows) for cell in columns.values())])
                label = ""
    lines = [
        f"{start} ({'all cases' if len(where) == len(cases) > 1 else '; '.join(where)}): {text}"
        for (start, text), where in notes.items()
    ]
    return f"{title}: {case_size}" if case_size else title, cells, lines
