"""A result file as terminal text, and as Markdown with charts."""

import io
import textwrap
from pathlib import Path
from urllib.parse import quote

from accel._machine import require
from accel._status import table
from accel.benchmarks.result_file import Results, write_atomically
from accel.benchmarks.tables import tables

Bars = dict[str, dict[str, float]]  # by case, then by rival

_COLOURS = {
    "stock": "#8c8c8c",
    "pytorch": "#cc79a7",
    "compiled": "#56b4e9",
    "liger": "#e69f00",
    "liger-tuned": "#d55e00",
    "verl": "#0072b2",
    "accel": "#009e73",
    "accel-fused": "#004d38",
}
_CHARTED_COUNTS = {"launches": "launches", "bytes_moved": "bytes moved", "bytes_saved": "bytes saved"}


def as_text(results: Results) -> str:
    sections = [table("Run", _facts(results))]
    sections += ["\n  ".join([table(t.title, t.rows), *t.notes]) for t in tables(results)]
    return "\n\n".join(sections)


def write_markdown(results: Results, path: Path) -> None:
    """The charts go beside it."""
    lines = ["# accel bench", "", *(f"- {name}: `{value}`" for name, value in _facts(results))]
    for suite in dict.fromkeys(row.suite for row in results.rows):
        if bars := _bars(results, suite):
            chart = path.with_name(f"{path.stem}-{''.join(filter(str.isalnum, suite))}.svg")
            axis = (
                "share of stock's count (less is better)"
                if suite == "counts"
                else "speed-up over stock (more is better)"
            )
            write_atomically(chart, _chart(bars, axis))
            lines += ["", f"![{suite}: {axis}]({quote(chart.name)})"]
    for t in tables(results):
        rows = [t.rows[0], ["---"] * len(t.rows[0]), *t.rows[1:]]
        lines += ["", f"## {t.title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
        lines += ["", *(f"- {note}" for note in t.notes)] if t.notes else []
    write_atomically(path, "\n".join(lines) + "\n")


def _facts(results: Results) -> list[tuple[str, str]]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    facts = [("command", results.command), ("date", results.date), *results.hardware.items(), ("versions", versions)]
    return facts + ([] if results.complete else [("incomplete", "the run was interrupted")])


def _bars(results: Results, suite: str) -> Bars:
    bars: Bars = {}
    one_size = len({row.size for row in results.rows if row.suite == suite}) == 1
    for (its_suite, case, size), rivals in results.cases().items():
        stock, its_size = rivals.get("stock"), "" if one_size else f"\n{textwrap.fill(size, 60)}"
        if its_suite != suite or not stock:
            continue
        if suite == "counts":
            for metric, label in _CHARTED_COUNTS.items():
                if whole := stock.metrics.get(metric):
                    shares = {r.rival: r.metrics[metric] / whole for r in rivals.values() if metric in r.metrics}
                    bars[f"{case}: {label}{its_size}"] = shares
        elif stock.seconds:
            ratios = {r.rival: r.speed_up_over(stock) for r in rivals.values() if r.rival != "copy"}
            bars[case + its_size] = {rival: x for rival, x in ratios.items() if x}
    return bars


def _chart(bars: Bars, axis_label: str) -> str:
    rivals = list(dict.fromkeys(rival for group in bars.values() for rival in group if rival != "stock"))
    thickness = 0.8 / max(1, len(rivals))
    figure = require("matplotlib.figure").Figure(
        (9, 1.2 + len(bars) * (0.15 + 0.14 * max(2, len(rivals)))), layout="constrained"
    )
    axes = figure.subplots()
    for place, rival in enumerate(rivals):
        points = [
            (row - 0.4 + (place + 0.5) * thickness, group[rival])
            for row, group in enumerate(bars.values())
            if rival in group
        ]
        drawn = axes.barh(*zip(*points, strict=True), thickness, label=rival, color=_COLOURS.get(rival))
        axes.bar_label(drawn, fmt="%.2f", fontsize=7, padding=2)
    axes.axvline(1, color=_COLOURS["stock"], linestyle="--", linewidth=1, label="stock")
    axes.set_yticks(range(len(bars)), list(bars), fontsize=8)
    axes.set(xlabel=axis_label, ylim=(len(bars) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(rivals) + 1, frameon=False)
    svg = io.StringIO()
    # Text as text, and no date or random id: the same results give the same small file.
    with require("matplotlib").rc_context({"svg.fonttype": "none", "svg.hashsalt": "accel"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
