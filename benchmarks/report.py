"""A result file as terminal text, and as Markdown with charts."""

import io
import os
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from accel._api._status import table
from accel._support._runtime import require
from accel._support._text import markdown, markdown_code, printable
from accel.benchmarks.result_file import Results, write_atomically
from accel.benchmarks.tables import Contenders, tables

Bars = dict[str, dict[str, float]]  # by case, then by contender
Cases = dict[tuple[str, str], Contenders]  # by case and size

_COLOURS = {
    "stock": "#8c8c8c",
    "stock-no-cudnn": "#404040",
    "pytorch": "#cc79a7",
    "compiled": "#56b4e9",
    "liger": "#e69f00",
    "liger-tuned": "#d55e00",
    "verl": "#0072b2",
    "vllm": "#f0e442",
    "accel": "#009e73",
    "accel-no-graph": "#80cfb9",
    "accel-fused": "#004d38",
    "accel-compact": "#66a61e",
}
_CHARTED_COUNTS = {"launches": "launches", "bytes_moved": "bytes moved", "bytes_saved": "bytes saved"}
_STYLE = {
    "text.parse_math": False,  # a dollar sign in a name is no formula
    "text.usetex": False,
    # Text as text, and no random id: the same results give the same small file.
    "svg.fonttype": "none",
    "svg.hashsalt": "accel",
}


def as_text(results: Results) -> str:
    sections = [_section("Run", _facts(results), []), *(_section(t.title, t.rows, t.notes) for t in tables(results))]
    return "\n\n".join(sections)


def _section(title: str, rows: Sequence[Sequence[str]], notes: list[str]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    return "\n  ".join([table(printable(title), cells), *map(printable, notes)])


def write_markdown(results: Results, path: Path) -> None:
    """The charts go beside it."""
    lines = ["# accel bench", "", *(f"- {markdown(name)}: {markdown_code(value)}" for name, value in _facts(results))]
    charts: dict[Path, str] = {}
    for suite, cases in _by_suite(results).items():
        if bars := _bars(suite, cases):
            name = "".join(filter(str.isalnum, suite))[:32]
            chart = path.with_name(f"{path.stem}-{name}.svg")
            if chart in charts:  # two suites that differ only in what was left out
                chart = chart.with_stem(f"{chart.stem}-{len(charts)}")
            axis = (
                "share of stock's count (less is better)"
                if suite == "counts"
                else "speed-up over stock (more is better)"
            )
            charts[chart] = _chart(bars, axis)
            lines += ["", f"![{name}: {axis}]({quote(os.fsencode(chart.name))})"]
    for t in tables(results):
        header, *body = (list(map(markdown, row)) for row in t.rows)
        rows = [header, ["---"] * len(header), *body]
        lines += ["", f"## {markdown(t.title)}", "", *(f"| {' | '.join(row)} |" for row in rows)]
        lines += ["", *(f"- {markdown(note)}" for note in t.notes)] if t.notes else []
    for file, text in (charts | {path: "\n".join(lines) + "\n"}).items():
        write_atomically(file, text)


def _facts(results: Results) -> list[tuple[str, str]]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    facts = [("command", results.command), ("date", results.date), *results.hardware.items(), ("versions", versions)]
    return facts + ([] if results.complete else [("incomplete", "the run was interrupted")])


def _by_suite(results: Results) -> dict[str, Cases]:
    suites: dict[str, Cases] = {}
    for (suite, case, size), contenders in results.cases().items():
        suites.setdefault(suite, {})[printable(case), printable(size)] = contenders
    return suites


def _bars(suite: str, cases: Cases) -> Bars:
    bars: Bars = {}
    one_size = len({size for _, size in cases}) == 1
    for (case, size), contenders in cases.items():
        stock, its_size = contenders.get("stock"), "" if one_size else f"\n{textwrap.fill(size, 60)}"
        if not stock:
            continue
        if suite == "counts":
            for metric, label in _CHARTED_COUNTS.items():
                if whole := stock.metrics.get(metric):
                    shares = {
                        r.contender: r.metrics[metric] / whole for r in contenders.values() if metric in r.metrics
                    }
                    bars[f"{case}: {label}{its_size}"] = shares
        elif stock.seconds:
            ratios = {r.contender: r.speed_up_over(stock) for r in contenders.values() if r.contender != "copy"}
            bars[case + its_size] = {contender: x for contender, x in ratios.items() if x}
    return bars


def _chart(bars: Bars, axis_label: str) -> str:
    svg = io.StringIO()
    with require("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the viewer's fonts draw the text
        _figure(bars, axis_label).savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _figure(bars: Bars, axis_label: str) -> Any:
    contenders = list(dict.fromkeys(name for group in bars.values() for name in group if name != "stock"))
    thickness = 0.8 / max(1, len(contenders))
    figure = require("matplotlib.figure").Figure(
        (9, 1.2 + len(bars) * (0.15 + 0.14 * max(2, len(contenders)))), layout="constrained"
    )
    axes = figure.subplots()
    for place, contender in enumerate(contenders):
        points = [
            (row - 0.4 + (place + 0.5) * thickness, group[contender])
            for row, group in enumerate(bars.values())
            if contender in group
        ]
        drawn = axes.barh(*zip(*points, strict=True), thickness, color=_COLOURS.get(contender))
        axes.bar_label(drawn, fmt="%.2f", fontsize=7, padding=2)
    stock = axes.axvline(1, color=_COLOURS["stock"], linestyle="--", linewidth=1)
    axes.set_yticks(range(len(bars)), list(bars), fontsize=8)
    axes.set(xlabel=axis_label, ylim=(len(bars) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    # Named outright, since matplotlib would leave out a label that starts with an underscore.
    handles, labels = [stock, *axes.containers], ["stock", *map(printable, contenders)]
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure
