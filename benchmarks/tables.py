"""Results as tables of text, for the terminal and for the report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from accel._api._machine import STAND_IN
from accel.benchmarks.result_file import Results, Row

Contenders = dict[str, Row]  # the rows of one case, by contender


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # the first is the header
    notes: list[str]


def tables(results: Results) -> Iterator[Table]:
    """Ops share one table. Models and counts have one for each size, which is too long for a column."""
    device = results.hardware.get("device", "")
    groups: dict[tuple[str, str], list[Contenders]] = {}
    for (suite, _, size), contenders in results.cases().items():
        groups.setdefault((suite, "" if suite == "ops" else size), []).append(contenders)
    for (suite, size), cases in groups.items():
        title, columns = _SUITES.get(suite, (suite, _TIMES))
        for baseline in ("stock-fp32", "stock-no-cudnn"):  # stock as a careful user would set it up
            if any(baseline in contenders for contenders in cases):
                columns = _TIMES | {f"over {baseline}": partial(_speed_up, baseline)} | columns
        metrics = {name for contenders in cases for row in contenders.values() for name in row.metrics}
        columns = columns | {title: _metric(name, show) for name, (title, show) in _OPTIONAL.items() if name in metrics}
        if suite == "counts":
            title += ", for an NPU" if device.startswith("npu") else ", for a CUDA GPU"
        elif STAND_IN in device:
            title = f"{title.partition(',')[0]}, on a stand-in device, so not timed"
            columns = {name: cell for name, cell in columns.items() if name != "MFU" and _fills(cell, cases)}
        rows = [["case", "implementation", *columns]]
        notes: dict[tuple[str, str], list[str]] = {}
        for contenders in cases:
            first = next(iter(contenders.values()))
            label = case = first.case if size else f"{first.case}, {first.size}"
            for row in contenders.values():
                if row.failure or row.note:
                    note = f"not measured: {row.failure}" if row.failure else row.note
                    notes.setdefault((row.contender, note), []).append(case)
                if not row.failure:
                    rows.append([label, row.contender, *(cell(row, contenders) for cell in columns.values())])
                    label = ""
        lines = [
            f"{contender}, {'all cases' if len(where) == len(cases) > 1 else '; '.join(where)}: {text}"
            for (contender, text), where in notes.items()
        ]
        yield Table(f"{title}: {size}" if size else title, rows, lines)


def _fills(cell: "Cell", cases: list[Contenders]) -> bool:
    return any(cell(row, contenders) for contenders in cases for row in contenders.values())


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in [(1, "s"), (1e-3, "ms")] if seconds >= pair[0]), (1e-6, "us"))
    return f"{seconds / scale:.{2 if seconds < 10 * scale else 1}f} {unit}"


def _size(count: float) -> str:
    scale, unit = next((pair for pair in [(1e9, "GB"), (1e6, "MB")] if count >= pair[0]), (1e3, "kB"))
    return f"{count / scale:.1f} {unit}"


def _spread(row: Row, contenders: Contenders) -> str:
    if len(row.seconds) < 2:
        return "1 round" if row.seconds else ""
    low, high = row.quartiles
    return f"{(high - low) / row.median:.0%}"


def _speed_up(baseline: str, row: Row, contenders: Contenders) -> str:
    if row.contender == "copy":
        return ""
    ratio = row.speed_up_over(contenders.get(baseline))
    return f"{ratio:.2f}x" if ratio else ""


def bandwidth_share(row: Row, contenders: Contenders) -> float | None:
    copy = contenders.get("copy")
    ratio = row.speed_up_over(copy)
    if not (copy and ratio and copy.metrics.get("bytes") and "bytes" in row.metrics) or row.metrics.get("in_cache"):
        return None
    if row.metrics.get("device_seconds") and "device_seconds" in copy.metrics:
        ratio = copy.metrics["device_seconds"] / row.metrics["device_seconds"]
    return ratio * row.metrics["bytes"] / copy.metrics["bytes"]


def _bandwidth(row: Row, contenders: Contenders) -> str:
    if row.contender == "copy":
        return _per_second("bytes", lambda rate: f"{rate / 1e9:.0f} GB/s")(row, contenders)
    share = bandwidth_share(row, contenders)
    return "" if share is None else f"{share:.0%}"


def _ceiling(row: Row, contenders: Contenders) -> str:
    """The tokens per second of a step that only read its bytes, as fast as the copy moved its own."""
    copy = contenders.get("copy")
    if not (copy and copy.seconds and "bytes" in copy.metrics and row.metrics.get("bytes") and "tokens" in row.metrics):
        return ""
    return f"{row.metrics['tokens'] * copy.metrics['bytes'] / copy.median / row.metrics['bytes']:.1f}"


def _mfu(row: Row, contenders: Contenders) -> str:
    peak = row.metrics.get("peak_tflops")
    return _per_second("flops", lambda rate: f"{rate / peak / 1e12:.1%}")(row, contenders) if peak else "no peak"


Cell = Callable[[Row, Contenders], str]


def _metric(name: str, show: Callable[[float], str]) -> Cell:
    return lambda row, contenders: show(row.metrics[name]) if name in row.metrics else ""


def _per_second(name: str, show: Callable[[float], str]) -> Cell:
    return lambda row, contenders: show(row.metrics[name] / row.median) if name in row.metrics and row.seconds else ""


_TIMES: dict[str, Cell] = {
    "time": lambda row, contenders: duration(row.median) if row.seconds else "",
    "spread": _spread,
    "over stock": partial(_speed_up, "stock"),
}
# By metric: the last columns, which a table has only if one of its rows has the figure.
_OPTIONAL: dict[str, tuple[str, Callable[[float], str]]] = {
    "device_seconds": ("device time", duration),
    "capture_seconds": ("capture", duration),
    "replayed": ("replayed", "{:.0%}".format),
    "syncs_in_model": ("of them in the model", "{:.0f}".format),
    "cache_bytes_copied": ("cache copied", _size),
    "tokens_saved": ("tokens saved", "{:.0%}".format),
    "patches_saved": ("patches saved", "{:.0%}".format),
}
_TOKENS = {"tokens/s": _per_second("tokens", "{:.1f}".format)}
_SUITES: dict[str, tuple[str, dict[str, Cell]]] = {
    "ops": (
        "Ops, measured",
        _TIMES | {"of copy bandwidth": _bandwidth, "host time": _metric("host_seconds", duration)},
    ),
    "models": (
        "Models, measured",
        _TIMES
        | _TOKENS
        | {
            "peak memory": _metric("peak_bytes", _size),
            "TFLOP/s": _per_second("flops", lambda rate: f"{rate / 1e12:.3g}"),
            "MFU": _mfu,
        },
    ),
    "generate": (
        "Generation, measured",
        _TIMES
        | _TOKENS
        | {
            "ceiling": _ceiling,
            "of copy bandwidth": _bandwidth,
            "first token": _metric("first_token_seconds", duration),
            "peak memory": _metric("peak_bytes", _size),
            "logits differ by": _metric("error", "{:.0e}".format),
        },
    ),
    "loss": ("Head and loss, forward + backward, measured", _TIMES | {"peak memory": _metric("peak_bytes", _size)}),
    "experts": ("Experts, measured", _TIMES | {"peak memory": _metric("peak_bytes", _size)}),
    "batching": (
        "Batching, with times measured and shares counted",
        _TIMES
        | {
            "useful tokens/s": _TOKENS["tokens/s"],
            "wasted": _metric("waste", "{:.1%}".format),
            "rank imbalance": _metric("imbalance", "{:.1%}".format),
        },
    ),
    "compact": (
        "Compact batches, with times measured and shares counted",
        _TIMES
        | {
            "over accel-fused": partial(_speed_up, "accel-fused"),
            "peak memory": _metric("peak_bytes", _size),
            "differs by": _metric("error", "{:.0e}".format),
        },
    ),
    "trainers": (
        "Trainers, a step's CPU time on one thread, measured",
        _TIMES
        | {
            "peak of the process": _metric("peak_bytes", _size),
            "last loss (GRPO: gradient norm)": _metric("last_figure", "{:#.6g}".format),
            "differs by": _metric("error", "{:.0e}".format),
        },
    ),
    "vllm": ("vLLM, measured", _TIMES | _TOKENS | {"first token": _metric("first_token_seconds", duration)}),
    "trained": (
        "Trained weights, measured",
        {
            "tokens": _metric("tokens", "{:.0f}".format),
            "perplexity": _metric("perplexity", "{:.3f}".format),
            "first loss": _metric("first_loss", "{:.5f}".format),
            "last loss": _metric("last_loss", "{:.5f}".format),
        },
    ),
    "counts": (
        "Counted",
        {
            "launches": _metric("launches", "{:.0f}".format),
            "moved outside matmuls": _metric("bytes_moved", _size),
            "saved for backward": _metric("bytes_saved", _size),
            "peak above weights": _metric("peak_bytes", _size),
            "host syncs": _metric("host_syncs", "{:.0f}".format),
        },
    ),
}
