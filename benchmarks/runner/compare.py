"""What got worse from one result file to another."""

from collections.abc import Iterator

from accel._support._log import Unavailable
from accel._support._text import printable, table
from accel.benchmarks.runner.columns import duration
from accel.benchmarks.runner.implementation import implementation_named
from accel.benchmarks.runner.result_file import STOCK, CaseRows, Results, Row

_NOISE = 1.1
# The most that each may grow by. Counts are exact.
_GROWTH = {"peak_bytes": _NOISE, "bytes_moved": 1.001, "bytes_saved": 1.001, "cache_bytes_copied": 1.001}
_GROWTH |= {"launches": 1.0, "host_syncs": 1.0, "syncs_in_model": 1.0}
_GROWTH |= {"images_processed": 1.0, "images_encoded": 1.0, "tokens_prefilled": 1.0, "pixel_bytes": 1.0}


def compare(old: Results, new: Results) -> tuple[str, bool]:
    """A report, and whether it has a regression."""
    before, after = old.cases(), new.cases()
    shared = [key for key in before if key in after]
    if not shared:
        raise Unavailable("the two files have no case of the same size in common, so nothing can be compared")
    same_hardware = old.hardware == new.hardware
    rows = [
        [printable(cell) for cell in (f"{key[1]}, {key[2]}", implementation, change)]
        for key, case_rows in after.items()
        for implementation in case_rows
        if not implementation_named(implementation).is_yardstick
        for change in _regressions(before.get(key, {}), case_rows, implementation, same_hardware)
    ]
    only_old, only_new = len(before) - len(shared), len(after) - len(shared)
    lines = [f"Cases: {len(shared)} compared, {only_old} only in the old file, {only_new} only in the new file."]
    if not same_hardware:
        lines.append("The hardware differs, so only speed-ups over stock and counts are compared.")
    return "\n".join([*lines, table("Regressions (old -> new)", rows) if rows else "No regressions."]), bool(rows)


def _regressions(before: CaseRows, after: CaseRows, implementation: str, same_hardware: bool) -> Iterator[str]:
    old, new = before.get(implementation), after[implementation]
    is_accel = implementation_named(implementation).is_accel
    if is_accel and new.failure:  # a peer may simply not be installed
        if old and not old.failure:
            yield f"no longer runs: {new.failure}"
        elif new.is_wrong and not (old and old.is_wrong):
            yield new.failure
    if new.failure or not old:
        return
    was, now = _relative(old, before), _relative(new, after)
    if same_hardware and _clearly_slower(old, new):
        yield f"time {duration(old.median)} -> {duration(new.median)}"
    elif is_accel and was and now and _clearly_slower(was, now):
        yield f"speed-up over stock {1 / was.median:.2f}x -> {1 / now.median:.2f}x"
    for name, growth in _GROWTH.items():
        comparable = name in old.metrics and name in new.metrics and (same_hardware or name != "peak_bytes")
        if comparable and new.metrics[name] > old.metrics[name] * growth:
            yield f"{name} {old.metrics[name]:,.0f} -> {new.metrics[name]:,.0f}"


def _relative(row: Row, rows: CaseRows) -> Row | None:
    """The row with its times in units of stock's in the same round."""
    stock = rows[STOCK].seconds if STOCK in rows else []
    ratios = [ours / theirs for ours, theirs in zip(row.seconds, stock, strict=False)]
    return Row(row.suite, row.case, row.size, row.implementation, ratios) if ratios else None


def _clearly_slower(old: Row, new: Row) -> bool:
    """By more than the noise, and with quartiles that do not overlap."""
    if not (old.seconds and new.seconds):
        return False
    return new.median > old.median * _NOISE and new.quartiles[0] > old.quartiles[1]
