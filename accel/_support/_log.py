"""Messages to the user, and the record of fallbacks that `status()` shows."""

import inspect
import logging
import os
import sys
import traceback
from itertools import pairwise

logger = logging.getLogger("accel")
_said: dict[str, object] = {}

# (op or patched function, device, reason), in the order first seen.
fallbacks: dict[tuple[str, str, str], None] = {}
# The guarded splices whose fused code has run, and the names of patches that say so themselves.
has_run: set[object] = set()


def note_fallback(name: str, device: object, reason: str) -> None:
    fallbacks[name, str(device), reason] = None


def warn_once(message: str, *, every_rank: bool = False) -> None:
    """Warn on rank 0, or on `every_rank` when the news is about this rank's own device."""
    mine = object()
    if _said.setdefault(message, mine) is mine and (every_rank or rank() == 0):
        logger.warning("accel: %s", message)


def describe(error: BaseException) -> str:
    """An exception as one line."""
    text = " ".join(str(error).split())
    return text if type(error) is Unavailable else f"{type(error).__name__}: {text}"


def raise_if_interruption(error: BaseException) -> None:
    """What a signal handler raises, such as the caller's timeout, is no fault of the code that it interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, callee in pairwise(frames):
        # A handler is given the frame that it interrupts.
        names, rest, _, values = inspect.getargvalues(callee)
        arguments = [values.get(name) for name in names]
        if rest and isinstance(values.get(rest), tuple):
            arguments += values[rest]
        if any(argument is caller for argument in arguments):
            raise error
    if error.__cause__:
        raise_if_interruption(error.__cause__)


class Unavailable(RuntimeError):
    """Something accel would use is absent or unfamiliar. `status()` shows the message alone, without its type."""


class NothingToPatch(Unavailable):
    """The installed code lacks what a patch is for, which is no fault, even with `strict`."""


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    # Patching usually comes before the process group, when only the launcher knows the rank.
    ranks = (os.environ.get(name, "").strip() for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    given = next(filter(None, ranks), "")
    return int(given) if given.isdecimal() else 0
