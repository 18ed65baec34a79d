"""Trainers that take log-probs by themselves. Each has a module, whose patches are all named `fused_loss`."""

from collections.abc import Iterator

from accel import Patch


def patches() -> Iterator[Patch]:
    yield from ()
