"""Importing this module calls `accel.patch_all()`, for frameworks that take a module's name in their config."""

from accel import patch_all
from accel._splicing import _patching

__all__: list[str] = []

if not _patching.is_requested():  # an earlier call keeps its options
    patch_all()
