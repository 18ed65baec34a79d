"""Vision work shared by the ranks of a sequence-parallel group. Distribution itself is left to DDP and FSDP2."""

from accel.parallel._vision import share_vision

__all__ = ["share_vision"]
