"""Drafters for `generate`."""

from accel._dflash._loading import load_dflash

__all__ = ["load_dflash"]
