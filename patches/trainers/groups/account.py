"""What the order of the rows has cost, for `status()`."""

from accel._internal import Status, is_on, record

_WORTH_IT = 0.05  # of the tokens


def count(tokens: int, shared: int, within_steps: int, at_best: int) -> None:
    """The tokens that the order lets rows share, that another order of each step would, and that any order would."""
    within_steps = max(within_steps, shared)
    between_steps = max(0, at_best - within_steps)
    record.counters["groups"].update(
        tokens=tokens, lost_within_steps=within_steps - shared, lost_between_steps=between_steps
    )


def would_pay() -> bool:
    totals = record.counters["groups"]
    return not is_on("keep_groups") and bool(totals["lost_between_steps"] >= max(1, _WORTH_IT * totals["tokens"]))


def advise(status: Status) -> str:
    if is_on("keep_groups") and not is_on("compact"):
        return (
            "keep_groups=True saves nothing by itself. Add compact=True, so that each group computes its prompt once."
        )
    if not would_pay():
        return ""
    share = status.groups.lost_between_steps / status.groups.tokens
    return (
        "The trainer spreads the completions of one prompt over several optimiser steps. keep_groups=True would save "
        f"another {share:.0%} of the tokens, but it changes which sequences are in each step."
    )
