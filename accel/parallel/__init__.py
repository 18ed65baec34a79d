"""Aids for large training runs, made for the vision tower. Distribution itself is left to DDP and FSDP2."""

from accel.parallel._gradients import all_reduce_gradients
from accel.parallel._offload import offload_activations
from accel.parallel._vision import share_vision

__all__ = ["all_reduce_gradients", "offload_activations", "share_vision"]
