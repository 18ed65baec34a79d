"""Trainers that take log-probs by themselves. Each has a module, whose patches are all named `fused_loss`."""

from collections.abc import Iterator

from accel import Patch
from accel.patches.trainers import llamafactory, ms_swift, trl, verl


def patches() -> Iterator[Patch]:
    yield from trl.patches()
    yield from verl.patches()
    yield from llamafactory.patches()
    yield from ms_swift.patches()
