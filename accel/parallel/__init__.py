"""Tools that reduce the time and memory that the vision encoder takes in large training runs.

They work alongside DDP or FSDP2, which still distribute the model. Nothing here needs `accel.patch_all()`.
"""

from accel.parallel._gradients import all_reduce_gradients
from accel.parallel._offload import offload_activations
from accel.parallel._vision import share_vision

__all__ = ["all_reduce_gradients", "offload_activations", "share_vision"]
