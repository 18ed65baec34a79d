"""Multimodal batches without padding. Nothing here needs a model, a device or `patch_all()`."""

from accel.batching._collator import Collator
from accel.batching._pack import pack
from accel.batching._positions import position_ids
from accel.batching._sampler import TokenBudgetSampler

__all__ = ["Collator", "TokenBudgetSampler", "pack", "position_ids"]
