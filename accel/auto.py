"""Importing this module calls `accel.patch_all()`, for frameworks that take a module's name in their config.

`ACCEL_OPTIONS=fused_loss,compact` turns its options on.
"""

from accel import patch_all
from accel._registry._options import switches_in_environment
from accel._splicing import _patching

__all__: list[str] = []

if not _patching.requested():  # an earlier call keeps its options
    patch_all(**switches_in_environment())  # type: ignore[arg-type]
