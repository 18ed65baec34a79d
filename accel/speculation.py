"""Drafters for `generate`."""

from accel._dflash._loading import load_dflash
from accel._mtp._training import mtp_loss, train_mtp

__all__ = ["load_dflash", "mtp_loss", "train_mtp"]
