"""The columns that suites make their tables of."""

from collections.abc import Callable

from accel.benchmarks.runner.implementation import implementation_named
from accel.benchmarks.runner.result_file import STOCK, CaseRows, Row

Cell = Callable[[Row, CaseRows], str]
Columns = dict[str, Cell]  # by heading

SPEED_UP_OVER = "speed-up over "
# What the headings that several suites use mean. A suite's own `legend` comes first.
LEGEND = {
    "time": "The median time over the rounds. In each round, the implementations take turns.",
    "spread": "The interquartile range of the times, as a share of their median.",
    "speed-up": "Stock's time divided by this implementation's time. Above 1 is faster than stock.",
    "peak memory": "The most memory that was in use at once, including the weights.",
    "difference": "The relative L2 distance between this implementation's results and stock's.",
    "first token": "The time from the start of the call to its first token.",
    "bandwidth": "The rate of memory traffic that the work needs, as a share of the rate of a plain copy.",
    "launches": "The number of kernel launches.",
    "host syncs": "The number of host-device syncs.",
    "syncs in model": "The host-device syncs that happen inside the model's forward pass.",
    "KV cache copied": "The bytes of the KV cache that are copied for each new token.",
    "device time": "The time on the GPU alone, without the time that the host needs to launch the kernels.",
    "graph capture": "The time that one call spent on capturing graphs.",
    "steps replayed": "The share of the decoding steps that were replayed from a graph.",
    "tokens saved": "The share of the tokens that compact=True did not have to compute.",
    "image patches saved": "The share of the image patches that compact=True did not have to encode.",
}


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in [(1, "s"), (1e-3, "ms")] if seconds >= pair[0]), (1e-6, "us"))
    return f"{seconds / scale:.{2 if seconds < 10 * scale else 1}f} {unit}"


def size(count: float) -> str:
    scale, unit = next((pair for pair in [(1e9, "GB"), (1e6, "MB")] if count >= pair[0]), (1e3, "kB"))
    return f"{count / scale:.1f} {unit}"


def _spread(row: Row, rows: CaseRows) -> str:
    if len(row.seconds) < 2:
        return "1 round" if row.seconds else ""
    low, high = row.quartiles
    return f"{(high - low) / row.median:.0%}"


def speed_up_over(baseline: str) -> Columns:
    def cell(row: Row, rows: CaseRows) -> str:
        ratio = row.speed_up_over(rows.get(baseline))
        return f"{ratio:.2f}x" if ratio and not implementation_named(row.implementation).is_yardstick else ""

    return {"speed-up" if baseline == STOCK else f"{SPEED_UP_OVER}{baseline}": cell}


def bandwidth(row: Row, rows: CaseRows) -> str:
    """As a share of the copy's, whose own row has the rate."""
    copy = rows.get("copy")
    if row is copy:
        return per_second("bytes", lambda rate: f"{rate / 1e9:.0f} GB/s")(row, rows)
    ratio = row.speed_up_over(copy)
    if not (copy and ratio and copy.metrics.get("bytes") and "bytes" in row.metrics) or row.metrics.get("in_cache"):
        return ""
    if row.metrics.get("device_seconds") and "device_seconds" in copy.metrics:
        ratio = copy.metrics["device_seconds"] / row.metrics["device_seconds"]
    return f"{ratio * row.metrics['bytes'] / copy.metrics['bytes']:.0%}"


def metric(name: str, show: Callable[[float], str]) -> Cell:
    return lambda row, rows: show(row.metrics[name]) if name in row.metrics else ""


def per_second(name: str, show: Callable[[float], str]) -> Cell:
    return lambda row, rows: show(row.metrics[name] / row.median) if name in row.metrics and row.seconds else ""


TIMES: Columns = {
    "time": lambda row, rows: duration(row.median) if row.seconds else "",
    "spread": _spread,
    **speed_up_over(STOCK),
}
TOKENS_PER_SECOND = per_second("tokens", "{:.1f}".format)
FIRST_TOKEN = metric("first_token_seconds", duration)
PEAK_MEMORY = metric("peak_bytes", size)
ERROR = metric("error", "{:.0e}".format)
