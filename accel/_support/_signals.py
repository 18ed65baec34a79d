"""What a signal handler raises, such as the caller's timeout, is no fault of the code that it interrupted."""

import inspect
import traceback
from itertools import pairwise
from types import FrameType


def raise_if_interruption(error: BaseException) -> None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_is_signal_handler(frame, below) for below, frame in pairwise(frames)):
        raise error
    if error.__cause__:
        raise_if_interruption(error.__cause__)


def _is_signal_handler(frame: FrameType, below: FrameType) -> bool:
    """Python calls a handler on top of the frame that it interrupts, and passes it that frame.

    `signal.getsignal` cannot tell, since a handler may have been removed by the time that its error is seen.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return id(below) in map(id, arguments)
