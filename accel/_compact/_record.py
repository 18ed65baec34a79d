"""What `compact` has saved, and what the loss of the current forward will read."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from torch import Tensor

totals: collections.Counter[str] = collections.Counter()  # for `status().compact`


class _Current(threading.local):
    scored: Tensor | None = None


current = _Current()


@contextlib.contextmanager
def scoring(scored: Tensor) -> Iterator[None]:
    """Around a forward whose outputs are read at the places where `scored`, of [rows, length], is true."""
    outer, current.scored = current.scored, scored
    try:
        yield
    finally:
        current.scored = outer
