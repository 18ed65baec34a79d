"""What a rank gives a vision tower when it has no image of its own."""

from typing import Any

import torch
from torch import Tensor


def blank_image(tower: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels and the grid of one token, which is the least that a tower takes."""
    config, side = tower.config, tower.config.spatial_merge_size
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    return like.new_zeros(side**2, width), torch.tensor([[1, side, side]], device=like.device)
