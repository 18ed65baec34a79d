"""Importing this module calls `accel.patch_all()`, for frameworks that take a module's name in their config."""

from accel import patch_all

__all__: list[str] = []

patch_all()
