"""Builds multimodal batches without padding, by packing several samples into one row.

Nothing here needs a loaded model, a device or `accel.patch_all()`.
"""

from accel.batching._collator import Collator
from accel.batching._pack import pack
from accel.batching._positions import position_ids
from accel.batching._sampler import TokenBudgetSampler

__all__ = ["Collator", "TokenBudgetSampler", "pack", "position_ids"]
