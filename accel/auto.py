"""Importing this module calls `accel.patch_all()`, for frameworks that take the name of a module in their config.

Options come from the environment, as in `ACCEL_OPTIONS=fused_loss,compact`. If `patch_all` is already in effect, the
import changes nothing.
"""

from accel import patch_all
from accel._registry._options import switches_in_environment
from accel._splicing import _patching

__all__: list[str] = []

if not _patching.requested():  # an earlier call keeps its options
    patch_all(**switches_in_environment())  # type: ignore[arg-type]
