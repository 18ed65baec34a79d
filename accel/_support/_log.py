"""Messages to the user."""

import logging
import os
import sys

logger = logging.getLogger("accel")
_said: dict[str, object] = {}


def warn_once(message: str, *, every_rank: bool = False) -> None:
    """Warn on rank 0, or on `every_rank` when the news is about this rank's own device."""
    mine = object()
    if _said.setdefault(message, mine) is mine and (every_rank or rank() == 0):
        logger.warning("accel: %s", message)


def describe(error: BaseException) -> str:
    """An exception as one line."""
    text = " ".join(str(error).split())
    return text if type(error) is Unavailable else f"{type(error).__name__}: {text}"


class Unavailable(RuntimeError):
    """The error for a backend's `load` or a patch to raise when something that it needs is missing or unknown.

    Its argument is a `Refusal` or a message, which the status shows.
    """


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    # Patching usually comes before the process group, when only the launcher knows the rank.
    ranks = (os.environ.get(name, "").strip() for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    given = next(filter(None, ranks), "")
    return int(given) if given.isdecimal() else 0
