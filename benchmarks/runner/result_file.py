"""The results of one run, and their file."""

import json
import os
import re
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accel._support._log import Unavailable

FORMAT, VERSION = "accel-bench", 1
STOCK = "stock"  # the implementation that every case has, and that the others are compared with
_IMPLEMENTATION_KEY = "rival"  # what the format calls `Row.implementation`
_OLD_VOCABULARY = re.compile(r"(\d+) words(?=[,;] )")


@dataclass
class Row:
    """One implementation on one case."""

    suite: str
    case: str
    size: str
    implementation: str
    seconds: list[float] = field(default_factory=list)  # one for each round
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str = ""  # why there are no figures
    note: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.failure.startswith("wrong result")

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.seconds) == 1:
            return self.seconds[0], self.seconds[0]
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return low, high

    def forget_times(self) -> None:
        self.seconds = []
        self.metrics = {name: value for name, value in self.metrics.items() if not name.endswith("_seconds")}

    def speed_up_over(self, other: "Row | None") -> float | None:
        """The median of the ratios within rounds, which a slow spell of the machine leaves alone."""
        if not (other and other.seconds and self.seconds):
            return None
        return statistics.median(theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=False))


CaseRows = dict[str, Row]  # the rows of one case, by implementation


@dataclass
class Results:
    command: str
    date: str
    hardware: dict[str, str]
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    complete: bool = False

    def cases(self) -> dict[tuple[str, str, str], CaseRows]:
        """Rows by suite, case and size, and then by implementation."""
        grouped: dict[tuple[str, str, str], CaseRows] = {}
        for row in self.rows:
            grouped.setdefault((row.suite, row.case, row.size), {})[row.implementation] = row
        return grouped


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from error


def save(results: Results, path: Path) -> None:
    content = {"format": FORMAT, "version": VERSION, **asdict(results)}
    rows = ",\n".join(map(_line, content.pop("rows")))  # a line each, for diffs
    write_atomically(path, f'{json.dumps(content, indent=1)[:-2]},\n "rows": [\n{rows}\n]}}\n')


def _line(row: dict[str, Any]) -> str:
    stored = {_IMPLEMENTATION_KEY if name == "implementation" else name: value for name, value in row.items()}
    return json.dumps(stored, allow_nan=False)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # bytes, so that a byte-order mark and UTF-16 are understood
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise Unavailable(f"{path} is damaged, or is not JSON: {error}") from error


def load(path: Path) -> Results:
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Unavailable(f"{path} is not a result file of accel bench")
    try:
        if (version := _field(content, "version", int)) > VERSION:
            raise Unavailable(
                f"{path} has format version {version}, but this accel reads only up to {VERSION}. Upgrade accel"
            )
        return Results(
            command=_field(content, "command", str),
            date=_field(content, "date", str),
            hardware=_field(content, "hardware", dict, str),
            versions=_field(content, "versions", dict, str),
            rows=[_row(row, number) for number, row in enumerate(_field(content, "rows", list, dict), 1)],
            complete=_field(content, "complete", bool),
        )
    except ValueError as error:
        raise Unavailable(f"{path} is damaged: {error}") from error


def _row(content: dict[str, Any], number: int) -> Row:
    try:
        texts = {name: _field(content, name, str) for name in ("suite", "case", "size", "failure", "note")}
        texts["implementation"] = _field(content, _IMPLEMENTATION_KEY, str)
        seconds, metrics = _field(content, "seconds", list, int | float), _field(content, "metrics", dict, int | float)
        if not all(map(_is_figure, [*seconds, *metrics.values()])) or min(seconds, default=1) <= 0:
            raise ValueError("a time or a metric is not a valid measurement")
    except ValueError as error:
        raise ValueError(f"in row {number}, {error}") from None
    # Rows are paired by their size, so an older file's has to be spelled as it is now.
    texts["size"] = _OLD_VOCABULARY.sub(r"vocabulary \1", texts["size"])
    return Row(**texts, seconds=seconds, metrics=metrics)


def _is_figure(value: float) -> bool:
    """Within these bounds no ratio of figures overflows."""
    return not isinstance(value, bool) and (value == 0 or 1e-30 < abs(value) < 1e30)


def _field(content: dict[str, Any], name: str, kind: type, item_kind: Any = None) -> Any:
    value: Any = content.get(name)
    items = (value.values() if isinstance(value, dict) else value) if item_kind else ()
    if type(value) is not kind or not all(isinstance(item, item_kind) for item in items):
        raise ValueError(f"{name!r} is missing or of the wrong type")
    return value
