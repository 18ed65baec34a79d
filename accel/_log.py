"""Messages to the user, and the record of fallbacks that `status()` shows."""

import logging
import os
import sys

logger = logging.getLogger("accel")
_said: dict[str, object] = {}

# (op or patched function, device, reason), in the order first seen.
fallbacks: dict[tuple[str, str, str], None] = {}
# By backend: what to know about it although it is available.
backend_notes: dict[str, str] = {}


def note_fallback(name: str, device: object, reason: str) -> None:
    fallbacks[name, str(device), reason] = None


def warn_once(message: str, *, every_rank: bool = False) -> None:
    """Warn on rank 0, or on `every_rank` when the news is about this rank's own device."""
    mine = object()
    if _said.setdefault(message, mine) is mine and (every_rank or _is_first_rank()):
        logger.warning("accel: %s", message)


def describe(error: BaseException) -> str:
    """An exception as one line."""
    text = " ".join(str(error).split())
    return text if type(error) is Unavailable else f"{type(error).__name__}: {text}"


class NoGain(str):
    """A kernel's reason for refusing a call that stock serves as well. Nothing is lost, so it is no fallback."""


class Unavailable(RuntimeError):
    """Something accel would use is absent or unfamiliar. The message is the whole story."""


class NothingToPatch(Unavailable):
    """The installed code lacks what a patch is for, which is no fault, even with `strict`."""


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    # Patching usually comes before the process group, when only the launcher knows the rank.
    ranks = (os.environ.get(name, "").strip() for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    return next(filter(None, ranks), "0") in ("0", "-1")
