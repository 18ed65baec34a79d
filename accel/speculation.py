"""Loads DFlash draft models and trains the MTP head of Qwen3.5, for speculative decoding.

Speculative decoding itself is requested through the arguments of `generate`, after `accel.patch_all()`.
"""

from accel._dflash._loading import load_dflash
from accel._mtp._training import mtp_loss, train_mtp

__all__ = ["load_dflash", "mtp_loss", "train_mtp"]
