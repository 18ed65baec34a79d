"""Inputs of the dropout mask, for checks and tests."""

from accel._registry._op import Args, Make


def probe(make: Make, width: int, in_float32: bool) -> Args:
    return make(16, width), 0.3, in_float32


def usual(make: Make) -> dict[str, Args]:
    return {"for an fp32 adapter": (make(2, 19, 256), 0.05, True), "in its own dtype": (make(7, 64), 0.5, False)}


def bad(make: Make) -> dict[str, Args]:
    return {"all is dropped": (make(4, 64), 1.0, True)}
